//! The leader's task: its log is mirrored at the hub, and every other log that the hub has is mirrored here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::{Bus, BusError, EventLog, Reminder};
use sandfleet_events::{LogId, RegionId};
use tokio::time::Instant;

use crate::state::{Api, HUB_IS_SILENT, Hub};

/// Copies that are in order are checked and trimmed this often.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);
/// The link to the hub comes up a moment after NATS does.
const QUIET_FAILURES: u32 = 3;

struct MirrorSync {
    bus: Bus,
    replicas: Option<usize>,
    synced_at: HashMap<RegionId, Instant>,
}

/// No trouble with the hub ends the term.
pub(crate) async fn keep_copies(bus: Bus, api: Arc<Api>, replicas: Option<usize>) -> BusError {
    let Some(log) = api.view.log_id() else {
        return std::future::pending().await;
    };
    let mut mirrors = MirrorSync { bus, replicas, synced_at: HashMap::new() };
    let mut reminder = Reminder::default();
    let mut failures = 0;
    let mut looks = api.regions.hub.subscribe();
    loop {
        let hub = looks.borrow_and_update().clone();
        match mirrors.sync_all(log, hub).await {
            Ok(()) if reminder.clear() => {
                tracing::info!("the copies of the regions' logs are in order again")
            }
            Ok(()) => failures = 0,
            Err(error) => {
                failures += 1;
                if failures > QUIET_FAILURES && reminder.is_due(&error.to_string()) {
                    tracing::warn!("{error}. This region serves its own work meanwhile");
                }
            }
        }
        looks.changed().await.expect("`api` holds the sender");
    }
}

impl MirrorSync {
    /// One region's trouble does not keep the others from their turn.
    async fn sync_all(&mut self, log: LogId, hub: Hub) -> Result<(), BusError> {
        let mut regions = match hub {
            Hub::Absent => return Ok(()),
            Hub::Silent => return Err(BusError::Unavailable(HUB_IS_SILENT.to_owned())),
            Hub::HasLogsOf(regions) => regions,
        };
        let own = self.bus.subjects.0.clone();
        self.synced_at.retain(|region, at| regions.contains(region) && at.elapsed() < SYNC_INTERVAL);
        regions.retain(|region| *region != own);
        let mut outcome = Ok(());
        for region in [own.clone()].into_iter().chain(regions) {
            if self.synced_at.contains_key(&region) {
                continue;
            }
            let here = self.bus.of_region(&region);
            let synced = match region == own {
                true => self.sync(&here.at_hub(), &here, log).await,
                false => self.sync_from_hub(&here).await,
            };
            match synced {
                Ok(()) => drop(self.synced_at.insert(region, Instant::now())),
                Err(error) => outcome = Err(BusError::Unavailable(format!("region {region}: {error}"))),
            }
        }
        outcome
    }

    async fn sync_from_hub(&self, here: &Bus) -> Result<(), BusError> {
        match here.at_hub().copied_log().await? {
            Some(log) => self.sync(here, &here.at_hub(), log).await,
            None => Ok(()),
        }
    }

    /// `log` is what `source` holds.
    async fn sync(&self, copies: &Bus, source: &Bus, log: LogId) -> Result<(), BusError> {
        // A mirror whose first call finds its source with no leader tries again only after 40 s.
        EventLog::open(source).await?.sequence_range().await?;
        copies.ensure_copies(source, log, self.replicas).await?;
        // The copy may be all that is left of a region that lost its data, so only an operator deletes it.
        if copies.copied_log().await? != Some(log) {
            return Err(BusError::Unavailable(format!(
                "its copy is of an earlier log. Export that if you need it, and then run \
                 `sandfleet region forget {} --region '*'`",
                copies.subjects.0
            )));
        }
        if copies.delete_outdated_copies(source).await? {
            tracing::info!("a copy of region {} starts again from a snapshot", copies.subjects.0);
            return copies.ensure_copies(source, log, self.replicas).await;
        }
        copies.trim_copies_like(source).await
    }
}
