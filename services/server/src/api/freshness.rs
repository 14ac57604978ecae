//! A fresh read sees every write that was acknowledged before it, on any server.

use std::time::Duration;

use sandfleet_actors::View;
use sandfleet_bus::internal::{EventLog, System};
use sandfleet_events::{ApiError, ErrorCode};
use tokio::sync::{mpsc, oneshot};

use super::Api;

const MAX_WAITING_READS: usize = 16_384;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    Fresh,
    /// Whatever this server has, with or without a leader.
    Stale,
}

/// Asks NATS where the log ends, once for all the reads that have gathered.
pub(super) struct LogEnd(mpsc::Sender<oneshot::Sender<Option<u64>>>);

impl LogEnd {
    pub fn new(log: EventLog, system: Option<System>) -> Self {
        let (questions, mut asked) = mpsc::channel::<oneshot::Sender<_>>(MAX_WAITING_READS);
        tokio::spawn(async move {
            let mut readers = Vec::new();
            // A read that comes while a request is under way waits for the next, which starts after it.
            while asked.recv_many(&mut readers, MAX_WAITING_READS).await > 0 {
                let last = log.confirmed_last_sequence(system.as_ref()).await.ok();
                for reader in readers.drain(..) {
                    let _ = reader.send(last);
                }
            }
        });
        Self(questions)
    }
}

impl Api {
    pub async fn read(&self, freshness: Freshness) -> Result<&View, ApiError> {
        if freshness == Freshness::Fresh {
            let (reader, answer) = oneshot::channel();
            // Admission bounds how many wait here, and for each party.
            let _ = self.link()?.end.0.send(reader).await;
            let behind = || {
                let message = "this server cannot catch up with the log: try again, or read with ?stale";
                let code =
                    if self.readiness().is_ok() { ErrorCode::Unavailable } else { ErrorCode::NoLeader };
                ApiError::new(code, message)
            };
            let last = answer.await.ok().flatten().ok_or_else(behind)?;
            tokio::time::timeout(CATCH_UP_TIMEOUT, self.view.reach(last)).await.map_err(|_| behind())?;
        }
        Ok(&self.view)
    }
}
