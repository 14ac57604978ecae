//! The leader's chore: it takes snapshots, deletes old ones, and has the log trimmed.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{Bus, BusError, EventLog, Fill, Reminder, SnapshotName, pack};
use sandfleet_events::frame::Head;
use sandfleet_events::{OperatorChange, Timestamp};
use sandfleet_model::{CLOCK_TOLERANCE, Snapshot, Snapshots};
use sha2::{Digest as _, Sha256};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::{PIECES_AHEAD, read_snapshot, retention};
use crate::api::Api;
use crate::store::Mark;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// After a trim that made no room. One that took long waits this many times as long.
const TRIM_RETRY_DELAY: Duration = Duration::from_secs(2);
const TRIM_RETRY_FACTOR: u32 = 5;
/// A store that is found past the mark for trimming, as after an upgrade, has given no warning yet.
const NOTICE_TIME: Duration = Duration::from_hours(1);

pub(crate) struct Keeper {
    pub(super) api: Arc<Api>,
    pub(super) bus: Bus,
    pub(super) log: EventLog,
    /// None if this server does not lead.
    pub(super) fleet: Option<Fleet>,
    settings: Snapshots,
}

/// What the chore remembers within a term.
#[derive(Default)]
struct Memory {
    /// The index and the time of the last snapshot, or of the last try.
    last: Option<(u64, Timestamp)>,
    warned_at: Option<Instant>,
    /// Set once the store has been seen below the mark for trimming.
    has_seen_room: bool,
    /// The limit by which the queues were last bounded.
    bounded_by: u64,
    no_trim_before: Option<Instant>,
}

/// Claims can be placed without snapshots, so no trouble here ends the term.
pub(crate) async fn keep(api: Arc<Api>, fleet: Fleet) -> BusError {
    let keeper = match Keeper::new(&api, Some(fleet)).await {
        Ok(keeper) => keeper,
        Err(error) => return error,
    };
    let (mut reminder, mut memory) = (Reminder::default(), Memory::default());
    loop {
        sleep(SHORTEST_CHECK_INTERVAL).await;
        let _ = timeout(CHECK_INTERVAL.min(keeper.settings.interval), api.store.pressure.notified()).await;
        let outcomes = [
            keeper.tend_store(&mut memory).await,
            keeper.bound_queues(&mut memory).await,
            keeper.take_if_due(&mut memory.last).await,
        ];
        if let Some(error) = outcomes.into_iter().find_map(Result::err)
            && reminder.is_due(&error.to_string())
        {
            tracing::warn!("{error}");
        }
    }
}

impl Keeper {
    pub async fn new(api: &Arc<Api>, fleet: Option<Fleet>) -> Result<Self, BusError> {
        let bus = api.link().map_err(BusError::while_doing("keep snapshots"))?.bus.clone();
        let settings = api.store.settings.get().cloned().unwrap_or_default();
        Ok(Self { api: Arc::clone(api), log: EventLog::open(&bus).await?, bus, fleet, settings })
    }

    /// A log of revision 1 has no event for it.
    pub(super) async fn note(&self, change: OperatorChange) -> Result<(), BusError> {
        match self.fleet.as_ref().filter(|_| self.api.view.revision() >= 2) {
            Some(fleet) => {
                fleet.note(change).await.map_err(BusError::while_doing("log a change to the store"))
            }
            None => Ok(()),
        }
    }

    async fn bound_queues(&self, memory: &mut Memory) -> Result<(), BusError> {
        if let Some(Fill { limit, .. }) = self.api.store.fill().filter(|fill| fill.limit != memory.bounded_by)
        {
            self.bus.bound_queues(limit).await?;
            memory.bounded_by = limit;
        }
        Ok(())
    }

    async fn tend_store(&self, memory: &mut Memory) -> Result<(), BusError> {
        let store = &self.api.store;
        memory.has_seen_room |= store.fill().is_some() && !store.is_past(Mark::Trimming);
        let Some(Fill { used, limit }) = store.fill().filter(|_| store.is_past(Mark::Warning)) else {
            memory.warned_at = None;
            return Ok(());
        };
        if memory.warned_at.is_none() {
            memory.warned_at = Some(Instant::now());
            store.warning().inspect(|warning| tracing::warn!("{warning}"));
            let keeps_all_history = store.keeps_all_history();
            self.note(OperatorChange::StoreFilling {
                used_bytes: used,
                limit_bytes: limit,
                keeps_all_history,
            })
            .await?;
        }
        let is_on_notice =
            !memory.has_seen_room && memory.warned_at.is_some_and(|at| at.elapsed() < NOTICE_TIME);
        if is_on_notice && !store.would_pass(Mark::Reserve, self.margin()) {
            return Ok(());
        }
        let began = Instant::now();
        if !store.is_past(Mark::Trimming) || memory.no_trim_before.is_some_and(|time| began < time) {
            return Ok(());
        }
        let outcome = self.make_room().await;
        if !matches!(outcome, Ok(true)) {
            memory.no_trim_before =
                Some(Instant::now() + TRIM_RETRY_DELAY.max(began.elapsed() * TRIM_RETRY_FACTOR));
        }
        outcome.map(drop)
    }

    async fn take_if_due(&self, last: &mut Option<(u64, Timestamp)>) -> Result<(), BusError> {
        let (index, at) = match *last {
            Some(last) => last,
            None => *last.insert(self.newest_stored().await?),
        };
        let (now, head) = (crate::clock::now(), self.api.view.position().head);
        let new_events = head.index.saturating_sub(index);
        // One that is dated in the future is from before the time was set back.
        let is_recent = (at - CLOCK_TOLERANCE..at + self.settings.interval).contains(&now);
        if is_recent && new_events < self.settings.after_events.max(1) {
            return Ok(());
        }
        *last = Some((head.index, now));
        let _alone = self.api.store.changing.lock().await;
        let taken = if new_events > 0 { self.take(Mark::Reserve).await.map(drop) } else { Ok(()) };
        self.trim_by_age().await.and(taken)
    }

    /// So that frequent elections put no snapshot off.
    async fn newest_stored(&self) -> Result<(u64, Timestamp), BusError> {
        let sequence = self.bus.snapshots().await?.last().map_or(1, |name| name.sequence);
        let frame = self.log.entry(sequence).await?.and_then(|entry| entry.frame.ok());
        Ok(frame.map_or((0, crate::clock::now()), |frame| (Head::of(&frame).index, frame.at)))
    }

    /// Of the present.
    pub(super) async fn take(&self, within: Mark) -> Result<SnapshotName, BusError> {
        let api = Arc::clone(&self.api);
        let image = spawn_blocking(move || api.image_of(&api.view).with_sandboxes_by_worker()).await;
        self.store(image.map_err(BusError::while_doing("take a snapshot"))?, crate::clock::now(), within)
            .await
    }

    /// One that cannot be stored, or does not read back as it was written, is deleted.
    pub(super) async fn store(
        &self,
        image: Snapshot,
        taken_at: Timestamp,
        within: Mark,
    ) -> Result<SnapshotName, BusError> {
        let (mut name, index) = (SnapshotName { sequence: image.sequence(), taken_at }, image.head().index);
        let names = self.bus.snapshots().await?;
        while names.contains(&name) {
            name.taken_at = name.taken_at + Duration::from_millis(1);
        }
        let (encoder, mut pieces) = mpsc::channel(PIECES_AHEAD);
        spawn_blocking(move || {
            image.pieces().try_for_each(|piece| encoder.blocking_send(pack(piece.into())))
        });
        let storing = async {
            let (mut written, mut read) = (Sha256::new(), Sha256::new());
            while let Some(piece) = pieces.recv().await {
                written.update(&piece);
                self.add_piece(name, piece.into(), within).await?;
            }
            let mut stored = pin!(self.bus.read_snapshot(name));
            while let Some(piece) = stored.try_next().await? {
                read.update(piece);
            }
            let is_same = written.finalize() == read.finalize();
            if is_same {
                Ok(())
            } else {
                Err(BusError::while_doing("store a snapshot")("it reads back changed"))
            }
        };
        if let Err(error) = storing.await {
            let _ = self.bus.delete_snapshot(name).await;
            let _ = self.api.measure_store(false).await;
            return Err(error);
        }
        tracing::debug!(index, "took snapshot {name}");
        Ok(name)
    }

    pub(super) async fn add_piece(
        &self,
        name: SnapshotName,
        piece: Vec<u8>,
        within: Mark,
    ) -> Result<(), BusError> {
        let bytes = piece.len();
        if self.api.store.would_pass(within, bytes as u64) {
            return Err(BusError::while_doing("store a snapshot")("NATS's store has no room for it"));
        }
        self.bus.add_to_snapshot(name, piece).await?;
        self.api.store.note_written(bytes);
        Ok(())
    }

    async fn trim_by_age(&self) -> Result<(), BusError> {
        loop {
            let (names, extent) = (self.bus.snapshots().await?, self.log.extent().await?);
            match retention::next_base(&names, &extent, &self.settings, crate::clock::now()) {
                // No event tells of it, since that would call for the next snapshot, and an idle region would never rest.
                Some(base) => self.trim_if_sound(base).await?,
                None => return self.delete_needless().await,
            };
        }
    }

    /// Says whether the snapshot is sound.
    pub(super) async fn trim_behind(&self, base: SnapshotName, reason: &str) -> Result<bool, BusError> {
        let Some(head) = self.trim_if_sound(base).await? else { return Ok(false) };
        self.delete_needless().await?;
        let reason = reason.to_owned();
        self.note(OperatorChange::LogTrimmed { through: head.index, through_at: head.at, reason }).await?;
        Ok(true)
    }

    /// A snapshot that is not sound is deleted, and the log stays.
    async fn trim_if_sound(&self, base: SnapshotName) -> Result<Option<Head>, BusError> {
        match read_snapshot(&self.bus, &self.log, base).await? {
            Ok(image) => {
                self.log.trim_to(base.sequence).await?;
                tracing::info!("trimmed the log up to event {}", image.head().index);
                Ok(Some(image.head()))
            }
            Err(why) => {
                tracing::warn!("snapshot {base} is deleted: {why}");
                self.bus.delete_snapshot(base).await.map(|()| None)
            }
        }
    }

    async fn delete_needless(&self) -> Result<(), BusError> {
        // In this order, a leader that was frozen in between knows none of its successor's.
        let (names, extent) = (self.bus.snapshots().await?, self.log.extent().await?);
        for name in retention::needless(&names, &extent, &self.settings) {
            self.bus.delete_snapshot(name).await?;
        }
        Ok(())
    }
}
