//! Keeps a view up to date with a log that another server writes.

use std::convert::Infallible;

use futures::TryStreamExt;
use sandfleet_bus::internal::{Bus, BusError, EventLog, LogEntry};
use sandfleet_events::frame::FrameError;
use sandfleet_model::View;

/// Folds the rest of the log into the view, and all that comes after.
pub(crate) async fn fold(bus: &Bus, log: &EventLog, view: &View) -> Result<Infallible, BusError> {
    let mut entries = log.read_after(view.position().sequence).await?;
    while let Some(LogEntry { sequence, frame, .. }) = entries.try_next().await? {
        let head = view.position().head;
        match frame {
            Ok(frame) if frame.first_index > head.index => view.apply(sequence, frame),
            // Someone other than a leader published here. The chain proves that no event is missed.
            Ok(_) | Err(FrameError::NotAFrame) => {
                bus.drops.note("log", &format!("message {sequence} is no frame, or repeats one"));
                view.pass(sequence);
                Ok(())
            }
            Err(error) => Err(error),
        }
        .map_err(|error| BusError::Unusable(format!("cannot read frame {sequence} of the log: {error}")))?;
        tokio::task::yield_now().await;
    }
    Err(BusError::Unavailable("NATS stopped sending the log".to_owned()))
}
