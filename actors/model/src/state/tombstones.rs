//! Ids that must never come back: machines that were scaled in, and tokens that were revoked.

use std::collections::{HashSet, VecDeque};
use std::hash::Hash;

/// Past this many, the oldest is forgotten. Changing it changes what a log replays to.
const MAX_TOMBSTONES: usize = 250_000;

#[derive(Clone)]
pub(crate) struct Tombstones<Id> {
    ids: HashSet<Id>,
    oldest_first: VecDeque<Id>,
}

impl<Id> Default for Tombstones<Id> {
    fn default() -> Self {
        Self { ids: HashSet::new(), oldest_first: VecDeque::new() }
    }
}

impl<Id: Clone + Eq + Hash> Tombstones<Id> {
    pub fn add(&mut self, id: Id) {
        if self.ids.insert(id.clone()) {
            self.oldest_first.push_back(id);
        }
        if self.ids.len() > MAX_TOMBSTONES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.ids.remove(&oldest);
        }
    }

    pub fn contains(&self, id: &Id) -> bool {
        self.ids.contains(id)
    }

    pub fn oldest_first(&self) -> Vec<Id> {
        self.oldest_first.iter().cloned().collect()
    }
}

impl<Id: Clone + Eq + Hash> FromIterator<Id> for Tombstones<Id> {
    fn from_iter<I: IntoIterator<Item = Id>>(ids: I) -> Self {
        let mut tombstones = Self::default();
        ids.into_iter().for_each(|id| tombstones.add(id));
        tombstones
    }
}
