//! When the leader takes a snapshot, warns of a filling store, and trims the log.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{BusError, Fill, Reminder};
use sandfleet_events::frame::Head;
use sandfleet_events::{OperatorChange, Timestamp};
use sandfleet_model::CLOCK_TOLERANCE;
use tokio::time::{Instant, sleep, timeout};

use super::keeper::Keeper;
use crate::state::Api;
use crate::store::Mark;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The wait after a trim that made no room.
const TRIM_RETRY_DELAY: Duration = Duration::from_secs(2);
/// If such a trim took long, the wait is this many times as long as it took.
const TRIM_RETRY_FACTOR: u32 = 5;
/// A store that is found past the mark for trimming, as after an upgrade, has given no warning yet.
const NOTICE_TIME: Duration = Duration::from_hours(1);

#[derive(Clone, Copy)]
struct Taken {
    index: u64,
    at: Timestamp,
}

/// Lasts for one term.
struct Schedule<'a> {
    keeper: &'a Keeper,
    /// The last snapshot, or the last try to take one.
    last: Option<Taken>,
    warned_at: Option<Instant>,
    /// Set once the store has been seen below the mark for trimming.
    has_seen_room: bool,
    /// The limit by which the queues were last bounded.
    bounded_by: u64,
    no_trim_before: Option<Instant>,
}

/// Claims can be placed without snapshots and without the archive, so no trouble here ends the term.
pub(crate) async fn keep(api: Arc<Api>, fleet: Fleet) -> BusError {
    let keeper = match Keeper::new(&api, Some(fleet)).await {
        Ok(keeper) => keeper,
        Err(error) => return error,
    };
    let schedule = Schedule {
        keeper: &keeper,
        last: None,
        warned_at: None,
        has_seen_room: false,
        bounded_by: 0,
        no_trim_before: None,
    };
    let archiving = async {
        match &keeper.archiver {
            Some(archiver) => archiver.keep_up().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        never = schedule.run() => match never {},
        never = archiving => match never {},
    }
}

impl Schedule<'_> {
    async fn run(mut self) -> Infallible {
        let interval = CHECK_INTERVAL.min(self.keeper.settings.interval);
        let mut reminder = Reminder::default();
        loop {
            sleep(SHORTEST_CHECK_INTERVAL).await;
            let _ = timeout(interval, self.keeper.api.store.pressure.notified()).await;
            let outcomes =
                [self.trim_if_filling().await, self.bound_queues().await, self.take_if_due().await];
            if let Some(error) = outcomes.into_iter().find_map(Result::err)
                && reminder.is_due(&error.to_string())
            {
                tracing::warn!("{error}");
            }
        }
    }

    async fn bound_queues(&mut self) -> Result<(), BusError> {
        if let Some(fill) = self.keeper.api.store.fill().filter(|fill| fill.limit != self.bounded_by) {
            self.keeper.bus.bound_queues(fill.limit).await?;
            self.bounded_by = fill.limit;
        }
        Ok(())
    }

    async fn trim_if_filling(&mut self) -> Result<(), BusError> {
        let keeper = self.keeper;
        let store = &keeper.api.store;
        self.has_seen_room |= store.fill().is_some() && !store.is_past(Mark::Trimming);
        let Some(Fill { used, limit }) = store.fill().filter(|_| store.is_past(Mark::Warning)) else {
            self.warned_at = None;
            return Ok(());
        };
        if self.warned_at.is_none() {
            self.warned_at = Some(Instant::now());
            store.warning().inspect(|warning| tracing::warn!("{warning}"));
            let keeps_all_history = store.keeps_all_history();
            keeper
                .note(OperatorChange::StoreFilling {
                    used_bytes: used,
                    limit_bytes: limit,
                    keeps_all_history,
                })
                .await?;
        }
        // A trim that loses no history needs no notice.
        let is_on_notice = keeper.archiver.is_none()
            && !self.has_seen_room
            && self.warned_at.is_some_and(|at| at.elapsed() < NOTICE_TIME);
        if is_on_notice && !store.would_pass(Mark::Reserve, keeper.margin()) {
            return Ok(());
        }
        let began = Instant::now();
        if !store.is_past(Mark::Trimming) || self.no_trim_before.is_some_and(|time| began < time) {
            return Ok(());
        }
        let outcome = keeper.make_room().await;
        // The archive has retries of its own, and the time spent waiting for it is no work that a retry repeats.
        let factor = if store.archived.error().is_some() { 0 } else { TRIM_RETRY_FACTOR };
        if !matches!(outcome, Ok(true)) {
            self.no_trim_before = Some(Instant::now() + TRIM_RETRY_DELAY.max(began.elapsed() * factor));
        }
        outcome.map(drop)
    }

    async fn take_if_due(&mut self) -> Result<(), BusError> {
        let keeper = self.keeper;
        let last = match self.last {
            Some(last) => last,
            None => self.newest_stored().await?,
        };
        self.last = Some(last);
        let now = crate::clock::now();
        let index = keeper.api.view.position().head.index;
        let new_events = index.saturating_sub(last.index);
        // A snapshot that is dated in the future is from before the time was set back.
        let is_recent = (last.at - CLOCK_TOLERANCE..last.at + keeper.settings.interval).contains(&now);
        if is_recent && new_events < keeper.settings.after_events.max(1) {
            return Ok(());
        }
        self.last = Some(Taken { index, at: now });
        let _alone = keeper.api.store.changing.lock().await;
        let taken = if new_events > 0 { keeper.take(Mark::Reserve).await.map(drop) } else { Ok(()) };
        keeper.trim_by_age().await.and(taken)
    }

    /// So that frequent elections put no snapshot off.
    async fn newest_stored(&self) -> Result<Taken, BusError> {
        let sequence = self.keeper.bus.snapshots().await?.last().map_or(1, |name| name.sequence);
        Ok(match self.keeper.log.entry(sequence).await?.and_then(|entry| entry.frame.ok()) {
            Some(frame) => Taken { index: Head::of(&frame).index, at: frame.at },
            None => Taken { index: 0, at: crate::clock::now() },
        })
    }
}
