//! The leader's care of volumes: it has the files of deleted ones removed, and notes which file system has the others.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::BusError;
use sandfleet_events::{ApiError, TenantId, Uid, VolumePin, backoff};
use sandfleet_model::{Control, VolumeControl};
use tokio::time::{Instant, MissedTickBehavior, interval};

use crate::state::Api;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const REMOVALS_AT_ONCE: usize = 16;
/// So that one tenant's large volumes hold up no other's.
const REMOVALS_OF_TENANT: usize = 4;
const LONGEST_RETRY_DELAY: Duration = Duration::from_mins(5);

struct Failure {
    count: u32,
    retry_at: Instant,
}

/// Works from the view alone, so a new leader finishes what an earlier one began. It never returns.
pub(crate) async fn maintain(api: Arc<Api>, fleet: Fleet) -> BusError {
    let mut ticks = interval(CHECK_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut removals = FuturesUnordered::new();
    let mut under_way = HashMap::<Uid, TenantId>::new();
    let mut failures = HashMap::<Uid, Failure>::new();
    let mut due = BTreeMap::<TenantId, Vec<VolumePin>>::new();
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                due.clear();
                for (tenant, pin) in look(&api, &fleet).await {
                    let is_due = failures.get(&pin.uid).is_none_or(|failure| failure.retry_at <= Instant::now());
                    if is_due && !under_way.contains_key(&pin.uid) {
                        due.entry(tenant).or_default().push(pin);
                    }
                }
            }
            Some((uid, outcome)) = removals.next() => {
                under_way.remove(&uid);
                note(&mut failures, uid, outcome);
            }
        }
        for (tenant, pins) in &mut due {
            while under_way.len() < REMOVALS_AT_ONCE
                && under_way.values().filter(|other| *other == tenant).count() < REMOVALS_OF_TENANT
                && let Some(pin) = pins.pop()
            {
                under_way.insert(pin.uid, tenant.clone());
                removals.push(remove(&api, &fleet, tenant.clone(), pin));
            }
        }
    }
}

/// Gives the deleted volumes, if a worker could remove them.
async fn look(api: &Api, fleet: &Fleet) -> Vec<(TenantId, VolumePin)> {
    let (deleted, lacks_store) = (api.view.deleted_volumes(), api.view.lacks_volume_store());
    if (deleted.is_empty() && !lacks_store) || api.view.volume_workers().is_empty() {
        return Vec::new();
    }
    if lacks_store && let Err(error) = fleet.control(Control::Volume(VolumeControl::ChooseStore)).await {
        tracing::debug!("cannot choose the volumes' file system: {error}");
    }
    deleted
}

async fn remove(api: &Api, fleet: &Fleet, tenant: TenantId, pin: VolumePin) -> (Uid, Result<(), ApiError>) {
    let removing = async {
        api.data_plane.volume_files(tenant, pin, None).remove().await?;
        fleet.control(Control::Volume(VolumeControl::NoteRemoved(pin.uid))).await
    };
    (pin.uid, removing.await)
}

fn note(failures: &mut HashMap<Uid, Failure>, uid: Uid, outcome: Result<(), ApiError>) {
    let count = failures.remove(&uid).map_or(0, |failure| failure.count);
    if let Err(error) = outcome {
        tracing::warn!(volume = %uid, "the files of a deleted volume are still there: {error}");
        let retry_at = Instant::now() + backoff(CHECK_INTERVAL, count, LONGEST_RETRY_DELAY);
        failures.insert(uid, Failure { count: count.saturating_add(1), retry_at });
    }
}
