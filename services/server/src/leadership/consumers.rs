//! Deletes a durable consumer that NATS has left with no leader, so that its reader makes a new one.
//! Nothing is lost with it: a work queue keeps what is not acknowledged, and the log says which decisions are needed.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use sandfleet_bus::internal::{Bus, BusError, StreamKind};
use tokio::time::{Instant, sleep};

const CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// An election takes NATS up to 9 s.
const LEADERLESS_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn delete_the_leaderless(bus: Bus, stream: StreamKind) -> BusError {
    let mut leaderless_since = HashMap::new();
    loop {
        sleep(CHECK_INTERVAL).await;
        // While the stream itself is in trouble, its consumers' time starts anew.
        let names = bus.leaderless_consumers(stream).await.unwrap_or_default();
        leaderless_since.retain(|name, _| names.contains(name));
        let mut deletions = Vec::new();
        for name in &names {
            if leaderless_since.entry(name.clone()).or_insert_with(Instant::now).elapsed()
                >= LEADERLESS_TIMEOUT
            {
                let of = stream.name(&bus.subjects);
                tracing::warn!(
                    "consumer {name} of stream {of} has had no leader for {LEADERLESS_TIMEOUT:?}: replacing it"
                );
                deletions.push(bus.delete_consumer(stream, name));
                leaderless_since.remove(name);
            }
        }
        // All at once, since their leaders would be the ones to answer. The next look shows whether it has worked.
        join_all(deletions).await;
    }
}
