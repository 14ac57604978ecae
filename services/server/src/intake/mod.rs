//! What a server takes from the bus: calls to guests, and while it leads, all the rest.
//! A bad message is dropped and counted, and never holds up the next.
//!
//! None of it comes over the connection that writes the log, so no message and no flood can cost the lead.

mod agents;
mod builds;
mod guest_calls;
mod inventories;
mod links;
mod messages;
mod queues;
mod requests;
mod secrets;
mod volumes;
mod webhooks;

use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{Backoff, Bus, BusError, RawConnection, Reminder, ensure_streams};
use sandfleet_events::Timestamp;
use sandfleet_model::Settings;
use tokio::task::JoinSet;

use crate::state::Api;
pub(crate) use guest_calls::serve_guest_calls;

/// For a stream that cannot be read.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The core subjects. They are taken before the election, since the actors' first orders draw reports.
pub(crate) struct Intake {
    agents: RawConnection,
    requests: RawConnection,
    /// None if it is being served already.
    guest_calls: Option<RawConnection>,
}

impl Intake {
    /// Calls to guests are answered at once if they may be, since a candidate that loses would drop its share of them.
    pub async fn subscribe(
        tasks: &mut JoinSet<BusError>,
        api: &Arc<Api>,
        bus: &Bus,
    ) -> Result<Self, BusError> {
        let (agents, requests, guest_calls) =
            tokio::try_join!(agents::subscribe(bus), requests::subscribe(bus), guest_calls::subscribe(bus))?;
        let mut guest_calls = Some(guest_calls);
        if let Some(calls) = guest_calls.take_if(|_| api.view.revision() >= 2) {
            tasks.spawn(requests::serve(bus.clone(), calls, Arc::clone(api), None));
        }
        Ok(Self { agents, requests, guest_calls })
    }

    /// Each task ends only when the term should. Stored heartbeats are read only if `stored_after` is given.
    pub fn start(
        self,
        tasks: &mut JoinSet<BusError>,
        api: &Arc<Api>,
        bus: &Bus,
        fleet: &Fleet,
        settings: &Settings,
        stored_after: Option<Timestamp>,
    ) {
        let stored = stored_after.map(|after| (after, settings.heartbeats.not_ready_after));
        agents::start(tasks, self.agents, api, bus, fleet, stored);
        tasks.spawn(requests::serve(bus.clone(), self.requests, Arc::clone(api), Some(fleet.clone())));
        if let Some(calls) = self.guest_calls {
            tasks.spawn(requests::serve(bus.clone(), calls, Arc::clone(api), None));
        }
        let bus = bus.clone();
        let fleet = fleet.clone();
        let replicas = settings.cluster.replicas;
        tasks.spawn(keep_reading(bus.clone(), fleet.clone(), replicas, inventories::follow));
        tasks.spawn(keep_reading(bus.clone(), fleet.clone(), replicas, queues::epochs));
        let api = Arc::clone(api);
        tasks.spawn(keep_reading(bus, fleet, replicas, move |bus, fleet| {
            queues::claims(bus, Arc::clone(&api), fleet)
        }));
    }
}

/// A consumer can go with a NATS node. That is no reason to end the term.
async fn keep_reading<Opening, Reading>(
    bus: Bus,
    fleet: Fleet,
    replicas: Option<usize>,
    open: impl Fn(Bus, Fleet) -> Opening,
) -> BusError
where
    Opening: Future<Output = Result<Reading, BusError>>,
    Reading: Future<Output = BusError>,
{
    let mut reminder = Reminder::default();
    let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
    loop {
        let error = match open(bus.clone(), fleet.clone()).await {
            Ok(reading) => reading.await,
            Err(error) => error,
        };
        if reminder.is_due(&error.to_string()) {
            tracing::warn!("{error}. Still trying");
        }
        backoff.wait().await;
        if let Err(error @ BusError::Unusable(_)) = ensure_streams(&bus, replicas).await {
            return error;
        }
    }
}
