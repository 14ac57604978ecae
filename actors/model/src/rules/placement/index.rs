//! Finds a worker by size and selector without looking at every worker.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use sandfleet_events::{Labels, Resources, Timestamp, WorkerUid};

use super::fit_tree::{Amounts, End, FitTree};
use crate::maps::WorkerMap;

/// Selectors that have a tree of their own. The least recently used gives way. One bit each in a `u64`.
const MAX_SELECTIONS: usize = 64;
/// A selector with no more candidates than this needs no tree.
const FEW: usize = 16;

type Key = (Timestamp, Amounts, WorkerUid);

/// The time of every worker in an index that goes by room alone.
pub(super) const NO_TIME: Timestamp = Timestamp::MIN;
pub(super) const ANY_TIME: RangeInclusive<Timestamp> = Timestamp::MIN..=Timestamp::MAX;

/// Workers by some time, and then by some amount of room.
#[derive(Default)]
pub(super) struct Index {
    entries: WorkerMap<Entry>,
    all: FitTree<Key>,
    by_label: HashMap<String, BTreeSet<WorkerUid>>,
    selections: Vec<Selection>,
    searches: u64,
}

struct Entry {
    time: Timestamp,
    amounts: Amounts,
    labels: Labels,
    /// Bit `n` says that it is in `selections[n]`.
    selections: u64,
}

struct Selection {
    selector: Labels,
    tree: FitTree<Key>,
    last_search: u64,
}

/// Every claim needs some CPU, so room without a slot counts as none.
pub(super) fn amounts(room: Resources) -> Amounts {
    if room.slots == 0 { (0, 0) } else { (room.cpu_millis, room.memory_mib) }
}

fn pairs(labels: &Labels) -> impl Iterator<Item = String> {
    labels.iter().map(|(key, value)| format!("{key}={value}"))
}

impl Index {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn insert(&mut self, uid: WorkerUid, labels: Labels, time: Timestamp, room: Resources) {
        self.remove(uid);
        for pair in pairs(&labels) {
            self.by_label.entry(pair).or_default().insert(uid);
        }
        let matching =
            self.selections.iter().enumerate().filter(|(_, selection)| labels.satisfy(&selection.selector));
        let selections = matching.fold(0, |bits, (position, _)| bits | 1 << position);
        let amounts = amounts(room);
        self.for_each_tree(selections, |tree| tree.insert((time, amounts, uid), amounts));
        self.entries.insert(uid, Entry { time, amounts, labels, selections });
    }

    pub fn remove(&mut self, uid: WorkerUid) {
        let Some(entry) = self.entries.remove(&uid) else { return };
        self.for_each_tree(entry.selections, |tree| tree.remove(&(entry.time, entry.amounts, uid)));
        for pair in pairs(&entry.labels) {
            if self.by_label.get_mut(&pair).is_some_and(|workers| workers.remove(&uid) && workers.is_empty())
            {
                self.by_label.remove(&pair);
            }
        }
    }

    /// Does nothing for a worker that is not in the index.
    pub fn update(&mut self, uid: WorkerUid, time: Timestamp, room: Resources) {
        let Some(entry) = self.entries.get_mut(&uid) else { return };
        let new = amounts(room);
        if (entry.time, entry.amounts) == (time, new) {
            return;
        }
        let (old, selections) = ((entry.time, entry.amounts, uid), entry.selections);
        entry.time = time;
        entry.amounts = new;
        self.for_each_tree(selections, |tree| tree.replace(&old, (time, new, uid), new));
    }

    fn for_each_tree(&mut self, selections: u64, mut change: impl FnMut(&mut FitTree<Key>)) {
        change(&mut self.all);
        let members =
            self.selections.iter_mut().enumerate().filter(|(position, _)| selections >> position & 1 == 1);
        members.for_each(|(_, selection)| change(&mut selection.tree));
    }

    /// The first or last worker within `times` whose room suffices. CPU counts before memory.
    pub fn find(
        &mut self,
        times: RangeInclusive<Timestamp>,
        end: End,
        need: Amounts,
        selector: &Labels,
        is_allowed: impl Fn(WorkerUid) -> bool,
    ) -> Option<WorkerUid> {
        let keys =
            (*times.start(), (0, 0), WorkerUid::MIN)..=(*times.end(), (u32::MAX, u32::MAX), WorkerUid::MAX);
        let search =
            |tree: &FitTree<Key>| tree.find(&keys, end, need, &|key| is_allowed(key.2)).map(|key| key.2);
        if selector.is_empty() {
            return search(&self.all);
        }
        self.searches += 1;
        if let Some(selection) = self.selections.iter_mut().find(|selection| selection.selector == *selector)
        {
            selection.last_search = self.searches;
            return search(&selection.tree);
        }
        let postings: Option<Vec<_>> = pairs(selector).map(|pair| self.by_label.get(&pair)).collect();
        let candidates = postings?.into_iter().min_by_key(|workers| workers.len())?;
        let mut tree = FitTree::default();
        for (uid, entry) in candidates.iter().map(|uid| (*uid, &self.entries[uid])) {
            if entry.labels.satisfy(selector) {
                tree.insert((entry.time, entry.amounts, uid), entry.amounts);
            }
        }
        let found = search(&tree);
        if candidates.len() > FEW {
            self.keep(Selection { selector: selector.clone(), tree, last_search: self.searches });
        }
        found
    }

    fn keep(&mut self, selection: Selection) {
        let oldest = (0..self.selections.len()).min_by_key(|&position| self.selections[position].last_search);
        let position =
            oldest.filter(|_| self.selections.len() == MAX_SELECTIONS).unwrap_or(self.selections.len());
        for entry in self.entries.values_mut() {
            let bit = u64::from(entry.labels.satisfy(&selection.selector));
            entry.selections = entry.selections & !(1 << position) | bit << position;
        }
        match self.selections.get_mut(position) {
            Some(slot) => *slot = selection,
            None => self.selections.push(selection),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn labels(random: &mut StdRng, share: f64) -> Labels {
        let mut pairs = Vec::new();
        for key in ["a", "b", "c", "d", "e"] {
            if random.random_bool(share) {
                pairs.push((key, random.random_range(0..3).to_string()));
            }
        }
        Labels::new(pairs).unwrap()
    }

    #[test]
    fn it_agrees_with_a_scan_while_workers_change_and_selections_give_way() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut index, mut plain) = (Index::default(), BTreeMap::<WorkerUid, (Labels, Resources)>::new());
        let mut found_some = 0;
        for _ in 0..4000 {
            let uid = WorkerUid::new(random.random_range(0..120));
            let [cpu_millis, memory_mib, slots] = [9, 9, 4].map(|most| random.random_range(0..most));
            let room = Resources::new(cpu_millis, memory_mib, slots);
            match (random.random_range(0..8), plain.get_mut(&uid)) {
                (0, _) => {
                    index.remove(uid);
                    plain.remove(&uid);
                }
                (1..5, Some(worker)) => {
                    index.update(uid, NO_TIME, room);
                    worker.1 = room;
                }
                _ => {
                    let labels = labels(&mut random, 0.95);
                    index.insert(uid, labels.clone(), NO_TIME, room);
                    plain.insert(uid, (labels, room));
                }
            }
            let (selector, need) =
                (labels(&mut random, 0.35), (random.random_range(1..6), random.random_range(1..6)));
            let size = Resources::new(need.0, need.1, 1);
            let fitting =
                plain.iter().filter(|(_, (labels, room))| labels.satisfy(&selector) && room.holds(size));
            let best = fitting.map(|(&uid, (_, room))| (amounts(*room), uid)).min().map(|key| key.1);
            assert_eq!(index.find(ANY_TIME, End::First, need, &selector, |_| true), best);
            found_some += usize::from(best.is_some());
        }
        assert!(found_some > 1000 && index.selections.len() == MAX_SELECTIONS);
    }
}
