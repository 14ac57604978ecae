//! `sandfleet operator keys` and `sandfleet operator store`

use anyhow::ensure;
use clap::Subcommand;
use hyper::Method;
use sandfleet_events::{DataKey, KeyStatus, StoreStatus};

use crate::arguments::Global;
use crate::client::Call;
use crate::output::{self, Shown, or_empty};

pub(super) const KEYS: &str = "operator/keys";

#[derive(Subcommand)]
pub enum KeysCommand {
    /// List the data keys, and say which of them the server can open
    List,
    /// Add a data key, and wrap them all with the servers' present region key
    Rotate,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Show how full NATS's store is, and where the log begins
    Show,
    /// Delete all history behind a new snapshot, from NATS's files and the other regions' copies too. With S3, the archive keeps it
    Trim {
        /// Confirm that the history may go. `audit export` saves it
        #[arg(long)]
        force: bool,
        /// With S3, do not archive the history first. What the archive lacks is then lost
        #[arg(long)]
        no_archive: bool,
    },
}

pub async fn keys(global: &Global, command: KeysCommand) -> anyhow::Result<()> {
    let call = match command {
        KeysCommand::List => Call::get(KEYS),
        KeysCommand::Rotate => Call::new(Method::POST, "operator/keys/rotate"),
    };
    let status: KeyStatus = global.client()?.call(&call).await?;
    Ok(output::with_rows(global, &status, &status.data_keys)?)
}

pub async fn store(global: &Global, command: StoreCommand) -> anyhow::Result<()> {
    let call = match command {
        StoreCommand::Show => Call::get("operator/store"),
        StoreCommand::Trim { force, no_archive } => {
            ensure!(
                force,
                "this deletes every past event from NATS: save them with `sandfleet audit export`, and add --force"
            );
            Call::new(Method::POST, "operator/store/trim").with("archive", no_archive.then_some(false))
        }
    };
    Ok(output::one(global, &global.client()?.call::<StoreStatus>(&call).await?)?)
}

impl Shown for KeyStatus {
    const COLUMNS: &[&str] = &["region key", "from", "warnings"];

    fn row(&self) -> Vec<String> {
        vec![self.region_key.to_string(), or_empty(self.source.as_ref()), self.warnings.join("; ")]
    }
}

impl Shown for DataKey {
    const COLUMNS: &[&str] = &["data_key", "created", "region_key", "open"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.created_at.to_string(),
            self.region_key.to_string(),
            self.is_open.to_string(),
        ]
    }
}

impl Shown for StoreStatus {
    const COLUMNS: &[&str] =
        &["used", "log", "first event", "keeps all history", "takes claims", "archived", "archive error"];

    fn row(&self) -> Vec<String> {
        vec![
            format!("{} of {} MiB", self.used_bytes >> 20, self.limit_bytes >> 20),
            format!("{} MiB", self.log_bytes >> 20),
            format!("{}{}", self.first_index, or_empty(self.first_at.map(|at| format!(", at {at}")))),
            self.keeps_all_history.to_string(),
            self.takes_claims.to_string(),
            or_empty(self.archived_index.map(|index| format!("up to event {index}"))),
            or_empty(self.archive_error.as_ref()),
        ]
    }
}
