//! A checksum shows only that a snapshot is as it was written. These are what the actors rely on.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use sandfleet_events::{Epoch, REVISION, Resources, SandboxKey, SandboxUid};

use super::Snapshot;
use crate::limits::MAX_VERSION;
use crate::parallel::{MANY_SANDBOXES, map_on_all_cores};
use crate::records::lease::LeasePhase;
use crate::records::packed::PackedRecord;
use crate::records::sandbox::{BoundSandbox, SandboxRecord};

fn are_distinct<T: Eq + Hash>(mut items: impl Iterator<Item = T>) -> bool {
    let mut seen =
        HashSet::with_capacity_and_hasher(items.size_hint().0, foldhash::fast::RandomState::default());
    items.all(|item| seen.insert(item))
}

fn require(holds: bool, fault: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

/// What the checks need of a packed record, which is hibernated and has its checkpoint.
struct Identity {
    key: SandboxKey,
    uid: SandboxUid,
    arrival: u64,
}

impl Identity {
    /// None if the record is not sound.
    fn of(packed: &PackedRecord) -> Option<Self> {
        let sandbox = packed.try_unpack()?;
        let is_sound = sandbox.version <= MAX_VERSION && sandbox.checkpoint().is_some();
        is_sound.then_some(Self { key: sandbox.key, uid: sandbox.uid, arrival: sandbox.arrival })
    }
}

impl Snapshot {
    pub(crate) fn check(&self) -> Result<(), String> {
        let checks: [fn(&Self) -> _; 2] = [Self::check_values, Self::check_bindings];
        map_on_all_cores(&checks, self.sandboxes.len() >= MANY_SANDBOXES, |check| check(self))
            .into_iter()
            .collect()
    }

    fn check_values(&self) -> Result<(), String> {
        let (workers, sandboxes) = (self.workers.iter(), self.sandboxes.iter());
        let last_arrival = self.header.index.saturating_add(self.header.region.arrival_offset);
        let highest = last_arrival.max(self.header.term).max(self.header.sequence);
        require(highest < MAX_VERSION, "its index, term or sequence is too high")?;
        require((1..=REVISION).contains(&self.revision()), "its revision is not that of its first line")?;
        let packed = map_on_all_cores(&self.packed, self.packed.len() >= MANY_SANDBOXES, Identity::of);
        let packed: Vec<_> =
            packed.into_iter().collect::<Option<_>>().ok_or("a hibernated sandbox is malformed")?;
        let keys = sandboxes.clone().map(|sandbox| &sandbox.key).chain(packed.iter().map(|one| &one.key));
        let uids = sandboxes.clone().map(|sandbox| sandbox.uid).chain(packed.iter().map(|one| one.uid));
        let mut arrivals =
            sandboxes.clone().map(|sandbox| sandbox.arrival).chain(packed.iter().map(|one| one.arrival));
        require(
            are_distinct(workers.clone().map(|worker| &worker.id))
                && are_distinct(workers.clone().map(|worker| worker.uid))
                && are_distinct(keys)
                && are_distinct(uids)
                && are_distinct(arrivals.clone()),
            "it has a worker or a sandbox twice",
        )?;
        require(
            arrivals.all(|arrival| arrival <= last_arrival)
                && sandboxes.clone().all(|sandbox| sandbox.version <= MAX_VERSION)
                && workers.clone().all(|worker| worker.version <= MAX_VERSION && worker.epoch <= Epoch::MAX)
                && self.ended.iter().all(|&(_, _, bytes)| bytes <= u32::MAX as usize),
            "a number is out of range",
        )?;
        let lacks_checkpoint = |sandbox: &SandboxRecord| match sandbox.lease() {
            Some(lease) => {
                lease.phase == LeasePhase::Restoring
                    && sandbox.as_bound().is_some()
                    && sandbox.resumption().is_none()
            }
            None => sandbox.is_hibernated() && sandbox.checkpoint().is_none(),
        };
        require(
            !sandboxes.clone().any(|sandbox| lacks_checkpoint(sandbox)),
            "a saved sandbox has no checkpoint",
        )?;
        let leases = sandboxes.filter_map(|sandbox| sandbox.lease());
        let allocations = workers.clone().flat_map(|worker| worker.bindings.values());
        let mut versions = (leases.flat_map(|lease| [lease.ordered, lease.confirmed]))
            .chain(allocations.map(|allocation| allocation.lease.ordered))
            .chain(workers.map(|worker| worker.warm.version));
        require(versions.all(|version| version <= MAX_VERSION), "a version is out of range")?;
        let settings = self.pools.iter().try_for_each(|(_, pool)| pool.settings.check());
        let settings = settings.and_then(|()| self.header.autopilot.settings.check());
        settings
            .and_then(|()| self.tenants.iter().try_for_each(|(_, limits)| limits.settings.check()))
            .and_then(|()| self.templates.iter().try_for_each(|template| template.check()))
            .map_err(|error| error.message)
    }

    fn check_bindings(&self) -> Result<(), String> {
        let by_id: HashMap<_, _> = self.workers.iter().map(|worker| (&worker.id, worker)).collect();
        let mut bound = 0;
        for BoundSandbox { record: sandbox, binding, .. } in
            self.sandboxes.iter().filter_map(|sandbox| sandbox.as_bound())
        {
            let worker = by_id.get(&binding.worker).filter(|worker| worker.pool == sandbox.spec.pool);
            let allocation = worker.and_then(|worker| worker.bindings.get(&sandbox.uid));
            let is_held = allocation.is_some_and(|allocation| {
                allocation.key == sandbox.key && allocation.size == sandbox.spec.size()
            });
            require(is_held, "a sandbox is bound to a worker that does not hold it")?;
            bound += 1;
        }
        for worker in &self.workers {
            let sum =
                worker.bindings.values().fold(Resources::default(), |sum, allocation| sum + allocation.size);
            require(sum == worker.allocated, "a worker's allocation is not that of its sandboxes")?;
        }
        let held: usize = self.workers.iter().map(|worker| worker.bindings.len()).sum();
        require(held == bound, "a worker holds a sandbox that is not bound to it")
    }
}
