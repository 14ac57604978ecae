//! Keeps one namespace from taking what the others need. A party may hold no more of a budget than is still free, so
//! one alone gets half.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::status::Status;

/// A party's calls to the fleet at once. The rest wait, and so take none of the server's connections.
const MAX_CALLS: usize = 256;
/// Likewise its lists, each of which holds a page of objects.
const MAX_LISTS: usize = 4;
/// Likewise its questions to the cluster.
const MAX_REVIEWS: usize = 16;

#[derive(Clone, Copy)]
pub enum Budget {
    Bytes,
    Watches,
    Connections,
}

impl Budget {
    const fn total(self) -> usize {
        match self {
            Self::Bytes => 512 << 20,
            Self::Watches => 8192,
            Self::Connections => 16_384,
        }
    }
}

#[derive(Default)]
pub struct Admission {
    parties: Mutex<HashMap<String, Weak<Party>>>,
    used: Arc<[AtomicUsize; 3]>,
}

pub struct Party {
    name: String,
    held: [AtomicUsize; 3],
    used_by_all: Arc<[AtomicUsize; 3]>,
    calls: Semaphore,
    lists: Semaphore,
    reviews: Semaphore,
}

/// Given back when it is dropped.
pub struct Share {
    party: Arc<Party>,
    budget: Budget,
    amount: usize,
}

impl Admission {
    /// `name` is for messages, such as `namespace a`.
    pub fn party(&self, name: String) -> Arc<Party> {
        let mut parties = self.parties.lock().expect("nothing panics under this lock");
        if let Some(party) = parties.get(&name).and_then(Weak::upgrade) {
            return party;
        }
        if parties.len() == parties.capacity() {
            parties.retain(|_, party| party.strong_count() > 0);
        }
        let party = Arc::new(Party {
            name: name.clone(),
            held: Default::default(),
            used_by_all: Arc::clone(&self.used),
            calls: Semaphore::new(MAX_CALLS),
            lists: Semaphore::new(MAX_LISTS),
            reviews: Semaphore::new(MAX_REVIEWS),
        });
        parties.insert(name, Arc::downgrade(&party));
        party
    }
}

impl Party {
    pub fn take(self: &Arc<Self>, budget: Budget, amount: usize) -> Result<Share, Status> {
        let mut share = Share { party: Arc::clone(self), budget, amount: 0 };
        share.grow(amount).map(|()| share)
    }

    pub async fn turn_to_call(&self) -> SemaphorePermit<'_> {
        self.calls.acquire().await.expect("it is never closed")
    }

    pub async fn turn_to_review(&self) -> SemaphorePermit<'_> {
        self.reviews.acquire().await.expect("it is never closed")
    }

    pub async fn turn_to_list(&self) -> SemaphorePermit<'_> {
        self.lists.acquire().await.expect("it is never closed")
    }
}

impl Share {
    pub fn grow(&mut self, amount: usize) -> Result<(), Status> {
        let index = self.budget as usize;
        let held = self.party.held[index].fetch_add(amount, Relaxed) + amount;
        let used = self.party.used_by_all[index].fetch_add(amount, Relaxed) + amount;
        self.amount += amount;
        if held + used <= self.budget.total() {
            return Ok(());
        }
        let fix = match self.budget {
            Budget::Bytes => "requests and unread answers under way: try again, and list with a `limit`",
            Budget::Watches => "watches open: close some, and try again",
            Budget::Connections => "connections open: close some, and try again",
        };
        Err(Status::too_many_requests(format!("{} has too many {fix}", self.party.name)))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.party.held[self.budget as usize].fetch_sub(self.amount, Relaxed);
        self.party.used_by_all[self.budget as usize].fetch_sub(self.amount, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_half_and_leaves_room_for_another_party() {
        let admission = Admission::default();
        let take = |name: &str| admission.party(name.to_owned()).take(Budget::Watches, 1).ok();
        let flood: Vec<_> = std::iter::from_fn(|| take("a")).collect();
        assert_eq!(flood.len(), Budget::Watches.total() / 2);
        assert!(take("b").is_some());
        drop(flood);
        assert_eq!(admission.used[Budget::Watches as usize].load(Relaxed), 0);
    }
}
