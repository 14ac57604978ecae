//! The sandboxes in the order of their claims. Hibernated ones are listed apart, so that a scan can pass them by.

use std::collections::BTreeMap;
use std::ops::Bound;

use sandfleet_events::{SandboxUid, TenantId};

use crate::records::sandbox::SandboxRecord;

/// A scan holds the lock on the order for this many sandboxes at a time.
const STRIDE: usize = 512;

/// Which sandboxes to look at. The default is all, oldest first.
#[derive(Default)]
pub(crate) struct Scan {
    /// It starts after this arrival.
    pub beyond: Option<u64>,
    pub is_newest_first: bool,
    /// One that hibernates during the scan may still be found.
    pub skips_hibernated: bool,
    pub tenant: Option<TenantId>,
}

impl Scan {
    pub fn without_hibernated() -> Self {
        Self { skips_hibernated: true, ..Self::default() }
    }
}

/// By the index of their `SandboxClaimed`.
#[derive(Default)]
pub(crate) struct Arrivals {
    hibernated: BTreeMap<u64, SandboxUid>,
    others: BTreeMap<u64, SandboxUid>,
}

/// A sandbox's place in the order.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub arrival: u64,
    pub uid: SandboxUid,
}

impl Place {
    pub fn of(record: &SandboxRecord) -> Self {
        Self { arrival: record.arrival, uid: record.uid }
    }
}

impl Arrivals {
    pub fn new(hibernated: Vec<Place>, others: Vec<Place>) -> Self {
        let map = |places: Vec<Place>| places.into_iter().map(|place| (place.arrival, place.uid)).collect();
        Self { hibernated: map(hibernated), others: map(others) }
    }

    /// Call it again when the sandbox hibernates, and when that is over.
    pub fn put(&mut self, record: &SandboxRecord) {
        let (into, out_of) = match record.is_hibernated() {
            true => (&mut self.hibernated, &mut self.others),
            false => (&mut self.others, &mut self.hibernated),
        };
        out_of.remove(&record.arrival);
        into.insert(record.arrival, record.uid);
    }

    pub fn get(&self, arrival: u64) -> Option<SandboxUid> {
        self.others.get(&arrival).or_else(|| self.hibernated.get(&arrival)).copied()
    }

    pub fn remove(&mut self, arrival: u64) -> Option<SandboxUid> {
        self.others.remove(&arrival).or_else(|| self.hibernated.remove(&arrival))
    }

    pub fn uids(&self) -> impl Iterator<Item = SandboxUid> {
        self.others.values().chain(self.hibernated.values()).copied()
    }

    /// The next few of a scan, whichever tenant's they are.
    pub fn stride(&self, scan: &Scan) -> Vec<Place> {
        let last = scan.beyond.map_or(Bound::Unbounded, Bound::Excluded);
        let place = |(&arrival, &uid): (&u64, &SandboxUid)| Place { arrival, uid };
        let mut stride = Vec::new();
        for map in [&self.others].into_iter().chain((!scan.skips_hibernated).then_some(&self.hibernated)) {
            match scan.is_newest_first {
                true => stride.extend(map.range((Bound::Unbounded, last)).rev().take(STRIDE).map(place)),
                false => stride.extend(map.range((last, Bound::Unbounded)).take(STRIDE).map(place)),
            }
        }
        stride.sort_by_key(|place| place.arrival);
        if scan.is_newest_first {
            stride.reverse();
        }
        stride.truncate(STRIDE);
        stride
    }
}
