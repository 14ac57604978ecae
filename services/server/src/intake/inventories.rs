//! Executors' inventories. The stream keeps each pool's last, so a new leader need not wait for the next.

use async_nats::Message;

use futures::StreamExt;
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{Bus, BusError, StreamKind, last_token};
use sandfleet_events::executor::Inventory;
use sandfleet_events::{ApiError, Timestamp};
use sandfleet_model::Reported;

use super::messages::{closed, decode, follow_latest, note_dropped};

pub(super) async fn follow(bus: Bus, fleet: Fleet) -> Result<impl Future<Output = BusError>, BusError> {
    bus.clear(StreamKind::Machines, 1..=u64::MAX).await?;

    let (mut messages, _) = follow_latest(&bus, StreamKind::Machines, bus.subjects.machines("*")).await?;
    let began = crate::clock::now();
    Ok(async move {
        while let Some((message, age)) = messages.next().await {
            let sequence = message.info().map_or(0, |info| info.stream_sequence);
            let at = age.map_or_else(crate::clock::now, |age| began - age);
            if let Err(error) = hand_over(&fleet, &message, sequence, at).await {
                note_dropped(&bus, "machines", &message.subject, &error);
            }
        }
        closed()
    })
}

async fn hand_over(fleet: &Fleet, message: &Message, sequence: u64, at: Timestamp) -> Result<(), ApiError> {
    let inventory: Inventory = decode(message)?;
    inventory.check()?;
    fleet.inventory(last_token(&message.subject).parse()?, Reported { inventory, sequence, at }).await
}
