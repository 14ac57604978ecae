//! Asks NATS how full its store is.

use std::time::Duration;

use sandfleet_bus::internal::{Bus, BusError, Fill, System};
use tokio::sync::Mutex;
use tokio::time::Instant;

/// NATS can be given another limit while it runs.
const PROBE_INTERVAL: Duration = Duration::from_mins(10);
const PROBE_INTERVAL_WHEN_FILLING: Duration = Duration::from_secs(30);

struct Probe {
    at: Instant,
    term: u64,
}

#[derive(Default)]
pub(crate) struct Gauge {
    last_probe: Mutex<Option<Probe>>,
    /// With no system account, the limit that the last probe found.
    probed_limit: Mutex<Option<u64>>,
}

pub(super) struct Measurement {
    /// Of the limit that is nearest, if any is known.
    pub fill: Option<Fill>,
    pub log_bytes: u64,
}

impl Gauge {
    /// Only one server should probe at a time. A new term may follow a restart of NATS, with another limit.
    pub async fn probe_if_due(&self, bus: &Bus, term: u64, is_filling: bool) -> Result<(), BusError> {
        let mut last = self.last_probe.lock().await;
        let interval = if is_filling { PROBE_INTERVAL_WHEN_FILLING } else { PROBE_INTERVAL };
        if last.as_ref().is_none_or(|last| last.at.elapsed() > interval || last.term != term) {
            let limit = bus.probe_store_limit(&bus.account_use().await?).await?;
            *self.probed_limit.lock().await = Some(limit);
            *last = Some(Probe { at: Instant::now(), term });
        }
        Ok(())
    }

    pub(super) async fn measure(&self, bus: &Bus, system: Option<&System>) -> Result<Measurement, BusError> {
        let account = bus.account_use().await?;
        let probed_limit = *self.probed_limit.lock().await;
        let mut fills = account.fills;
        fills.extend(probed_limit.map(|limit| Fill { used: account.used, limit }));
        if let Some(system) = system {
            fills.extend(system.stores().await?);
        }
        let share = |fill: &Fill| fill.used as f64 / fill.limit.max(1) as f64;
        let fill = fills.into_iter().max_by(|a, b| share(a).total_cmp(&share(b)));
        Ok(Measurement { fill, log_bytes: account.log_bytes })
    }
}
