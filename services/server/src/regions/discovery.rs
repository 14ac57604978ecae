//! Every server's task: it looks which regions have a log here, and which at the hub.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::Bus;
use sandfleet_events::MAX_REGIONS;
use tokio::time::{Instant, sleep};

use crate::state::{Api, Hub};

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);

/// A region that is silent is known for as long as there is a copy of its log, after a restart too.
pub(super) async fn discover_logs(api: Arc<Api>, bus: Bus) {
    loop {
        if let Ok(copied) = bus.regions_with_logs().await {
            let mut neighbours = api.regions.neighbours();
            neighbours.retain(|region, known| copied.contains(region) || known.is_heard(Instant::now()));
            for region in copied.into_iter().filter(|region| *region != api.region) {
                if neighbours.len() + 1 < MAX_REGIONS {
                    neighbours.entry(region).or_default();
                }
            }
        }
        api.replicas.drop_idle();
        let hub = match bus.domain() {
            Some(_) => bus.at_hub().regions_with_logs().await.map_or(Hub::Silent, Hub::HasLogsOf),
            None => Hub::Absent,
        };
        api.regions.hub.send_replace(hub);
        sleep(DISCOVERY_INTERVAL).await;
    }
}
