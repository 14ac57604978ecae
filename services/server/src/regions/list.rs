//! Lists the regions, and forgets one that is gone.

use futures::future::join_all;
use sandfleet_bus::internal::{Bus, BusError, EventLog};
use sandfleet_events::frame::Head;
use sandfleet_events::{ApiError, Region, RegionId};

use crate::errors::region_unreachable;
use crate::state::{Api, Copied};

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
        let mut region = Region::default();
        let status = self.status();
        region.name = status.region;
        region.local = true;
        region.reachable = true;
        region.leader = status.leader;
        region.last_heard_at = Some(crate::clock::now());
        region.index = status.index;
        region.mirrored_index = status.index;
        region.message = self.regions.hub_fault().map(str::to_owned);
        region
    }

    /// Deletes the hub's copy of a region, and this region's. If it lives, they are made again.
    pub async fn forget_region(&self, region: &RegionId) -> Result<(), ApiError> {
        let bus = self.link()?.bus.of_region(region);
        let failed = |error| region_unreachable(format!("{error}: check that the hub runs, and try again"));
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
}

async fn read_copy(bus: &Bus) -> Result<Copied, BusError> {
    let log = EventLog::open(bus).await?;
    let last = log.entry(log.last_sequence().await?.max(1)).await?.and_then(|entry| entry.frame.ok());
    Ok(Copied { log: bus.copied_log().await?, index: last.map_or(0, |frame| Head::of(&frame).index) })
}
