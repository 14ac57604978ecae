//! The blobs that templates are made of.
//!
//! Any server moves the bytes: it takes `uploads` and `snapshots`, and hands `pieces` to agents. Each upload and
//! snapshot is a job in the log, whose steps the server asks the leader for in `calls`. The leader takes those `steps`,
//! its `supervisor` sees to the jobs of a server that is gone, and its `collector` deletes what the log does not name
//! and no backup `pins`.

mod builds;
mod calls;
mod collector;
mod for_manifests;
mod jobs;
mod manifests;
mod named;
mod pieces;
mod pins;
mod pulls;
mod recovery;
mod room;
mod seals;
mod snapshots;
mod standby;
mod steps;
mod supervisor;
mod uploads;

use std::sync::Arc;

use sandfleet_blobs::Stores;
use sandfleet_bus::internal::{Bus, BusError};

use crate::state::{Api, ServerRole};
pub(crate) use collector::{RESTORE_TIMEOUT, round_interval};
pub(crate) use manifests::check_image;
pub(crate) use pieces::ChunkHandler;
pub(crate) use snapshots::{Taken, claim_like};
pub(crate) use uploads::Incoming;

/// Call it before the server has its link to NATS. `bulk` is the connection for bytes in bulk.
pub(crate) async fn start(api: &Arc<Api>, bulk: &Bus, chunks: ChunkHandler) -> Result<(), BusError> {
    api.blobs.stores.get_or_init(|| Stores::new(bulk.clone(), api.blobs.bucket().cloned()));
    bulk.runtime.spawn(pieces::serve(Arc::clone(api), bulk.clone(), chunks));
    tokio::spawn(steps::serve(Arc::clone(api), bulk).await?);
    tokio::spawn(standby::keep_checking_in(Arc::clone(api)));
    bulk.runtime.spawn(lead(Arc::clone(api)));
    Ok(())
}

/// A round ends with its term, since a restore or another leader may need what it has found unused.
async fn lead(api: Arc<Api>) {
    let mut role = api.role();
    while role.wait_for(|role| matches!(role, ServerRole::Leader(..))).await.is_ok() {
        tokio::select! {
            biased;
            _ = role.changed() => {}
            never = supervisor::supervise(&api) => match never {},
            never = pulls::keep_pulling(&api) => match never {},
            never = builds::supervise(&api) => match never {},
            never = collector::keep_collecting(&api) => match never {},
        }
        api.pulls.forget_all();
        let mut memory = api.blobs.memory();
        memory.unused_since.clear();
        memory.unsealed_since.clear();
        memory.standbys.clear();
        memory.unlogged = Default::default();
    }
}
