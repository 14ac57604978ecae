//! Keeps NATS's store from filling. Claims and images stop short of a reserve, which is left to renewals, releases,
//! agents and the operator. `snapshots` trims the log well before they have to.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sandfleet_bus::internal::{Bus, BusError, Fill, System};
use sandfleet_events::{ApiError, ErrorCode};
use sandfleet_model::Snapshots;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};

use super::archived::Archived;
use super::gauge::Gauge;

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

#[derive(Default)]
pub(crate) struct Store {
    pub settings: OnceLock<Snapshots>,
    /// 0 while the limit is not known.
    limit: AtomicU64,
    /// What this server has written since it started. A small store can fill between two measurements.
    written: AtomicU64,
    /// What is used, less `written`, with wrapping.
    offset: AtomicU64,
    /// What has been admitted, and is not written yet.
    promised: Arc<AtomicU64>,
    log_bytes: AtomicU64,
    pub gauge: Gauge,
    /// Held during a measurement, so that an older one never replaces a newer.
    measuring: Mutex<()>,
    pub archived: Archived,
    /// Wakes whoever trims.
    pub pressure: Notify,
    /// Held while snapshots are taken or deleted.
    pub changing: Mutex<()>,
}

/// Room that is promised to a write. Keep it until that write is stored or refused.
pub(crate) struct Room {
    promised: Arc<AtomicU64>,
    bytes: u64,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.promised.fetch_sub(self.bytes, Relaxed);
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

    pub fn log_bytes(&self) -> u64 {
        self.log_bytes.load(Relaxed)
    }

    pub fn bytes_written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    /// Says whether a limit was found.
    pub async fn measure(&self, bus: &Bus, system: Option<&System>) -> Result<bool, BusError> {
        let _alone = self.measuring.lock().await;
        // What is written meanwhile counts twice, which errs towards a fuller store.
        let written = self.bytes_written();
        let measurement = self.gauge.measure(bus, system).await?;
        self.log_bytes.store(measurement.log_bytes, Relaxed);
        let Some(Fill { used, limit }) = measurement.fill else { return Ok(false) };
        self.offset.store(used.wrapping_sub(written), Relaxed);
        self.limit.store(limit, Relaxed);
        Ok(true)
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

    /// For a write that may not take from the reserve. The caller waits a while for a trim.
    pub async fn admit(&self, bytes: usize) -> Result<Room, ApiError> {
        let bytes = bytes as u64;
        let mut give_up_at = None;
        loop {
            let promised = self.promised.fetch_add(bytes, Relaxed) + bytes;
            let room = Room { promised: Arc::clone(&self.promised), bytes };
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
        let fix = if self.keeps_all_history() {
            "snapshots.keep_all_history is set, so an operator must give NATS more disk, \
             or export the log and run `sandfleet operator store trim`"
        } else if self.archived.error().is_some() {
            // Tenants read this, so the bucket's name and the cause are left to the health report.
            "the log cannot be archived, and so is not trimmed. An operator must mend the S3 service, \
             give NATS more disk, or run `sandfleet operator store trim --force --no-archive`"
        } else {
            "try again later. If it lasts, an operator must give NATS more disk, or delete templates"
        };
        format!(
            "NATS's store holds {} of {} MiB, and the rest is kept for renewals and releases: {fix}",
            mib(used),
            mib(limit)
        )
    }

    /// For the health report.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.warning().into_iter().chain(self.archived.error())
    }

    /// Says that the store is filling, if it is.
    pub fn warning(&self) -> Option<String> {
        let Fill { used, limit } = self.fill().filter(|_| self.is_past(Mark::Warning))?;
        if self.is_past(Mark::Reserve) {
            return Some(format!("claims are refused, since {}", self.refusal()));
        }
        let at = |mark: Mark, outcome: &str| {
            format!("NATS's store holds {} of {} MiB. At {}% {outcome}", mib(used), mib(limit), mark as u64)
        };
        let archived = self.archived.lock().clone();
        Some(if self.keeps_all_history() {
            at(Mark::Reserve, "claims are refused: give NATS more disk")
        } else if archived.error.is_some() {
            at(Mark::Reserve, "claims are refused, unless the log can be archived again")
        } else if archived.sequence > 0 {
            at(Mark::Trimming, "the oldest history is trimmed, and stays in the archive")
        } else {
            at(Mark::Trimming, "the oldest history is trimmed: run `sandfleet audit export` if you need it")
        })
    }
}
