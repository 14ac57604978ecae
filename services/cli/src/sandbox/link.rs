//! `sandfleet sandbox link`

use std::num::NonZeroU16;

use clap::Subcommand;
use sandfleet_events::{IssuedLink, Link, LinkId, NewLink, SandboxId};

use crate::arguments::{Global, seconds};
use crate::client::{Call, Client};
use crate::output::{self, Shown, or_empty, relative};

#[derive(Subcommand)]
pub enum LinkCommand {
    /// Make a link to a port, and print its URL. Whoever has the URL can use the port
    Create {
        id: SandboxId,
        port: NonZeroU16,
        /// How long it works, up to 30 days [default: 1h]
        #[arg(long, value_parser = seconds, value_name = "DURATION")]
        ttl: Option<u64>,
        /// Show the program the link's own host name, and not localhost
        #[arg(long)]
        keep_host: bool,
    },
    /// List a sandbox's links that still work
    #[command(visible_alias = "ls")]
    List { id: SandboxId },
    /// Revoke a link, and close its connections
    Revoke {
        id: SandboxId,
        /// Its id, which `link list` shows
        #[arg(value_name = "LINK_ID")]
        link: LinkId,
    },
}

pub async fn run(global: &Global, client: &Client, command: LinkCommand) -> anyhow::Result<()> {
    match command {
        LinkCommand::Create { id, port, ttl, keep_host } => {
            let mut wanted = NewLink::default();
            wanted.ttl_seconds = ttl;
            wanted.keep_host = Some(keep_host);
            let issued: IssuedLink =
                client.call(&Call::post(format_args!("sandboxes/{id}/ports/{port}/links"), &wanted)).await?;
            if global.json {
                return Ok(output::json(&issued)?);
            }
            let Link { id, expires_at, .. } = &issued.link;
            output::note(format_args!(
                "link {id} expires {}. Its URL cannot be shown again",
                relative(*expires_at)
            ));
            output::line(output::escaped(&issued.url, &[]))?;
        }
        LinkCommand::List { id } => {
            output::list(
                global,
                &client.all::<Link>(&Call::get(format_args!("sandboxes/{id}/links"))).await?,
            )?;
        }
        LinkCommand::Revoke { id, link } => {
            let link: Link = client.call(&Call::delete(format_args!("sandboxes/{id}/links/{link}"))).await?;
            output::note(format_args!("link {} is revoked", link.id));
            output::one(global, &link)?;
        }
    }
    Ok(())
}

impl Shown for Link {
    const COLUMNS: &[&str] = &["id", "sandbox", "port", "created", "expires", "token"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.sandbox.to_string(),
            self.port.to_string(),
            relative(self.created_at),
            relative(self.expires_at),
            or_empty(self.created_by.as_ref()),
        ]
    }
}
