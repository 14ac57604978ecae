//! Keeps NATS's store from filling. Claims and images stop short of a reserve, which is left to renewals, releases,
//! agents and the operator. `snapshots` trims the log well before they have to.

mod gauge;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sandfleet_bus::internal::Fill;
use sandfleet_events::{ApiError, ErrorCode, SandboxKey, TenantId, ValidClaim};
use sandfleet_model::Snapshots;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};

use crate::api::Api;
pub(crate) use gauge::watch;

/// Each is a percentage of the store.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    /// A trim aims for this.
    Trimmed = 45,
    Warning = 55,
    Trimming = 70,
    /// The rest is the reserve. The work queues can take half of it.
    Reserve = 80,
    /// Not even the snapshot that a trim needs may pass it.
    Full = 95,
}

impl Mark {
    pub fn of(self, limit: u64) -> u64 {
        limit / 100 * self as u64
    }
}

/// How long a claim waits for a trim.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What a claim's events take beside its own text.
const CLAIM_BYTES: usize = 1 << 10;

#[derive(Default)]
pub(crate) struct Store {
    pub settings: OnceLock<Snapshots>,
    /// 0 while it is not known.
    limit: AtomicU64,
    /// What this server has written since it started. A small store can fill between two measurements.
    written: AtomicU64,
    /// Added to `written`, with wrapping, it gives what is used.
    offset: AtomicU64,
    /// What has been admitted, and is not written yet.
    promised: Arc<AtomicU64>,
    gauge: Mutex<gauge::Gauge>,
    /// When, and in which term.
    last_probe: Mutex<Option<(Instant, u64)>>,
    /// Wakes whoever trims.
    pub pressure: Notify,
    /// Held while snapshots are taken or deleted.
    pub changing: Mutex<()>,
}

/// Keep it until what it was given for is written, or refused.
pub(crate) struct Room(Arc<AtomicU64>, u64);

impl Drop for Room {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

fn mib(bytes: u64) -> u64 {
    bytes >> 20
}

impl Store {
    pub fn keeps_all_history(&self) -> bool {
        self.settings.get().is_some_and(|settings| settings.keep_all_history)
    }

    pub fn fill(&self) -> Option<Fill> {
        let used = self.written.load(Relaxed).wrapping_add(self.offset.load(Relaxed));
        Some(Fill { used, limit: self.limit.load(Relaxed) }).filter(|fill| fill.limit > 0)
    }

    pub fn would_pass(&self, mark: Mark, bytes: u64) -> bool {
        self.fill().is_some_and(|Fill { used, limit }| used.saturating_add(bytes) > mark.of(limit))
    }

    pub fn is_past(&self, mark: Mark) -> bool {
        self.would_pass(mark, 0)
    }

    pub fn note_written(&self, bytes: usize) {
        self.written.fetch_add(bytes as u64, Relaxed);
        if self.is_past(Mark::Trimming) {
            self.pressure.notify_one();
        }
    }

    /// For a write that may not take from the reserve. It waits a while for a trim.
    pub async fn admit(&self, bytes: usize) -> Result<Room, ApiError> {
        let (bytes, mut give_up_at) = (bytes as u64, None);
        loop {
            let promised = self.promised.fetch_add(bytes, Relaxed) + bytes;
            let room = Room(Arc::clone(&self.promised), bytes);
            if !self.would_pass(Mark::Reserve, promised) {
                return Ok(room);
            }
            drop(room);
            self.pressure.notify_one();
            if self.keeps_all_history() && self.would_pass(Mark::Reserve, bytes) {
                return Err(ApiError::new(ErrorCode::Quota, self.refusal()));
            } else if *give_up_at.get_or_insert_with(|| Instant::now() + ROOM_TIMEOUT) <= Instant::now() {
                return Err(ApiError::overloaded(self.refusal()));
            }
            sleep(ROOM_POLL_INTERVAL).await;
        }
    }

    fn refusal(&self) -> String {
        let Fill { used, limit } = self.fill().unwrap_or(Fill { used: 0, limit: 0 });
        let fix = match self.keeps_all_history() {
            true => {
                "snapshots.keep_all_history is set, so an operator must give NATS more disk, \
                     or export the log and run `sandfleet operator store trim`"
            }
            false => {
                "try again later. If it lasts, an operator must give NATS more disk, or delete templates"
            }
        };
        format!(
            "NATS's store holds {} of {} MiB, and the rest is kept for renewals and releases: {fix}",
            mib(used),
            mib(limit)
        )
    }

    pub fn warning(&self) -> Option<String> {
        let Fill { used, limit } = self.fill().filter(|_| self.is_past(Mark::Warning))?;
        if self.is_past(Mark::Reserve) {
            return Some(format!("claims are refused, since {}", self.refusal()));
        }
        let (mark, outcome) = match self.keeps_all_history() {
            true => (Mark::Reserve, "claims are refused: give NATS more disk"),
            false => {
                (Mark::Trimming, "the oldest history is trimmed: run `sandfleet audit export` if you need it")
            }
        };
        Some(format!("NATS's store holds {} of {} MiB. At {}% {outcome}", mib(used), mib(limit), mark as u64))
    }
}

impl Api {
    /// A repeat writes nothing, and needs no room.
    pub async fn admit_claim(&self, tenant: &TenantId, claim: &ValidClaim) -> Result<Option<Room>, ApiError> {
        let spec = &claim.spec;
        let env = claim.env.expose().iter().map(|(name, value)| 2 * name.len() + value.len());
        let labels =
            spec.labels.iter().chain(spec.selector.iter()).map(|(key, value)| key.len() + value.len());
        let bytes =
            CLAIM_BYTES + env.chain(labels).chain(spec.command.iter().map(String::len)).sum::<usize>();
        let is_repeat = || {
            let key = claim.id.clone().map(|id| SandboxKey { tenant: tenant.clone(), id });
            key.is_some_and(|key| self.view.sandbox(&key).is_ok_and(|sandbox| sandbox.holds_its_id()))
        };
        if self.store.would_pass(Mark::Reserve, bytes as u64) && is_repeat() {
            return Ok(None);
        }
        self.store.admit(bytes).await.map(Some)
    }

    /// A queued claim stays in its queue until there is room, since a logged refusal would take from the reserve.
    pub async fn until_room_for(&self, bytes: usize) -> Room {
        loop {
            match self.store.admit(bytes + CLAIM_BYTES).await {
                Ok(room) => return room,
                Err(_) => sleep(ROOM_POLL_INTERVAL * 10).await,
            }
        }
    }
}
