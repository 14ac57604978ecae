//! What a leader takes from the bus. A bad message is dropped and counted, and never holds up the next.

mod agents;
mod queues;
mod requests;

use std::sync::Arc;

use async_nats::Message;
use sandfleet_actors::{Fleet, Settings};
use sandfleet_bus::internal::{Bus, BusError, last_token};
use sandfleet_events::{ApiError, Encoding, Timestamp, WorkerId};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

pub(crate) use agents::reports;

use crate::api::Api;

/// Each task ends only when the term should. Stored heartbeats are read only if `stored_after` is given.
pub(crate) async fn start(
    tasks: &mut JoinSet<BusError>,
    api: &Arc<Api>,
    bus: &Bus,
    fleet: &Fleet,
    settings: &Settings,
    stored_after: Option<Timestamp>,
) -> Result<(), BusError> {
    tasks.spawn(
        agents::heartbeats(bus.clone(), fleet.clone(), settings.heartbeats.not_ready_after, stored_after)
            .await?,
    );
    tasks.spawn(queues::epochs(bus.clone(), fleet.clone()).await?);
    tasks.spawn(queues::claims(bus.clone(), fleet.clone()).await?);
    tasks.spawn(requests::serve(bus.clone(), Arc::clone(api)).await?);
    Ok(())
}

pub(crate) fn closed() -> BusError {
    BusError::Unavailable("NATS closed a subscription".to_owned())
}

fn decode<T: DeserializeOwned>(message: &Message) -> Result<T, ApiError> {
    Encoding::of(&message.payload).decode(&message.payload)
}

/// The subject says who may speak, so a body cannot speak for another worker.
fn check_sender(message: &Message, worker: &WorkerId) -> Result<(), ApiError> {
    if last_token(&message.subject) == worker.as_str() {
        return Ok(());
    }
    Err(ApiError::invalid(format!("worker: {worker} is not the worker that the subject names")))
}

fn note_dropped(bus: &Bus, kind: &'static str, message: &Message, error: &ApiError) {
    bus.drops.note(kind, &format!("{:.200}: {error}", message.subject.as_str()));
}
