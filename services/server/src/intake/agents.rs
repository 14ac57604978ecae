//! Heartbeats and reports.

use std::time::Duration;

use async_nats::jetstream::consumer::DeliverPolicy;
use async_nats::{Message, Subscriber};
use futures::StreamExt;
use sandfleet_actors::{Clock, Fleet, SystemClock};
use sandfleet_bus::internal::{Bus, BusError, StreamKind, last_token};
use sandfleet_events::agent::Heartbeat;
use sandfleet_events::{ApiError, Encoding, Timestamp};

use super::{check_sender, closed, decode, follow_latest, note_dropped};

/// The stream keeps each worker's last heartbeat, so a new leader need not wait for the next one. A stored
/// one counts only if it is younger than `max_age`, and came after `stored_after`, the log's last write: the
/// previous leader may have acted on an earlier one, or deleted its worker since.
pub(super) async fn heartbeats(
    bus: Bus,
    fleet: Fleet,
    max_age: Duration,
    stored_after: Option<Timestamp>,
) -> Result<impl Future<Output = BusError>, BusError> {
    let policy = stored_after.map_or(DeliverPolicy::New, |_| DeliverPolicy::LastPerSubject);
    let mut messages =
        follow_latest(&bus, StreamKind::Heartbeats, bus.subjects.heartbeats("*"), policy).await?;
    let began = SystemClock.now();
    Ok(async move {
        while let Some((message, age)) = messages.next().await {
            if age.is_some_and(|age| age > max_age || Some(began - age) <= stored_after) {
                continue;
            }
            let heard_at = age.map_or_else(|| SystemClock.now(), |age| began - age);
            match read_heartbeat(&message) {
                Ok(heartbeat) => fleet.heartbeat(heartbeat, Encoding::of(&message.payload), heard_at).await,
                Err(error) => note_dropped(&bus, "heartbeats", &message, &error),
            }
        }
        closed()
    })
}

fn read_heartbeat(message: &Message) -> Result<Heartbeat, ApiError> {
    let heartbeat: Heartbeat = decode(message)?;
    check_sender(message, &heartbeat.worker)?;
    heartbeat.capacity.check()?;
    Ok(heartbeat)
}

pub(crate) async fn reports(bus: Bus, mut messages: Subscriber, fleet: Fleet) -> BusError {
    while let Some(message) = messages.next().await {
        match last_token(&message.subject).parse().and_then(|worker| Ok((worker, decode(&message)?))) {
            Ok((worker, reports)) => fleet.reports(worker, reports).await,
            Err(error) => note_dropped(&bus, "reports", &message, &error),
        }
    }
    closed()
}
