//! `sandfleet token`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Subcommand;
use sandfleet_bus::internal::read_secret;
use sandfleet_events::{IssuedToken, NewToken, PoolId, RegionResults, Role, Token, TokenId};

use crate::arguments::{Global, duration, word};
use crate::client::Call;
use crate::everywhere::{self, show_results};
use crate::output::{self, Shown, or_empty, relative};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token, and print its secret. With --tenant it is that tenant's, which is created if it is new
    Create {
        #[arg(long, value_parser = word::<Role>())]
        role: Role,
        /// Says whose it is, in lists and audits
        #[arg(long)]
        name: Option<String>,
        /// For roles executor and join [default: default]
        #[arg(long)]
        pool: Option<PoolId>,
        /// How long it lasts [default: 24h for role join, and otherwise no end]
        #[arg(long, value_parser = duration, value_name = "DURATION")]
        ttl: Option<Duration>,
        /// Give it the secret in this file, which another region made, so that one token serves both
        #[arg(long, value_name = "FILE")]
        secret_file: Option<PathBuf>,
        /// Print the secret in the form that E2B's SDKs take as E2B_API_KEY. It works as any other token too
        #[arg(long)]
        e2b: bool,
    },
    /// List tokens, those of agents too
    #[command(visible_alias = "ls")]
    List,
    /// Show what a token may do
    Get { id: TokenId },
    /// Revoke a token, and close its connections
    Revoke { id: TokenId },
}

/// A secret that is pasted in place of an id is not put in a URL.
fn path(id: &TokenId) -> String {
    format!("tokens/{}", TokenId::in_secret(id.as_str()).as_ref().unwrap_or(id))
}

pub async fn run(global: &Global, command: TokenCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    match command {
        TokenCommand::Create { role, name, pool, ttl, secret_file, e2b } => {
            let mut request = NewToken::new(role);
            request.name = name;
            request.tenant = global.tenant.clone();
            request.pool = pool;
            request.ttl = ttl;
            if let Some(path) = secret_file {
                let cannot_read = || format!("cannot read --secret-file {} as UTF-8 text", path.display());
                request.token = Some(read_secret(&path).with_context(cannot_read)?);
            }
            let call = Call::post("tokens", &request);
            if global.is_everywhere() {
                ensure!(!e2b, "--e2b is for one region: leave it out, and see docs/e2b.md for a key's form");
                return show_issued_everywhere(global, &client.call(&call).await?);
            }
            let mut issued: IssuedToken = client.call(&call).await?;
            if e2b {
                issued.token = sandfleet_events::e2b_key_of(&issued.token);
            }
            if global.json { output::json(&issued) } else { show_issued(&issued) }?;
        }
        TokenCommand::List => everywhere::list::<Token>(global, &client, Call::get("tokens")).await?,
        TokenCommand::Get { id } => output::one(global, &client.call::<Token>(&Call::get(path(&id))).await?)?,
        TokenCommand::Revoke { id } if global.is_everywhere() => {
            show_results(global, &client.call(&Call::delete(path(&id))).await?)?;
        }
        TokenCommand::Revoke { id } => {
            let token: Token = client.call(&Call::delete(path(&id))).await?;
            output::note(format_args!("token {} is revoked", token.id));
            output::one(global, &token)?;
        }
    }
    Ok(())
}

fn show_issued(IssuedToken { about, token, .. }: &IssuedToken) -> std::io::Result<()> {
    let expiry = or_empty(about.expires_at.map(|time| format!(", and expires {}", relative(time))));
    output::note(format_args!(
        "token {} has role {}{expiry}. It cannot be shown again",
        about.id, about.role
    ));
    output::line(output::escaped(token, &[]))
}

/// Standard output has the secret alone, as it does for one region.
fn show_issued_everywhere(global: &Global, results: &RegionResults) -> anyhow::Result<()> {
    let issued = results.items.iter().find_map(|item| item.result.clone());
    let Some(issued) = issued.filter(|_| !global.json) else { return show_results(global, results) };
    results.items.iter().for_each(|item| output::note(item.row().join(": ")));
    show_issued(&serde_json::from_value(issued)?)?;
    let is_whole = results.items.iter().all(|item| item.error.is_none());
    ensure!(
        is_whole,
        "some regions lack the token: save it in a file, and run this again for each with --region and --secret-file"
    );
    Ok(())
}

impl Shown for Token {
    const COLUMNS: &[&str] = &["id", "role", "name", "tenant", "pool", "worker", "created", "expires"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.role.to_string(),
            or_empty(self.name.as_ref()),
            or_empty(self.tenant.as_ref()),
            or_empty(self.pool.as_ref()),
            or_empty(self.worker.as_ref()),
            relative(self.created_at),
            or_empty(self.expires_at.map(relative)),
        ]
    }
}
