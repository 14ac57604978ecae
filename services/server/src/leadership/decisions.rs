//! Copies committed decisions to their stream, in order. The log says how far that has come, so the next
//! leader goes on from there, and each is published at least once.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{Backoff, Bus, BusError, ensure_streams};
use sandfleet_model::View;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);

pub(super) async fn publish(bus: Bus, view: Arc<View>, fleet: Fleet, replicas: Option<usize>) -> BusError {
    loop {
        let mut through = 0;
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        for (index, decision) in view.unpublished_decisions().await {
            // Claims can be placed without this stream, so its trouble does not end the term.
            while let Err(error) = bus.publish_decision(&decision).await {
                let error = ensure_streams(&bus, replicas).await.err().unwrap_or(error);
                tracing::warn!("{error}. Still trying");
                backoff.wait().await;
            }
            tracing::info!(pool = %decision.pool, "{}: {}", decision.summary(), decision.reason);
            through = index;
        }
        if let Err(error) = fleet.note_published(through).await {
            return BusError::Unavailable(error.to_string());
        }
    }
}
