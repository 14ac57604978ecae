//! Watchers whose changes wait until a client asks for them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use sandfleet_guest_protocol::filesystem::{Change, WatcherId};
use sandfleet_guest_protocol::{RpcCode, RpcError};
use tokio::task::{JoinHandle, spawn_local};

use super::watch::{Watcher, lost};

const MAX_WAITING_CHANGES: usize = 10_000;
/// A command that never stops writing must not keep a poll from its answer.
const MAX_READS_IN_A_POLL: usize = 64;

#[derive(Default)]
pub(crate) struct Watchers {
    kept: RefCell<HashMap<String, Filling>>,
    count: Cell<u64>,
}

/// With the task that fills it.
type Filling = (Rc<Kept>, JoinHandle<()>);

struct Kept {
    watcher: Watcher,
    /// After an error nothing is kept until a poll has been told of it.
    waiting: RefCell<Result<Vec<Change>, RpcError>>,
}

impl Watchers {
    pub(super) fn keep(&self, watcher: Watcher) -> WatcherId {
        let kept = Rc::new(Kept { watcher, waiting: RefCell::new(Ok(Vec::new())) });
        let filled = Rc::clone(&kept);
        // New folders must be watched as they come, and not at the next poll.
        let task = spawn_local(async move {
            loop {
                filled.add(filled.watcher.next().await);
            }
        });
        self.count.update(|count| count + 1);
        let watcher_id = format!("w{}", self.count.get());
        self.kept.borrow_mut().insert(watcher_id.clone(), (kept, task));
        WatcherId { watcher_id }
    }

    /// The result includes all that happened before the call.
    pub(super) fn drain(&self, id: &WatcherId) -> Result<Vec<Change>, RpcError> {
        let all = self.kept.borrow();
        let (kept, _) = all.get(&id.watcher_id).ok_or_else(|| unknown(id))?;
        std::iter::from_fn(|| kept.watcher.take())
            .take(MAX_READS_IN_A_POLL)
            .for_each(|batch| kept.add(batch));
        kept.waiting.replace(Ok(Vec::new()))
    }

    pub fn remove_all(&self) {
        self.kept.take().into_values().for_each(|(_, task)| task.abort());
    }

    pub(super) fn remove(&self, id: &WatcherId) -> Result<(), RpcError> {
        self.kept.borrow_mut().remove(&id.watcher_id).map(|(_, task)| task.abort()).ok_or_else(|| unknown(id))
    }
}

impl Kept {
    fn add(&self, batch: Result<Vec<Change>, RpcError>) {
        let joined = self.waiting.replace(Ok(Vec::new())).and_then(|mut waiting| {
            for change in batch? {
                // As inotify does with those that it still holds.
                waiting.pop_if(|last| (&last.name, last.kind) == (&change.name, change.kind));
                waiting.push(change);
            }
            if waiting.len() > MAX_WAITING_CHANGES { Err(lost()) } else { Ok(waiting) }
        });
        *self.waiting.borrow_mut() = joined;
    }
}

fn unknown(id: &WatcherId) -> RpcError {
    RpcError::new(RpcCode::NotFound, format!("there is no watcher {:?}: create one", id.watcher_id))
}
