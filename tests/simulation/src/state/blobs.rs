//! The blob store, and what a sandbox has that a checkpoint must keep.

use std::collections::BTreeMap;

use sandfleet_events::{Env, PartId};
use tokio::time::Instant;

/// A sandbox's memory and files.
#[derive(Clone, Debug, Default)]
pub struct Content {
    /// Counts the steps that have led to this state, on any host. Only the newest state of a sandbox may take one.
    pub age: u64,
    pub env: Env,
}

/// Each with the checkpoint that its save has made, or none while it has only some of its chunks.
pub type StoredParts = BTreeMap<PartId, Option<Content>>;

pub struct Blobs {
    pub parts: StoredParts,
    /// The store is down until then.
    pub is_back_at: Instant,
}

impl Blobs {
    pub fn is_up(&self) -> bool {
        self.is_back_at <= Instant::now()
    }
}
