//! What a leader takes from the bus. A bad message is dropped and counted, and never holds up the next.
//!
//! None of it comes over the connection that writes the log, so no message and no flood can cost the lead.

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
use sandfleet_bus::internal::{
    Bus, BusError, RawConnection, Reminder, StreamKind, ensure_streams, last_token,
};
use sandfleet_events::{ApiError, Encoding, Timestamp, WorkerId};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::api::Api;

/// How long a stream that cannot be read is left alone.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The core subjects. They are taken before the election, since the actors' first orders draw reports.
pub(crate) struct Intake {
    agents: RawConnection,
    requests: RawConnection,
}

impl Intake {
    pub async fn subscribe(bus: &Bus) -> Result<Self, BusError> {
        let (agents, requests) = tokio::try_join!(agents::subscribe(bus), requests::subscribe(bus))?;
        Ok(Self { agents, requests })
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
        tasks.spawn(requests::serve(bus.clone(), self.requests, Arc::clone(api), fleet.clone()));
        let (bus, fleet, replicas) = (bus.clone(), fleet.clone(), settings.cluster.replicas);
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
    loop {
        let error = match open(bus.clone(), fleet.clone()).await {
            Ok(reading) => reading.await,
            Err(error) => error,
        };
        if reminder.is_due(&error.to_string()) {
            tracing::warn!("{error}. Still trying");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
        if let Err(error @ BusError::Unusable(_)) = ensure_streams(&bus, replicas).await {
            return error;
        }
    }
}

pub(crate) fn closed() -> BusError {
    BusError::Unavailable("NATS closed a subscription".to_owned())
}

/// A stream that keeps each subject's last message. One that was stored before this call comes with its age then.
/// The number is how many those are. Ages are differences on NATS's own clock, so skew between it and this machine does no harm.
async fn follow_latest(
    bus: &Bus,
    stream: StreamKind,
    filter_subject: String,
) -> Result<(impl Stream<Item = (jetstream::Message, Option<Duration>)> + Unpin + use<>, u64), BusError> {
    // A stored message that cannot be parsed breaks this connection, which ends the stream.
    let bus = bus.sibling(&stream.name(&bus.subjects)).await?;
    let mut is_connected = bus.is_connected.clone();
    let broken = Box::pin(async move { drop(is_connected.changed().await) });
    let (name, deliver_subject) = (stream.name(&bus.subjects), bus.nats.new_inbox());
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

fn note_dropped(bus: &Bus, kind: &'static str, subject: &str, error: &ApiError) {
    bus.drops.note(kind, &format!("{subject:.200}: {error}"));
}

fn malformed() -> ApiError {
    ApiError::invalid(
        "its subject or headers are malformed: send an ASCII subject, and `Name: value` headers",
    )
}

fn note_malformed(bus: &Bus, subject: &str) {
    note_dropped(bus, "envelopes", subject, &malformed());
}
