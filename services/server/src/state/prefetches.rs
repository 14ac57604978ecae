//! The images that this leader has told workers to get ready for a move. The log has nothing of a move until then.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::agent::Order;
use sandfleet_events::{Digest, WorkerId};
use tokio::time::Instant;

/// As long as a move waits for its image.
const ORDER_TTL: Duration = Duration::from_mins(5);

/// When each was last ordered.
#[derive(Default)]
pub(crate) struct Prefetches(Mutex<HashMap<WorkerId, HashMap<Digest, Instant>>>);

impl Prefetches {
    fn by_worker(&self) -> MutexGuard<'_, HashMap<WorkerId, HashMap<Digest, Instant>>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Call it before the orders are sent.
    pub fn note(&self, worker: &WorkerId, orders: &[Order]) {
        for order in orders {
            if let Order::Prefetch { pin } = order {
                self.by_worker().entry(worker.clone()).or_default().insert(pin.image, Instant::now());
            }
        }
    }

    pub fn images_of(&self, worker: &WorkerId) -> Vec<Digest> {
        self.by_worker().get(worker).into_iter().flat_map(HashMap::keys).copied().collect()
    }

    pub fn forget_old(&self) {
        self.by_worker().retain(|_, images| {
            images.retain(|_, ordered_at| ordered_at.elapsed() < ORDER_TTL);
            !images.is_empty()
        });
    }
}
