//! Servers tell the other regions that they can be reached, and how far their log has come.

use std::sync::Arc;

use async_nats::Message;
use futures::StreamExt;
use sandfleet_bus::internal::{Bus, BusError, EVERY_PRESENCE};
use sandfleet_events::{Encoding, MAX_REGIONS, REVISION, RegionId};
use tokio::time::{Instant, sleep_until};

use super::discovery::discover_logs;
use crate::state::{Api, PRESENCE_INTERVAL, Presence};

/// A presence goes out each beat, when the role changes, and to greet a newcomer.
pub(crate) async fn exchange(api: Arc<Api>, bus: Bus) -> Result<impl Future<Output = ()>, BusError> {
    let heard = bus.nats.subscribe(EVERY_PRESENCE).await;
    let mut heard = heard.map_err(BusError::while_doing("listen for other regions"))?;
    tokio::spawn(discover_logs(Arc::clone(&api), bus.clone()));
    Ok(async move {
        let mut next = Instant::now();
        let mut role = api.role();
        loop {
            tokio::select! {
                () = sleep_until(next) => {
                    next = Instant::now() + PRESENCE_INTERVAL;
                    announce(&api, &bus).await;
                }
                Ok(()) = role.changed() => next = Instant::now(),
                Some(message) = heard.next() => if hear(&api, &message) == Some(true) {
                    next = Instant::now();
                },
            }
        }
    })
}

async fn announce(api: &Api, bus: &Bus) {
    let log = api.view.log_id();
    let index = api.view.position().head.index;
    let presence =
        Presence { server: api.server.clone(), leads: api.is_leader(), log, index, reads_revision: REVISION };
    if *bus.is_connected.borrow() && !*api.is_leaving().borrow() {
        let _ =
            bus.nats.publish(bus.subjects.presence(), Encoding::MessagePack.encode(&presence).into()).await;
    }
}

/// Says whether the server is new.
fn hear(api: &Api, message: &Message) -> Option<bool> {
    let region: RegionId =
        message.subject.split('.').nth(1)?.parse().ok().filter(|region| *region != api.region)?;
    let presence = Encoding::MessagePack.decode(&message.payload).ok()?;
    let mut neighbours = api.regions.neighbours();
    (neighbours.contains_key(&region) || neighbours.len() + 1 < MAX_REGIONS)
        .then(|| neighbours.entry(region).or_default().hear(presence, Instant::now(), crate::clock::now()))
}
