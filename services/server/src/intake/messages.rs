//! Reads messages from the bus, and counts those that are dropped.

use std::time::{Duration, SystemTime};

use async_nats::jetstream::consumer::{DeliverPolicy, push};
use async_nats::{Message, jetstream};
use futures::{Stream, StreamExt};
use sandfleet_bus::internal::{Bus, BusError, StreamKind, last_token};
use sandfleet_events::{ApiError, Encoding, WorkerId};
use serde::de::DeserializeOwned;

pub(super) fn closed() -> BusError {
    BusError::Unavailable("NATS closed a subscription".to_owned())
}

/// A stream that keeps each subject's last message. One that was stored before this call comes with its age then.
/// The number is how many those are. Ages are differences on NATS's own clock, so skew between it and this machine does no harm.
pub(super) async fn follow_latest(
    bus: &Bus,
    stream: StreamKind,
    filter_subject: String,
) -> Result<(impl Stream<Item = (jetstream::Message, Option<Duration>)> + Unpin + use<>, u64), BusError> {
    // A stored message that cannot be parsed breaks this connection, which ends the stream.
    let bus = bus.sibling(&stream.name(&bus.subjects)).await?;
    let mut is_connected = bus.is_connected.clone();
    let broken = Box::pin(async move { drop(is_connected.changed().await) });
    let name = stream.name(&bus.subjects);
    let deliver_subject = bus.nats.new_inbox();
    let what = format!("read stream {name}");
    let deliver_policy = DeliverPolicy::LastPerSubject;
    let config =
        push::OrderedConfig { deliver_subject, filter_subject, deliver_policy, ..Default::default() };
    let consumer = bus
        .jetstream()
        .create_consumer_on_stream(config, name)
        .await
        .map_err(BusError::while_doing(&what))?;
    let created = SystemTime::from(consumer.cached_info().created);
    let stored = consumer.cached_info().num_pending + consumer.cached_info().delivered.consumer_sequence;
    let messages = consumer.messages().await.map_err(BusError::while_doing(&what))?;
    let aged = messages.scan((), move |(), message| {
        std::future::ready(message.ok().map(|message| {
            let age = message.info().ok().and_then(|info| created.duration_since(info.published.into()).ok());
            (message, age)
        }))
    });
    Ok((aged.take_until(broken), stored))
}

pub(super) fn decode<T: DeserializeOwned>(message: &Message) -> Result<T, ApiError> {
    Encoding::of(&message.payload).decode(&message.payload)
}

/// The subject says who may speak, so a body cannot speak for another worker.
pub(super) fn check_sender(message: &Message, worker: &WorkerId) -> Result<(), ApiError> {
    if last_token(&message.subject) == worker.as_str() {
        return Ok(());
    }
    Err(ApiError::invalid(format!("worker: {worker} is not the worker that the subject names")))
}

pub(super) fn note_dropped(bus: &Bus, kind: &'static str, subject: &str, error: &ApiError) {
    bus.drops.note(kind, &format!("{subject:.200}: {error}"));
}

pub(super) fn malformed() -> ApiError {
    ApiError::invalid(
        "its subject or headers are malformed: send an ASCII subject, and `Name: value` headers",
    )
}

pub(super) fn note_malformed(bus: &Bus, subject: &str) {
    note_dropped(bus, "envelopes", subject, &malformed());
}
