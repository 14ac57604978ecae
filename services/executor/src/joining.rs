//! The join token that new machines are handed.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use sandfleet_bus::internal::{NatsUrl, read_secret};
use sandfleet_events::TokenId;
use tokio::process::Command;

pub const JOIN_TOKEN_VARIABLE: &str = "SANDFLEET_JOIN_TOKEN";
const NATS_VARIABLE: &str = "SANDFLEET_NATS";
/// No machine and no program of the operator's is given these.
const SECRETS: [&str; 5] = [
    "SANDFLEET_TOKEN",
    "SANDFLEET_ADMIN_TOKEN",
    "SANDFLEET_NATS_SYSTEM",
    "SANDFLEET_NATS_ISSUER",
    JOIN_TOKEN_VARIABLE,
];

#[derive(Clone)]
pub enum JoinToken {
    None,
    Given(String),
    /// The file is read for each machine, so that the token can be replaced before it expires.
    InFile(PathBuf),
}

impl JoinToken {
    pub fn read(&self) -> anyhow::Result<Option<String>> {
        let (token, source) = match self {
            Self::None => return Ok(None),
            Self::Given(token) => (token.trim().to_owned(), JOIN_TOKEN_VARIABLE.to_owned()),
            Self::InFile(path) => {
                let cannot_read = || format!("cannot read the join token in {}, as UTF-8", path.display());
                (read_secret(path).with_context(cannot_read)?, path.display().to_string())
            }
        };
        let is_one = TokenId::in_secret(&token).is_some() && !token.contains(char::is_whitespace);
        ensure!(
            is_one,
            "{source} must hold just a join token: write what `sandfleet token create --role join` prints"
        );
        Ok(Some(token))
    }

    /// In a variable, since every user of a machine can read arguments.
    pub(crate) fn hand_to(&self, command: &mut Command) -> anyhow::Result<()> {
        for secret in SECRETS {
            command.env_remove(secret);
        }
        let nats = std::env::var(NATS_VARIABLE).ok().and_then(|url| url.parse::<NatsUrl>().ok());
        // The URL's `Display` leaves the executor's own token out.
        command.envs(nats.filter(|url| url.token().is_some()).map(|url| (NATS_VARIABLE, url.to_string())));
        command.envs(self.read()?.map(|token| (JOIN_TOKEN_VARIABLE, token)));
        Ok(())
    }
}
