//! Heartbeats and reports.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use futures::StreamExt;
use sandfleet_actors::{Fleet, Party, Share};
use sandfleet_bus::internal::{Bus, BusError, RawConnection, StreamKind, last_token};
use sandfleet_events::agent::Heartbeat;
use sandfleet_events::{ApiError, Encoding, Timestamp};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;

use super::messages::{check_sender, closed, decode, follow_latest, note_dropped, note_malformed};
use crate::lane::Lane;
use crate::state::Api;

/// How long reading the stored heartbeats may hold up the live ones.
const STORED_TIMEOUT: Duration = Duration::from_secs(2);

/// About what a message takes in memory while it waits, besides its payload.
const MESSAGE_BYTES: usize = 1 << 10;

/// Each worker's share of its lane bounds it.
type Inbox = UnboundedReceiver<(Message, Share)>;

pub(super) async fn subscribe(bus: &Bus) -> Result<RawConnection, BusError> {
    RawConnection::open(bus, "agents", vec![bus.subjects.heartbeats("*"), bus.subjects.reports("*")]).await
}

pub(super) fn start(
    tasks: &mut JoinSet<BusError>,
    connection: RawConnection,
    api: &Arc<Api>,
    bus: &Bus,
    fleet: &Fleet,
    stored: Option<(Timestamp, Duration)>,
) {
    let (to_heartbeats, live) = unbounded_channel();
    let (to_reports, reported) = unbounded_channel();
    tasks.spawn(heartbeats(bus.clone(), live, Arc::clone(api), fleet.clone(), stored));
    tasks.spawn(reports(bus.clone(), reported, fleet.clone()));
    let api = Arc::clone(api);
    let bus = bus.clone();
    tasks.spawn(connection.serve(move |delivery| {
        if !delivery.is_well_formed() {
            return note_malformed(&bus, &delivery.subject);
        }
        let is_heartbeat = delivery.subject.rsplit('.').nth(1) == Some("heartbeats");
        let (kind, inbox) =
            if is_heartbeat { ("heartbeats", &to_heartbeats) } else { ("reports", &to_reports) };
        let worker = last_token(&delivery.subject).parse().map(Party::Worker);
        match worker.and_then(|worker| {
            api.admission.admit(&worker, Lane::Agents, MESSAGE_BYTES, delivery.payload.len())
        }) {
            Ok(share) => drop(inbox.send((delivery.to_message(), share))),
            Err(error) => note_dropped(&bus, kind, &delivery.subject, &error),
        }
    }));
}

/// Live ones come on core NATS, so that trouble in JetStream makes no worker look silent.
async fn heartbeats(
    bus: Bus,
    mut live: Inbox,
    api: Arc<Api>,
    fleet: Fleet,
    stored: Option<(Timestamp, Duration)>,
) -> BusError {
    if let Some((after, max_age)) = stored {
        // Without them the leader only waits for the next.
        let _ = tokio::time::timeout(STORED_TIMEOUT, hear_stored(&bus, &fleet, after, max_age)).await;
    }
    while let Some((message, _share)) = live.recv().await {
        let Some(heartbeat) = read_or_drop(&bus, &message) else { continue };
        heartbeat.clock.inspect(|&time| api.peer_clocks.hear_worker(&heartbeat.worker, time));
        fleet.heartbeat(heartbeat, Encoding::of(&message.payload), crate::clock::now()).await;
    }
    closed()
}

/// The stream keeps each worker's last heartbeat, so a new leader need not wait for the next one. A stored
/// one counts only if it is younger than `max_age`, and came `after` the log's last write: the previous
/// leader may have acted on an earlier one, or deleted its worker since.
async fn hear_stored(bus: &Bus, fleet: &Fleet, after: Timestamp, max_age: Duration) -> Result<(), BusError> {
    let (mut messages, stored) =
        follow_latest(bus, StreamKind::Heartbeats, bus.subjects.heartbeats("*")).await?;
    let began = crate::clock::now();
    for _ in 0..stored {
        let Some((message, Some(age))) = messages.next().await else { break };
        if age <= max_age
            && began - age > after
            && let Some(heartbeat) = read_or_drop(bus, &message)
        {
            fleet.heartbeat(heartbeat, Encoding::of(&message.payload), began - age).await;
        }
    }
    Ok(())
}

fn read_or_drop(bus: &Bus, message: &Message) -> Option<Heartbeat> {
    read_heartbeat(message).inspect_err(|error| note_dropped(bus, "heartbeats", &message.subject, error)).ok()
}

fn read_heartbeat(message: &Message) -> Result<Heartbeat, ApiError> {
    let heartbeat: Heartbeat = decode(message)?;
    check_sender(message, &heartbeat.worker)?;
    heartbeat.capacity.check()?;
    Ok(heartbeat)
}

async fn reports(bus: Bus, mut messages: Inbox, fleet: Fleet) -> BusError {
    while let Some((message, _share)) = messages.recv().await {
        match last_token(&message.subject).parse().and_then(|worker| Ok((worker, decode(&message)?))) {
            Ok((worker, reports)) => fleet.reports(worker, reports).await,
            Err(error) => note_dropped(&bus, "reports", &message.subject, &error),
        }
    }
    closed()
}
