//! What a server keeps in memory about blobs, and about the jobs that store them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use sandfleet_blobs::{Bucket, Stores};
use sandfleet_bus::internal::{Seal, Upload};
use sandfleet_events::{ApiError, Digest, JobId, LogId, PartId, RegionId, ServerId, TenantId};
use sandfleet_model::{Images, Jobs, Settings};
use serde::{Deserialize, Serialize};
use tokio::sync::RwLock;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::pins::Pins;
use super::prefetches::Prefetches;
use super::summaries::Summaries;

/// A standby that has not checked in for this long counts as gone.
pub(crate) const STANDBY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Blobs {
    config: OnceLock<BlobConfig>,
    pub stores: OnceLock<Stores>,
    /// Held while this server changes a seal, and from measuring the room until an upload has it.
    pub catalog: tokio::sync::Mutex<Catalog>,
    /// Held from reading a template until its change is committed.
    pub editing: tokio::sync::Mutex<()>,
    /// Written while parts of checkpoints are deleted, and read while a backup or a restore relies on them.
    pub parts: Arc<RwLock<()>>,
    pub prefetches: Arc<Prefetches>,
    pub summaries: Summaries,
    /// As they were last read. Held while they are read again.
    pub pins: tokio::sync::Mutex<Arc<Pins>>,
    memory: Arc<Mutex<Memory>>,
}

pub(crate) struct BlobConfig {
    pub limits: Images,
    pub bucket: Option<Bucket>,
    /// New blobs go to JetStream though there is a bucket.
    pub is_draining: bool,
}

/// The leader's copy of every seal. Only a leader adds and removes blobs, so it holds for one term.
#[derive(Default)]
pub(crate) struct Catalog {
    /// The term in which it was read.
    pub term: Option<u64>,
    pub seals: HashMap<Digest, Seal>,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub holds: HashMap<Digest, usize>,
    /// When the collector first found each blob unused. A hold starts the wait again.
    pub unused_since: HashMap<Digest, Instant>,
    /// When the collector first found each upload with no seal or job. A server of revision 1 may yet seal it, and a
    /// reader with a hold may still go by a seal that has been replaced.
    pub unsealed_since: HashMap<Upload, Instant>,
    /// The blobs that only a backup needs. They count against no tenant.
    pub only_pinned: HashSet<Digest>,
    /// Whether the collector has last found any pin.
    pub has_pins: bool,
    /// The jobs that this server is working on.
    pub running: HashSet<JobId>,
    /// While the log is at revision 1, which has no events for them, the leader keeps jobs here.
    pub unlogged: Jobs,
    pub standbys: HashMap<ServerId, Standby>,
    /// The collector's, or on a standby all of the leader's.
    pub warnings: Vec<String>,
    /// Of the collector of parts, by store.
    pub part_warnings: BTreeMap<String, Option<String>>,
    /// What the leader has granted for the parts that are being stored.
    pub reservations: HashMap<PartId, HashMap<ServerId, Reservation>>,
    /// A standby is taking a backup.
    pub parts_held_until: Option<Instant>,
    pub earlier_logs: Option<EarlierLogs>,
    /// For an operator who is listing them. A task keeps them for a while.
    pub named_parts: Weak<NamedParts>,
    pub keeping_named_parts: Option<AbortHandle>,
}

/// All that one server may store of one part.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub tenant: TenantId,
    pub bytes: u64,
    /// The tenant's limit does not apply.
    pub is_exempt: bool,
    pub is_in_nats: bool,
}

/// The logs that have a folder in the bucket.
#[derive(Clone)]
pub(crate) struct EarlierLogs {
    pub listed_at: Instant,
    pub logs: Vec<LogId>,
}

pub(crate) type NamedParts = BTreeMap<PartId, NamedPart>;

#[derive(Clone)]
pub(crate) struct NamedPart {
    pub bytes: u64,
    pub tenant: Option<TenantId>,
}

/// A standby's last check-in.
pub(crate) struct Standby {
    pub heard_at: Instant,
    pub bucket: Option<String>,
    pub running: HashSet<JobId>,
}

/// A blob that is there is not collected while this lasts, nor for `images.keep_unused` afterwards.
pub(crate) struct Hold {
    memory: Arc<Mutex<Memory>>,
    pub digest: Digest,
}

/// Once this is gone, the leader finishes the job or rolls it back, unless it has ended.
pub(crate) struct Running {
    memory: Arc<Mutex<Memory>>,
    job: JobId,
}

fn lock(memory: &Mutex<Memory>) -> MutexGuard<'_, Memory> {
    memory.lock().expect("a panic ends the process")
}

fn not_ready() -> ApiError {
    ApiError::no_leader("this server has not yet reached NATS: try again")
}

impl Blobs {
    /// Refuses a `[blobs]` that could not work. It asks nothing of S3, so that an outage stops no server.
    pub fn configure(
        &self,
        settings: &Settings,
        region: &RegionId,
        allow_plaintext: bool,
    ) -> Result<(), ApiError> {
        let table = settings.blobs.as_ref();
        let bucket = table
            .map(|table| Bucket::open(&table.url, table.endpoint.as_deref(), region, allow_plaintext))
            .transpose()?;
        let is_draining = table.is_some_and(|table| table.drain);
        self.config.get_or_init(|| BlobConfig { limits: settings.images.clone(), bucket, is_draining });
        Ok(())
    }

    pub fn config(&self) -> Result<&BlobConfig, ApiError> {
        self.config.get().ok_or_else(not_ready)
    }

    pub fn stores(&self) -> Result<&Stores, ApiError> {
        self.stores.get().ok_or_else(not_ready)
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        self.config.get()?.bucket.as_ref()
    }

    pub fn bucket_url(&self) -> Option<String> {
        self.bucket().map(|bucket| bucket.url().to_owned())
    }

    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        lock(&self.memory)
    }

    /// Waits for a deletion that is under way.
    pub async fn hold(&self, digest: Digest) -> Hold {
        let _no_deletion = self.catalog.lock().await;
        let mut memory = self.memory();
        *memory.holds.entry(digest).or_default() += 1;
        memory.unused_since.remove(&digest);
        Hold { memory: Arc::clone(&self.memory), digest }
    }

    pub fn run(&self, job: JobId) -> Running {
        self.memory().running.insert(job);
        Running { memory: Arc::clone(&self.memory), job }
    }

    /// For the health report.
    pub fn warnings(&self) -> Vec<String> {
        let own = self.bucket_url();
        let describe =
            |bucket: Option<&str>| bucket.map_or("no [blobs]".to_owned(), |url| format!("blobs in {url}"));
        let memory = self.memory();
        let mut warnings = memory.warnings.clone();
        warnings.extend(memory.part_warnings.values().flatten().cloned());
        for (server, standby) in &memory.standbys {
            if standby.bucket != own && standby.heard_at.elapsed() < STANDBY_TIMEOUT {
                warnings.push(format!(
                    "server {server} has {}, and the leader has {}: give every server the same [blobs]",
                    describe(standby.bucket.as_deref()),
                    describe(own.as_deref())
                ));
            }
        }
        warnings.sort();
        warnings
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut memory = lock(&self.memory);
        match memory.holds.get_mut(&self.digest) {
            Some(holds @ 2..) => *holds -= 1,
            _ => drop(memory.holds.remove(&self.digest)),
        }
        memory.unused_since.remove(&self.digest);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        lock(&self.memory).running.remove(&self.job);
    }
}
