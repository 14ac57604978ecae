//! The revision gate. A leader writes nothing new until every server and region that reads its log can read it.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::BusError;
use sandfleet_events::REVISION;
use tokio::time::sleep;

use crate::state::Api;

/// Every server and region that lives has spoken several times by then.
const LISTENING_TIME: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

impl Api {
    /// Those who are known to read only an earlier revision.
    fn older_readers(&self) -> Vec<String> {
        let servers = self.older_servers.names();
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
        let revision = self.view.revision();
        let holders = self.gate_holders();
        (revision < REVISION && !holders.is_empty()).then(|| {
            format!(
                "the log stays at revision {revision}, without the features of {REVISION}, for {}: upgrade each, \
                 or run `sandfleet region forget` on a region that is gone",
                holders.join(", ")
            )
        })
    }
}

/// A leader's task. Its connection is as old as its term, so it has heard everyone who lives.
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
