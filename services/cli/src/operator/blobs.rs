//! `sandfleet operator blobs`

use std::collections::HashSet;
use std::time::Duration;

use anyhow::ensure;
use backon::Retryable;
use clap::Subcommand;
use futures::StreamExt;
use hyper::Method;
use indicatif::HumanBytes;
use sandfleet_blobs::{BlobEntry, StoreKind};
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{ErrorCode, Page};
use serde::Serialize;

use crate::arguments::{Global, word};
use crate::client::{Call, Client, has_code, is_passing, read_json};
use crate::output::{self, Shown, or_empty};

const COPIES_AT_ONCE: usize = 4;
/// So many failures in a row are an outage, and no fault of single blobs.
const MAX_FAILURES_IN_A_ROW: usize = 8;
const MAX_RETRIES: usize = 2;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum BlobsCommand {
    /// List the layers and checkpoints, with the store that has each
    List,
    /// Copy every blob to one store, and use it from there. The command is safe to repeat
    #[command(after_help = "Each copy is read back and verified, and the old one is then collected.\n\
                            The servers need [blobs] for either direction. To leave S3, first set blobs.drain.")]
    Copy {
        /// The store that is to have the blobs: s3 or jetstream
        #[arg(long, value_name = "STORE", value_parser = word::<StoreKind>())]
        to: StoreKind,
    },
}

#[derive(Default, Serialize)]
struct Copied {
    copied: usize,
    bytes: u64,
    /// Those that the store had before.
    already_there: usize,
    failed: usize,
}

pub async fn run(global: &Global, command: BlobsCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    match command {
        BlobsCommand::List => Ok(output::list(global, &list(&client).await?)?),
        BlobsCommand::Copy { to } => {
            let summary = copy_all(&client, to).await?;
            output::one(global, &summary)?;
            ensure!(
                summary.failed == 0,
                "not all blobs are in {to}: mend what is said above, and run this again"
            );
            Ok(())
        }
    }
}

async fn list(client: &Client) -> anyhow::Result<Page<BlobEntry>> {
    client.all(&Call::get("blobs")).await
}

/// A blob that fails does not stop the others.
async fn copy_all(client: &Client, to: StoreKind) -> anyhow::Result<Copied> {
    let (there, elsewhere): (Vec<_>, Vec<_>) =
        list(client).await?.items.into_iter().partition(|blob| blob.store == to);
    let mut summary = Copied { already_there: there.len(), ..Copied::default() };
    let bar = output::progress(format!("copying to {to}"), Some(elsewhere.len() as u64));
    let copies =
        futures::stream::iter(elsewhere).map(|blob| async move { (copy(client, &blob, to).await, blob) });
    let mut copies = copies.buffer_unordered(COPIES_AT_ONCE);
    let mut reasons = HashSet::new();
    let mut failures_in_a_row = 0;
    while failures_in_a_row < MAX_FAILURES_IN_A_ROW
        && let Some((outcome, blob)) = copies.next().await
    {
        bar.inc(1);
        match outcome {
            Ok(()) => {
                summary.copied += 1;
                summary.bytes += blob.bytes;
                failures_in_a_row = 0;
            }
            // The blob has been collected since it was listed.
            Err(error) if has_code(&error, ErrorCode::NotFound) => {}
            Err(error) => {
                summary.failed += 1;
                // Damage says nothing of the next blob.
                failures_in_a_row += usize::from(!has_code(&error, ErrorCode::Internal));
                let reason = output::escaped(&format!("{error:#}"), &[]);
                if reasons.insert(reason.clone()) {
                    bar.suspend(|| {
                        output::note(format_args!("cannot copy blob {:.12}: {reason}", blob.digest))
                    });
                }
            }
        }
    }
    bar.finish_and_clear();
    Ok(summary)
}

async fn copy(client: &Client, blob: &BlobEntry, to: StoreKind) -> anyhow::Result<()> {
    let call = Call::new(Method::POST, format!("blobs/{}/copy", blob.digest)).with("to", [to]);
    // The answer comes when the whole blob is copied, so the call has no deadline.
    (|| async { read_json::<BlobEntry>(client.open(&call).await?).await.map(drop) })
        .retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY).with_max_times(MAX_RETRIES))
        .when(|error| is_passing(error) && !has_code(error, ErrorCode::Quota))
        .notify(|_, _| client.move_on())
        .await
}

impl Shown for BlobEntry {
    const COLUMNS: &[&str] = &["digest", "kind", "size", "store", "tenant"];

    fn row(&self) -> Vec<String> {
        vec![
            self.digest.to_string(),
            self.kind.to_string(),
            HumanBytes(self.bytes).to_string(),
            self.bucket.clone().unwrap_or_else(|| self.store.to_string()),
            or_empty(self.tenant.as_ref()),
        ]
    }
}

impl Shown for Copied {
    const COLUMNS: &[&str] = &["copied", "size", "already there", "failed"];

    fn row(&self) -> Vec<String> {
        vec![
            self.copied.to_string(),
            HumanBytes(self.bytes).to_string(),
            self.already_there.to_string(),
            self.failed.to_string(),
        ]
    }
}
