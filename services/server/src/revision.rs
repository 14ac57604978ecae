//! The revision gate. A leader writes nothing new until every server and region that reads its log can read it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::BusError;
use sandfleet_events::REVISION;
use tokio::time::{Instant, sleep};

use crate::api::Api;

/// An older server that has fallen silent may only be restarting, so it holds the gate for this long.
pub(crate) const HOLD_TIME: Duration = Duration::from_secs(30);
/// Every server and region that lives has spoken several times by then.
const LISTENING_TIME: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_SERVERS: usize = 256;

/// When each server of an earlier revision was last heard, by its name and address. Those outlast a restart.
#[derive(Default)]
pub(crate) struct OlderServers(Mutex<BTreeMap<String, Instant>>);

impl OlderServers {
    fn recent(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        let mut servers = self.0.lock().expect("nothing panics under this lock");
        servers.retain(|_, heard_at| heard_at.elapsed() < HOLD_TIME);
        servers
    }

    pub fn hear(&self, server: String, reads_revision: u32) {
        let mut servers = self.recent();
        servers.remove(&server);
        if reads_revision < REVISION && servers.len() < MAX_SERVERS {
            servers.insert(server, Instant::now());
        }
    }
}

impl Api {
    /// Those who are known to read only an earlier revision.
    fn older_readers(&self) -> Vec<String> {
        let servers: Vec<_> = self.older_servers.recent().keys().cloned().collect();
        let regions = self.regions.older().into_iter().map(|region| format!("region {region}"));
        servers.into_iter().chain(regions).collect()
    }

    /// A region that has not been heard may be older too.
    fn gate_holders(&self) -> Vec<String> {
        let unheard = self.regions.unheard().into_iter().map(|region| format!("the silent region {region}"));
        self.older_readers().into_iter().chain(unheard).collect()
    }

    /// Nobody has read an empty log yet, so only those who are heard can hold it back.
    pub fn first_revision(&self) -> u32 {
        if self.older_readers().is_empty() { REVISION } else { 1 }
    }

    pub fn revision_warning(&self) -> Option<String> {
        let (revision, holders) = (self.view.revision(), self.gate_holders());
        (revision < REVISION && !holders.is_empty()).then(|| {
            format!(
                "the log stays at revision {revision}, without the features of {REVISION}, for {}: upgrade each, \
                 or run `sandfleet region forget` on a region that is gone",
                holders.join(", ")
            )
        })
    }
}

/// A leader's chore. Its connection is as old as its term, so it has heard everyone who lives.
pub(crate) async fn raise_when_all_can_read(api: Arc<Api>, fleet: Fleet) -> BusError {
    if api.view.revision() < REVISION {
        sleep(LISTENING_TIME).await;
        while !api.gate_holders().is_empty() {
            sleep(POLL_INTERVAL).await;
        }
        if let Err(error) = fleet.raise_revision().await {
            return BusError::Unavailable(error.to_string());
        }
        tracing::info!("the log is now at revision {REVISION}, which no earlier release can read");
    }
    std::future::pending().await
}
