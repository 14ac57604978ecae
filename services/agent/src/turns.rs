//! A bound on how many saves or restores run at once, within which tenants take turns.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use sandfleet_events::TenantId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::runtime::Allocation;

/// Only the first of each queue waits for a turn, so a long queue delays another by one turn at most.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Queue {
    tenant: Option<TenantId>,
    /// Someone waits for this work, so it does not queue behind its tenant's work in the background.
    is_awaited: bool,
}

impl Queue {
    pub fn of(allocation: &Allocation, is_awaited: bool) -> Self {
        Self { tenant: allocation.origin.as_ref().map(|origin| origin.tenancy.tenant.clone()), is_awaited }
    }
}

pub(crate) type Turn = OwnedSemaphorePermit;

pub(crate) struct Turns {
    turns: Arc<Semaphore>,
    /// A queue lasts while someone is in it, and the worker's slots bound those.
    queues: Mutex<BTreeMap<Queue, Weak<tokio::sync::Mutex<()>>>>,
}

impl Turns {
    pub fn new(at_once: usize) -> Self {
        Self { turns: Arc::new(Semaphore::new(at_once)), queues: Mutex::default() }
    }

    /// Safe to cancel.
    pub async fn take(&self, queue: Queue) -> Turn {
        let queue = self.join(queue);
        let _first = queue.lock().await;
        Arc::clone(&self.turns).acquire_owned().await.expect("the semaphore is never closed")
    }

    fn join(&self, queue: Queue) -> Arc<tokio::sync::Mutex<()>> {
        let mut queues = self.queues.lock().expect("nothing panics under this lock");
        queues.get(&queue).and_then(Weak::upgrade).unwrap_or_else(|| {
            let new = Arc::default();
            queues.retain(|_, queue| queue.strong_count() > 0);
            queues.insert(queue, Arc::downgrade(&new));
            new
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_long_queue_delays_another_tenant_or_an_awaited_save_by_one_turn() {
        let (turns, served) = (Turns::new(1), Mutex::new(Vec::new()));
        let asked = [[("a", false); 5].as_slice(), &[("b", false), ("a", true)]].concat();
        join_all(asked.iter().enumerate().map(async |(place, &(tenant, is_awaited))| {
            let _turn = turns.take(Queue { tenant: Some(tenant.parse().unwrap()), is_awaited }).await;
            served.lock().unwrap().push(place);
            tokio::task::yield_now().await;
        }))
        .await;
        assert_eq!(served.into_inner().unwrap(), [0, 1, 5, 6, 2, 3, 4]);
    }
}
