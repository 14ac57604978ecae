//! Which workers may have NATS send them chunks itself, which spares each chunk the way through a server.
//!
//! The server does not learn when such a chunk has arrived. A worker asks for few at a time, so it bounds what NATS
//! holds by the number of workers.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use sandfleet_events::WorkerId;
use tokio::time::Instant;

const MAX_WORKERS: usize = 4;
/// A worker gives up on a chunk by then.
const KEPT_FOR: Duration = Duration::from_secs(2);

/// When each last asked.
#[derive(Default)]
pub(super) struct DirectReaders(Mutex<HashMap<WorkerId, Instant>>);

impl DirectReaders {
    pub fn admit(&self, worker: &WorkerId, now: Instant) -> bool {
        let mut readers = self.0.lock().expect("nothing panics under this lock");
        readers.retain(|_, &mut asked_at| now < asked_at + KEPT_FOR);
        let is_admitted = readers.len() < MAX_WORKERS || readers.contains_key(worker);
        if is_admitted {
            readers.insert(worker.clone(), now);
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fifth_worker_is_admitted_only_once_another_has_stopped_asking() {
        let readers = DirectReaders::default();
        let start = Instant::now();
        let admit = |worker: &str, at| readers.admit(&worker.parse().unwrap(), start + at);
        assert_eq!(
            ["a", "b", "c", "d", "e", "a"].map(|id| admit(id, Duration::ZERO)),
            [true, true, true, true, false, true]
        );
        assert!(admit("e", KEPT_FOR));
    }
}
