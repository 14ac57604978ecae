//! The other regions. No region waits on another, so all that is known of them may be out of date.
//!
//! `presence` tells which can be reached, and `stock` whose logs are here and at the hub. `copies` has NATS mirror
//! those logs, and `replica` folds such a copy.

mod copies;
mod neighbour;
mod presence;
mod replica;
mod stock;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures::future::join_all;
use sandfleet_bus::internal::{Bus, BusError, EventLog};
use sandfleet_events::frame::Head;
use sandfleet_events::{ApiError, ErrorCode, Region, RegionId, ServerId, Uid};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::api::Api;
pub(crate) use copies::keep_copies;
use neighbour::Neighbour;
pub(crate) use presence::exchange;
pub(crate) use replica::Replica;
use replica::Replicas;
use stock::Hub;

const HUB_IS_SILENT: &str = "the hub does not answer: check it, and the link to it";

#[derive(Default)]
pub(crate) struct Regions {
    neighbours: Mutex<BTreeMap<RegionId, Neighbour>>,
    replicas: Replicas,
    hub: watch::Sender<Hub>,
}

/// How far a copy of a log has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copied {
    pub log: Option<Uid>,
    pub index: u64,
}

pub(crate) fn unreachable(message: String) -> ApiError {
    ApiError::new(ErrorCode::RegionUnreachable, message)
}

pub(crate) fn in_region(region: &RegionId, ApiError { code, message, .. }: ApiError) -> ApiError {
    ApiError::new(code, format!("in region {region}: {message}"))
}

impl Regions {
    fn neighbours(&self) -> MutexGuard<'_, BTreeMap<RegionId, Neighbour>> {
        self.neighbours.lock().expect("nothing panics under this lock")
    }

    fn hub_fault(&self) -> Option<&'static str> {
        (*self.hub.borrow() == Hub::Silent).then_some(HUB_IS_SILENT)
    }

    /// The servers of it that were heard lately, its leader first.
    pub fn servers_of(&self, region: &RegionId) -> Result<Vec<ServerId>, ApiError> {
        let why = match self.neighbours().get(region).map(|neighbour| neighbour.servers(Instant::now())) {
            Some(Ok(servers)) => return Ok(servers),
            Some(Err(why)) => format!("region {region} cannot be reached: {why}"),
            None => format!("no region {region} is known here (all of them are *)"),
        };
        Err(unreachable(match self.hub_fault() {
            Some(fault) => format!("{why}, and {fault}"),
            None => format!("{why}. See `sandfleet region list`"),
        }))
    }

    /// The regions that have a server which reads only an earlier revision.
    pub fn older(&self) -> Vec<RegionId> {
        self.those(Neighbour::is_older)
    }

    pub fn unheard(&self) -> Vec<RegionId> {
        self.those(Neighbour::was_never_heard)
    }

    fn those(&self, is_meant: fn(&Neighbour) -> bool) -> Vec<RegionId> {
        self.neighbours().iter().filter(|(_, known)| is_meant(known)).map(|(name, _)| name.clone()).collect()
    }

    pub fn has_leader(&self, region: &RegionId) -> bool {
        self.neighbours().get(region).is_some_and(|neighbour| neighbour.leader(Instant::now()).is_some())
    }

    pub async fn until_silent(&self, region: &RegionId) {
        while self.servers_of(region).is_ok() {
            sleep(presence::BEAT / 2).await;
        }
    }

    /// None once it has been forgotten.
    pub fn describe(&self, region: &RegionId, copied: Copied) -> Option<Region> {
        Some(self.neighbours().get(region)?.describe(region, copied, Instant::now()))
    }
}

impl Api {
    /// In order, with this one.
    pub fn region_names(&self) -> Vec<RegionId> {
        let mut names: Vec<_> = self.regions.neighbours().keys().chain([&self.region]).cloned().collect();
        names.sort();
        names
    }

    pub async fn describe_regions(&self) -> Vec<Region> {
        let describe = async |name: RegionId| {
            if name == self.region {
                return Some(self.describe_own_region());
            }
            let copied = match self.link() {
                Ok(link) => read_copy(&link.bus.of_region(&name)).await.unwrap_or_default(),
                Err(_) => Copied::default(),
            };
            self.regions.describe(&name, copied)
        };
        join_all(self.region_names().into_iter().map(describe)).await.into_iter().flatten().collect()
    }

    fn describe_own_region(&self) -> Region {
        let (mut region, status) = (Region::default(), self.status());
        (region.name, region.local, region.reachable) = (status.region, true, true);
        (region.leader, region.last_heard_at) = (status.leader, Some(crate::clock::now()));
        (region.index, region.mirrored_index) = (status.index, status.index);
        region.message = self.regions.hub_fault().map(str::to_owned);
        region
    }

    /// Deletes the hub's copy of a region, and this region's. If it lives, they are made again.
    pub async fn forget_region(&self, region: &RegionId) -> Result<(), ApiError> {
        let bus = self.link()?.bus.of_region(region);
        let failed = |error| unreachable(format!("{error}: check that the hub runs, and try again"));
        let is_known = self.region_names().contains(region);
        // The hub's goes first, or the other would be copied from it again.
        let was_at_hub = bus.domain().is_some() && bus.at_hub().delete_copies().await.map_err(failed)?;
        if !(bus.delete_copies().await.map_err(failed)? || was_at_hub || is_known) {
            return Err(ApiError::not_found(format!(
                "there is no copy of region {region}: see `sandfleet region list`"
            )));
        }
        self.regions.neighbours().remove(region);
        Ok(())
    }

    /// The region's state as this one's copy of its log has it. It may still be reading.
    pub async fn replica_of(&self, region: &RegionId) -> Result<Arc<Replica>, ApiError> {
        self.regions.replicas.get(self.link()?.bus.of_region(region)).await
    }
}

async fn read_copy(bus: &Bus) -> Result<Copied, BusError> {
    let log = EventLog::open(bus).await?;
    let last = log.entry(log.last_sequence().await?.max(1)).await?.and_then(|entry| entry.frame.ok());
    Ok(Copied { log: bus.copied_log().await?, index: last.map_or(0, |frame| Head::of(&frame).index) })
}
