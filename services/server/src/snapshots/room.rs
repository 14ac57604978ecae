//! Makes room in the store by trimming the oldest history, and no more of it than is needed.

use std::cmp::Reverse;
use std::sync::Arc;

use futures::TryStreamExt;
use sandfleet_bus::internal::{Bus, BusError, EventLog, Fill, SnapshotName, StreamKind, pack};
use sandfleet_events::frame::{Frame, FrameError};
use sandfleet_model::{Snapshot, View};
use tokio::task::spawn_blocking;

use super::keeper::Keeper;
use crate::store::{Mark, read_base, read_snapshot};

const WHAT: &str = "trim the log";
const REASON: &str = "NATS's store needed the room";
/// No history is given up for less than this part of the store.
const LEAST_GAIN: u64 = 50;

/// A log in this store, which may be a copy of another region's.
struct StoredLog {
    bus: Bus,
    bytes: u64,
    is_own: bool,
}

struct Measured {
    snapshot: Snapshot,
    /// What the snapshot would take in the store.
    bytes: u64,
}

/// No snapshot can stand between the chunks of a restore.
fn ends_within_restore(frame: &Frame) -> bool {
    frame.events.last().is_some_and(|event| ["RestoreChunk", "RestoreEnv"].contains(&event.kind()))
}

impl Keeper {
    /// Says whether there is room now, or more than before.
    pub async fn make_room(&self) -> Result<bool, BusError> {
        let store = &self.api.store;
        let _alone = store.changing.lock().await;
        self.api.measure_store(false).await?;
        // Until the upgrade is done no event can warn of a trim, so history goes only where claims would stop.
        let mark = if self.api.view.revision() >= 2 { Mark::Trimming } else { Mark::Reserve };
        if !store.would_pass(mark, self.margin()) {
            return Ok(!store.is_past(Mark::Trimming));
        }
        let mut logs = Vec::new();
        for region in self.bus.regions_with_logs().await? {
            let bus = self.bus.of_region(&region);
            let is_own = region == self.api.region;
            // Two regions can share one NATS. Each then trims its own.
            if is_own && !store.keeps_all_history() || !is_own && bus.copied_log().await?.is_some() {
                let bytes = bus.stream_bytes(StreamKind::Log).await?;
                logs.push(StoredLog { bus, bytes, is_own });
            }
        }
        logs.sort_by_key(|log| Reverse(log.bytes));
        for StoredLog { bus, bytes, is_own } in logs {
            let has_trimmed = match is_own {
                true => self.trim_oldest(bytes).await?,
                false => bytes > self.margin() && trim_copy(&bus).await?,
            };
            if has_trimmed {
                return self.api.measure_store(false).await.map(|()| true);
            }
        }
        Ok(false)
    }

    pub(super) fn margin(&self) -> u64 {
        self.api.store.fill().map_or(0, |fill| fill.limit / LEAST_GAIN)
    }

    async fn trim_oldest(&self, log_bytes: u64) -> Result<bool, BusError> {
        let Some(Fill { used, limit }) = self.api.store.fill() else { return Ok(false) };
        // Where images take much of the store, the aim is out of reach, and half of the history stays.
        let wanted = used.saturating_sub(Mark::Trimmed.of(limit)).min(log_bytes / 2).max(self.margin());
        if self.fleet.is_some() && !self.api.store.is_past(Mark::Full) {
            match self.snapshot_of_the_past(wanted).await {
                Ok(Some(base)) => return self.trim_behind(base, REASON).await,
                Ok(None) => {}
                Err(error) => tracing::warn!("{error}"),
            }
        }
        // With no room for another snapshot, one that is there must do. That may cost more history, so it is the last resort.
        let first = *self.log.sequence_range().await?.start();
        if self.api.store.would_pass(Mark::Reserve, self.margin()) {
            let usable = first + 1..=self.trim_limit();
            for base in self.bus.snapshots().await?.into_iter().filter(|name| usable.contains(&name.sequence))
            {
                if self.trim_behind(base, REASON).await? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Replays the oldest `wanted` bytes of the log, and stores the state at that point. The replay goes further if that state
    /// is too large to make room, as while it holds many sandboxes that have just ended.
    async fn snapshot_of_the_past(&self, wanted: u64) -> Result<Option<SnapshotName>, BusError> {
        let first = *self.log.sequence_range().await?.start();
        let last = self.api.view.position().frame_sequence.min(self.trim_limit());
        if last <= first {
            return Ok(None);
        }
        let view = Arc::new(View::default());
        if let Some(base) =
            read_base(&self.bus, &self.log, first, |warning| tracing::warn!("{warning}")).await?
        {
            let view = Arc::clone(&view);
            spawn_blocking(move || view.load(base)).await.map_err(BusError::while_doing(WHAT))?;
        }
        let mut entries = self.log.read(view.position().sequence + 1..=last).await?;
        let mut replayed = 0;
        let mut next_try = wanted;
        let mut may_hurry = true;
        while let Some(entry) = entries.try_next().await? {
            replayed += entry.stored_bytes as u64;
            let frame = match entry.frame {
                Ok(frame) if frame.first_index > view.position().head.index => frame,
                Ok(_) | Err(FrameError::NotAFrame) => continue,
                Err(error) => return Err(BusError::while_doing(WHAT)(error)),
            };
            let is_last = entry.sequence == last;
            let may_stop = !ends_within_restore(&frame);
            view.apply(entry.sequence, frame).map_err(BusError::while_doing(WHAT))?;
            tokio::task::yield_now().await;
            // Claims wait meanwhile.
            let is_urgent = may_hurry && replayed >= wanted / 2 && self.api.store.is_past(Mark::Reserve);
            if !may_stop || replayed < next_try && !is_last && !is_urgent {
                continue;
            }
            let Measured { snapshot, bytes } = self.measured_snapshot(&view).await?;
            let gains = match is_last {
                true => {
                    replayed + self.bus.stream_bytes(StreamKind::Snapshots).await? >= bytes + self.margin()
                }
                false => bytes <= replayed / 2,
            };
            if gains && !self.api.store.would_pass(Mark::Full, bytes) {
                let taken_at = snapshot.head().at;
                return self.store(snapshot, taken_at, Mark::Full).await.map(Some);
            }
            next_try = replayed + replayed / 2;
            may_hurry = false;
        }
        Ok(None)
    }

    async fn measured_snapshot(&self, view: &Arc<View>) -> Result<Measured, BusError> {
        let api = Arc::clone(&self.api);
        let view = Arc::clone(view);
        let measuring = spawn_blocking(move || {
            let snapshot = api.image_of(&view).with_sandboxes_by_worker();
            let bytes = snapshot.pieces().map(|piece| pack(piece.into()).len() as u64).sum();
            Measured { snapshot, bytes }
        });
        measuring.await.map_err(BusError::while_doing(WHAT))
    }
}

/// Another region may have a larger store than this one, and keeps what is trimmed here.
async fn trim_copy(bus: &Bus) -> Result<bool, BusError> {
    let log = EventLog::open(bus).await?;
    let first = *log.sequence_range().await?.start();
    for base in bus.snapshots().await?.into_iter().filter(|name| name.sequence > first) {
        if read_snapshot(bus, &log, base).await?.is_ok() {
            log.trim_to(base.sequence).await?;
            tracing::info!(
                "trimmed the copy of region {} up to frame {}: {REASON}",
                bus.subjects.0,
                base.sequence
            );
            return Ok(true);
        }
    }
    Ok(false)
}
