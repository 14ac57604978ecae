//! Every server measures the store, for its health report and its metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sandfleet_bus::internal::{BusError, EventLog, Fill, Reminder};
use sandfleet_events::{ApiError, Fields, StoreStatus};
use tokio::time::{Instant, sleep, timeout};

use super::Mark;
use crate::api::{Api, Duty, try_again};
use crate::snapshots::Keeper;

const MEASURE_INTERVAL: Duration = Duration::from_secs(2);
/// NATS can be given another limit while it runs.
const PROBE_INTERVAL: Duration = Duration::from_mins(10);
const PROBE_INTERVAL_WHEN_FILLING: Duration = Duration::from_secs(30);
/// A server without a leader for this many measurements in a row may act in its place.
const LEADERLESS_MEASUREMENTS: u32 = 3;

#[derive(Default)]
pub(super) struct Gauge {
    /// With no system account, the limit that the last probe found.
    probed: Option<u64>,
    log_bytes: u64,
}

impl Api {
    /// Only one server should do it at a time. A new term may follow a restart of NATS, with another limit.
    async fn probe_if_due(&self) -> Result<(), BusError> {
        let link = self.link().map_err(BusError::while_doing("measure NATS's store"))?;
        let (mut last, term) = (self.store.last_probe.lock().await, self.view.position().head.term);
        let interval =
            if self.store.is_past(Mark::Warning) { PROBE_INTERVAL_WHEN_FILLING } else { PROBE_INTERVAL };
        if link.system.is_none()
            && last.is_none_or(|(at, in_term)| at.elapsed() > interval || in_term != term)
        {
            let limit = link.bus.probe_store_limit(&link.bus.account_use().await?).await?;
            self.store.gauge.lock().await.probed = Some(limit);
            *last = Some((Instant::now(), term));
        }
        Ok(())
    }

    pub async fn measure_store(&self, may_probe: bool) -> Result<(), BusError> {
        let probe = if may_probe { self.probe_if_due().await } else { Ok(()) };
        let link = self.link().map_err(BusError::while_doing("measure NATS's store"))?;
        let mut gauge = self.store.gauge.lock().await;
        // What is written meanwhile counts twice, and not never.
        let written = self.store.written.load(Relaxed);
        let account = link.bus.account_use().await?;
        gauge.log_bytes = account.log_bytes;
        let mut fills = account.fills;
        fills.extend(gauge.probed.map(|limit| Fill { used: account.used, limit }));
        if let Some(system) = &link.system {
            fills.extend(system.stores().await?);
        }
        let share = |fill: &Fill| fill.used as f64 / fill.limit.max(1) as f64;
        if let Some(Fill { used, limit }) = fills.into_iter().max_by(|a, b| share(a).total_cmp(&share(b))) {
            self.store.offset.store(used.wrapping_sub(written), Relaxed);
            self.store.limit.store(limit, Relaxed);
            return Ok(());
        }
        probe
    }

    pub async fn store_status(&self) -> Result<StoreStatus, ApiError> {
        self.measure_store(self.is_leader()).await.map_err(try_again)?;
        let log = EventLog::open(&self.link()?.bus).await.map_err(try_again)?;
        let first = log.entry(*log.extent().await.map_err(try_again)?.start()).await.map_err(try_again)?;
        let first = first.and_then(|entry| entry.frame.ok());
        let Fill { used, limit } = self.store.fill().ok_or_else(|| {
            try_again("without SANDFLEET_NATS_SYSTEM only the leader knows the limit, once NATS has told it")
        })?;
        Ok(Fields::<StoreStatus> {
            archived_index: None,
            archive_error: None,
            used_bytes: used,
            limit_bytes: limit,
            log_bytes: self.store.gauge.lock().await.log_bytes,
            first_index: first.as_ref().map_or(1, |frame| frame.first_index),
            first_at: first.map(|frame| frame.at),
            keeps_all_history: self.store.keeps_all_history(),
            takes_claims: !self.store.is_past(Mark::Reserve),
        }
        .into())
    }
}

/// A store that is full already lets nobody be elected, so then a server trims it without leading.
pub(crate) async fn watch(api: Arc<Api>) {
    let (mut duty, mut reminder, mut leaderless) = (api.duty(), Reminder::default(), 0u32);
    loop {
        let is_led = api.readiness().is_ok();
        let stands_in = !is_led && leaderless >= LEADERLESS_MEASUREMENTS;
        let mut outcome = api.measure_store(api.is_leader() || stands_in).await;
        if outcome.is_ok()
            && stands_in
            && api.store.is_past(Mark::Full)
            && let Ok(keeper) = Keeper::new(&api, None).await
        {
            outcome = keeper.make_room().await.map(drop);
        }
        // Without a leader, the reason for that has been logged.
        if let Err(error) = outcome
            && api.is_leader()
            && reminder.is_due(&error.to_string())
        {
            tracing::warn!("{error}");
        }
        leaderless = if is_led { 0 } else { leaderless.saturating_add(1) };
        if is_led {
            sleep(MEASURE_INTERVAL).await;
        } else {
            let is_led = |duty: &Duty| !matches!(duty, Duty::Waiting(_));
            drop(timeout(MEASURE_INTERVAL, duty.wait_for(is_led)).await);
        }
    }
}
