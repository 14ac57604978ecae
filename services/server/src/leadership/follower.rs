//! A standby keeps its view up to date, and asks the leader whether it lives.

use std::convert::Infallible;
use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use futures::TryStreamExt;
use sandfleet_bus::internal::{BusError, LogEntry};
use sandfleet_events::frame::FrameError;
use tokio::time::{sleep, timeout};

use super::Leadership;
use crate::api::Role;

const PING_PAUSE: Duration = Duration::from_millis(250);
/// A leader that has neither answered nor written for this long is taken to be frozen.
const PING_TIMEOUT: Duration = Duration::from_secs(2);

impl Leadership {
    /// Returns with the view at the end of the log.
    pub(super) async fn follow_until_leaderless(&self) -> Result<(), BusError> {
        let read = self.api.view.position().sequence;
        let last = self.log.last_sequence().await?;
        if last < read {
            return Err(BusError::Unusable(format!(
                "the log ends at frame {last}, but this server has read {read}: NATS has lost data. \
                 Restore its data folder, or restart the server to go on from what is left"
            )));
        }
        self.log.clear_tail(last).await?;
        tokio::select! {
            Err(error) = self.fold_after(read) => Err(error),
            outcome = self.outlast_the_leader() => outcome,
        }
    }

    async fn fold_after(&self, sequence: u64) -> Result<Infallible, BusError> {
        let view = &self.api.view;
        let mut entries = self.log.read_after(sequence).await?;
        while let Some(LogEntry { sequence, frame }) = entries.try_next().await? {
            let head = view.position().head;
            match frame {
                Ok(frame) if frame.first_index > head.index => view.apply(sequence, frame),
                // Someone other than a leader published here. The chain proves that no event is missed.
                Ok(_) | Err(FrameError::NotAFrame) => {
                    self.bus.drops.note("log", &format!("message {sequence} is no frame, or repeats one"));
                    view.pass(sequence);
                    Ok(())
                }
                Err(error) => Err(error),
            }
            .map_err(|error| {
                BusError::Unusable(format!("cannot read frame {sequence} of the log: {error}"))
            })?;
            tokio::task::yield_now().await;
        }
        Err(BusError::Unavailable("NATS stopped sending the log".to_owned()))
    }

    async fn catch_up(&self) -> Result<(), BusError> {
        let (view, last) = (&self.api.view, self.log.last_sequence().await?);
        // What follows the last frame may never be delivered.
        if timeout(PING_PAUSE, view.reach(last)).await.is_err() {
            view.reach(self.log.clear_tail(last).await?).await;
            view.pass(last);
        }
        Ok(())
    }

    async fn outlast_the_leader(&self) -> Result<(), BusError> {
        let view = &self.api.view;
        loop {
            self.catch_up().await?;
            let before = view.position();
            let ping = Request::new().timeout(Some(PING_TIMEOUT));
            match self
                .bus
                .nats
                .send_request(self.bus.subjects.leader(), ping)
                .await
                .map_err(|error| error.kind())
            {
                Ok(_) => self.api.set_role(Role::Standby),
                // NATS says at once that nobody listens, so a leader that died is replaced with no wait.
                Err(RequestErrorKind::NoResponders | RequestErrorKind::TimedOut)
                    if view.position() == before =>
                {
                    return Ok(());
                }
                Err(_) => continue,
            }
            sleep(PING_PAUSE).await;
        }
    }
}
