//! What this server knows of the other regions. No region waits on another, so any of it may be out of date.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use sandfleet_events::{ApiError, Region, RegionId, ServerId};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::neighbour::{Copied, Neighbour, PRESENCE_INTERVAL};
use crate::errors::region_unreachable;

pub(crate) const HUB_IS_SILENT: &str = "the hub does not answer: check it, and the link to it";

/// What the last look at the hub found.
#[derive(Clone, Default, PartialEq)]
pub(crate) enum Hub {
    /// The region has none, or it has not been asked yet.
    #[default]
    Absent,
    Silent,
    HasLogsOf(Vec<RegionId>),
}

#[derive(Default)]
pub(crate) struct Regions {
    neighbours: Mutex<BTreeMap<RegionId, Neighbour>>,
    pub hub: watch::Sender<Hub>,
}

impl Regions {
    pub fn neighbours(&self) -> MutexGuard<'_, BTreeMap<RegionId, Neighbour>> {
        self.neighbours.lock().expect("nothing panics under this lock")
    }

    pub fn hub_fault(&self) -> Option<&'static str> {
        (*self.hub.borrow() == Hub::Silent).then_some(HUB_IS_SILENT)
    }

    /// The region's servers that were heard lately, its leader first.
    pub fn servers_of(&self, region: &RegionId) -> Result<Vec<ServerId>, ApiError> {
        let why = match self.neighbours().get(region).map(|neighbour| neighbour.servers(Instant::now())) {
            Some(Ok(servers)) => return Ok(servers),
            Some(Err(why)) => format!("region {region} cannot be reached: {why}"),
            None => format!("no region {region} is known here (all of them are *)"),
        };
        Err(region_unreachable(match self.hub_fault() {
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
            sleep(PRESENCE_INTERVAL / 2).await;
        }
    }

    /// None once the region has been forgotten.
    pub fn describe(&self, region: &RegionId, copied: Copied) -> Option<Region> {
        Some(self.neighbours().get(region)?.describe(region, copied, Instant::now()))
    }
}
