//! Stores checkpoints, and brings them back.
//!
//! A `save` and a `fetch` each work on several chunks at once, on the threads for blocking work, so that the cores, the
//! disk and the network overlap. Chunks come from the `cache` if they can, and otherwise from the `remote` store. Plain
//! bytes are on this disk only in a `scratch` folder, for as long as a save or a restore lasts. A move
//! begins with a `precopy`.

mod cache;
mod fetch;
mod guests;
mod precopy;
mod reader;
mod remote;
mod save;
mod scratch;
mod unpacked;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Context;
use sandfleet_bus::internal::Bus;
pub(crate) use sandfleet_checkpoints::MEMORY_FOLDER;
use sandfleet_events::{Digest, WorkerId};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::space::Space;
use cache::Cache;
pub(crate) use guests::GuestProgram;
use remote::Remote;
pub use save::Precopy;
pub(crate) use save::{Save, SaveError};
pub(crate) use scratch::Scratch;
pub(crate) use unpacked::Fetched;
use unpacked::Unpacked;

pub const DEFAULT_CHUNK_CACHE_MIB: u64 = 20_480;
/// Each has the tables of its pages in memory.
const SAVES_AT_ONCE: usize = 4;
/// Of one save or fetch, at each of its stages.
const CHUNKS_AT_ONCE: usize = 8;
const SHORTFALL_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Chunks {
    cache: Arc<Cache>,
    space: Arc<Space>,
    remote: OnceLock<Arc<Remote>>,
    saves: Semaphore,
    unpacked: Unpacked,
    /// The programs that a server may ask for: one for each release whose sandboxes this agent has saved.
    guests: Mutex<HashMap<Digest, PathBuf>>,
}

/// Evicts while sandboxes are short of space.
async fn evict_when_short(cache: Arc<Cache>, space: Arc<Space>) {
    loop {
        tokio::time::sleep(SHORTFALL_INTERVAL).await;
        let lacking = space.shortfall_bytes();
        if lacking > 0 {
            let cache = Arc::clone(&cache);
            let _ = spawn_blocking(move || cache.evict(lacking)).await;
        }
    }
}

impl Chunks {
    /// The cache takes at most `most_bytes`.
    pub fn open(folder: &Path, most_bytes: u64, space: Arc<Space>) -> anyhow::Result<Arc<Self>> {
        let cache = Cache::open(folder, most_bytes, Arc::clone(&space))
            .with_context(|| format!("cannot use {} for checkpoints", folder.display()))?;
        Ok(Arc::new(Self {
            cache: Arc::new(cache),
            space,
            remote: OnceLock::new(),
            saves: Semaphore::new(SAVES_AT_ONCE),
            unpacked: Unpacked::default(),
            guests: Mutex::default(),
        }))
    }

    /// `bus` is a connection for bytes in bulk.
    pub fn connect(self: &Arc<Self>, bus: Bus, worker: WorkerId) {
        if self.remote.set(Arc::new(Remote::new(bus, worker))).is_ok() {
            tokio::spawn(evict_when_short(Arc::clone(&self.cache), Arc::clone(&self.space)));
        }
    }

    fn remote(&self) -> anyhow::Result<Arc<Remote>> {
        self.remote.get().cloned().context("NATS has not answered this worker yet")
    }

    /// Evicts to make room for `expected_bytes`, as far as it can.
    pub async fn scratch(self: &Arc<Self>, expected_bytes: u64) -> anyhow::Result<Scratch> {
        let chunks = Arc::clone(self);
        let making = spawn_blocking(move || {
            chunks.cache.evict(expected_bytes.saturating_sub(chunks.space.spare_bytes()));
            Scratch::create(chunks.cache.scratch_name(), chunks.space.spare_bytes())
        });
        making.await?.context("cannot make a folder for the checkpoint")
    }
}
