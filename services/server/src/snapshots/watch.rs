//! Every server measures the store, for its health report and its metrics.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::Reminder;
use tokio::time::{sleep, timeout};

use super::keeper::Keeper;
use crate::state::{Api, ServerRole};
use crate::store::Mark;

const MEASURE_INTERVAL: Duration = Duration::from_secs(2);
/// A server without a leader for this many measurements in a row may act in its place.
const LEADERLESS_MEASUREMENTS: u32 = 3;

/// A store that is full already lets nobody be elected, so then a server trims it without leading.
pub(crate) async fn watch_store(api: Arc<Api>) {
    let mut role = api.role();
    let mut reminder = Reminder::default();
    let mut leaderless = 0u32;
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
        // The reason for having no leader has been logged, unless it is the archive that holds up the trim.
        if let Err(error) = outcome
            && (api.is_leader() || api.store.archived.error().is_some())
            && reminder.is_due(&error.to_string())
        {
            tracing::warn!("{error}");
        }
        leaderless = if is_led { 0 } else { leaderless.saturating_add(1) };
        if is_led {
            sleep(MEASURE_INTERVAL).await;
        } else {
            let is_led = |role: &ServerRole| !matches!(role, ServerRole::Waiting(_));
            drop(timeout(MEASURE_INTERVAL, role.wait_for(is_led)).await);
        }
    }
}
