//! What a leader takes from the bus. A bad message is dropped and counted, and never holds up the next.

mod agents;
mod inventories;
mod queues;
mod requests;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::Message;
use async_nats::jetstream::{self, consumer::DeliverPolicy, consumer::push};
use futures::{Stream, StreamExt};
use sandfleet_actors::{Fleet, Settings};
use sandfleet_bus::internal::{Bus, BusError, StreamKind, last_token};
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
    tasks.spawn(inventories::follow(bus.clone(), fleet.clone()).await?);
    tasks.spawn(queues::epochs(bus.clone(), fleet.clone()).await?);
    tasks.spawn(queues::claims(bus.clone(), fleet.clone()).await?);
    tasks.spawn(requests::serve(bus.clone(), Arc::clone(api)).await?);
    Ok(())
}

pub(crate) fn closed() -> BusError {
    BusError::Unavailable("NATS closed a subscription".to_owned())
}

/// A stream that keeps each subject's last message. One that was stored before this call comes with its age then.
/// Ages are differences on NATS's own clock, so skew between it and this machine does no harm.
async fn follow_latest(
    bus: &Bus,
    stream: StreamKind,
    filter_subject: String,
    deliver_policy: DeliverPolicy,
) -> Result<impl Stream<Item = (jetstream::Message, Option<Duration>)> + Unpin + use<>, BusError> {
    let (name, deliver_subject) = (stream.name(&bus.subjects), bus.nats.new_inbox());
    let what = format!("read stream {name}");
    let config =
        push::OrderedConfig { deliver_subject, filter_subject, deliver_policy, ..Default::default() };
    let consumer = bus
        .jetstream()
        .create_consumer_on_stream(config, name)
        .await
        .map_err(BusError::while_doing(&what))?;
    let created = SystemTime::from(consumer.cached_info().created);
    let messages = consumer.messages().await.map_err(BusError::while_doing(&what))?;
    Ok(messages.scan((), move |(), message| {
        std::future::ready(message.ok().map(|message| {
            let age = message.info().ok().and_then(|info| created.duration_since(info.published.into()).ok());
            (message, age)
        }))
    }))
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
