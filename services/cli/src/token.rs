//! `sandfleet token`

use std::time::Duration;

use clap::Subcommand;
use sandfleet_events::{IssuedToken, NewToken, PoolId, Role, Token, TokenId};

use crate::arguments::{Global, duration, word};
use crate::client::Call;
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
        TokenCommand::Create { role, name, pool, ttl } => {
            let mut request = NewToken::new(role);
            (request.name, request.tenant, request.pool, request.ttl) =
                (name, global.tenant.clone(), pool, ttl);
            let issued: IssuedToken = client.call(&Call::post("tokens", &request)).await?;
            if global.json {
                return Ok(output::json(&issued)?);
            }
            let expiry =
                or_empty(issued.about.expires_at.map(|time| format!(", and expires {}", relative(time))));
            output::note(format_args!(
                "token {} has role {role}{expiry}. It cannot be shown again",
                issued.about.id
            ));
            output::line(output::escaped(&issued.token, &[]))?;
        }
        TokenCommand::List => output::list::<Token>(global, &client.all(&Call::get("tokens")).await?)?,
        TokenCommand::Get { id } => output::one(global, &client.call::<Token>(&Call::get(path(&id))).await?)?,
        TokenCommand::Revoke { id } => {
            let token: Token = client.call(&Call::delete(path(&id))).await?;
            output::note(format_args!("token {} is revoked", token.id));
            output::one(global, &token)?;
        }
    }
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
