//! What `dev` waits for before it says that it is ready.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::bail;
use sandfleet_events::{Epoch, ErrorCode, Region, RegionId, ServerStatus, Worker};
use tokio::time::sleep;

use crate::client::{Call, Client, has_code};
use crate::output;

/// Marks the workers that `dev` started, so that a later run can tell which of them it no longer has.
pub(super) const DEV_LABEL: &str = "sandfleet/dev";
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Takes as long as the log takes to read.
pub(super) async fn wait_for_leader(client: &Client) -> anyhow::Result<()> {
    let spinner = output::progress("reading the log", None);
    loop {
        match client.call::<ServerStatus>(&Call::get("status").with("stale", [true])).await {
            Ok(status) if status.leader.is_some() => return Ok(()),
            Ok(status) => spinner.set_message(format!("reading the log: event {}", status.index)),
            Err(error) if has_code(&error, ErrorCode::Unauthenticated) => {
                bail!(
                    "the log was begun with other secrets, or its first token was revoked: restore secrets.json, or delete the whole data folder"
                )
            }
            Err(_) => {}
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// The log still calls an earlier run's workers ready, so readiness alone proves nothing.
pub(super) async fn wait_for_workers(client: &Client, epochs: &HashMap<String, Epoch>) -> anyhow::Result<()> {
    let bar = output::progress("workers joining", Some(epochs.len() as u64));
    loop {
        let workers = client.all::<Worker>(&Call::get("workers")).await?.items;
        let mut joined = 0;
        for worker in workers {
            match epochs.get(worker.id.as_str()) {
                Some(&epoch) => {
                    joined += usize::from(worker.status.ready && worker.status.observed_epoch >= epoch)
                }
                // No agent will come for it, and until it turned not ready it would be given claims.
                None if worker.status.labels.get(DEV_LABEL).is_some() => {
                    client.call::<Worker>(&Call::delete(format_args!("workers/{}", worker.id))).await?;
                }
                None => {}
            }
        }
        if joined == epochs.len() {
            return Ok(());
        }
        bar.set_position(joined as u64);
        sleep(POLL_INTERVAL).await;
    }
}

/// Until this region reaches each of `names`, and has an up-to-date copy of its log.
pub(super) async fn wait_for_regions(client: &Client, names: &[RegionId]) -> anyhow::Result<()> {
    let _spinner = output::progress("regions joining", None);
    loop {
        let regions = client.all::<Region>(&Call::get("regions")).await?.items;
        if names.iter().all(|name| regions.iter().any(|region| region.name == *name && !region.stale)) {
            return Ok(());
        }
        sleep(POLL_INTERVAL).await;
    }
}
