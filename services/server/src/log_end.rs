//! Asks NATS where the log ends, once for all the reads that have gathered.

use sandfleet_bus::internal::{EventLog, System};
use tokio::sync::{mpsc, oneshot};

const MAX_WAITING_READS: usize = 16_384;

#[derive(Clone)]
pub(crate) struct LogEnd(mpsc::Sender<oneshot::Sender<Option<u64>>>);

impl LogEnd {
    /// With `system`, a quorum confirms the answer whenever a replica is silent.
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

    /// None if NATS does not say. Admission bounds how many wait here, and for each party.
    pub async fn ask(&self) -> Option<u64> {
        let (reader, answer) = oneshot::channel();
        self.0.send(reader).await.ok()?;
        answer.await.ok()?
    }
}
