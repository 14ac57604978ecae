//! The workers and sandboxes of a restored state. All that the region runs now runs on, and stays on its books.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use sandfleet_events::{
    Owner, Reason, Resources, SandboxChange, SandboxKey, Timestamp, WorkerId, WorkerState,
};

use super::Snapshot;
use super::evidence::SinceBackup;
use crate::maps::SandboxMap;
use crate::records::lease::LeasePhase;
use crate::records::sandbox::{Phase, SandboxRecord, ending};
use crate::records::saved::Standing;
use crate::records::worker::{Allocation, Liveness, WorkerRecord};
use crate::settings::Leases;
use crate::state::ended::text_bytes;

const HELD: &str = "a restore holds it back, since it may have run after the backup: \
                    release it, or have an admin run `sandfleet operator held approve`";

impl Snapshot {
    /// `self` is the backup, and becomes the new state.
    pub(super) fn merge_fleet(&mut self, present: &mut Self, since_backup: &SinceBackup, now: Timestamp) {
        if since_backup.is_own_past {
            self.sandboxes.clear();
        }
        self.forget_stops_of_the_living();
        self.mark_uncertain_sandboxes(present, since_backup, now);
        // Where both have a sandbox bound, the present one is kept, and so is its allocation.
        let workers = self.workers.iter().chain(&present.workers);
        let allocations = workers.flat_map(|worker| worker.bindings.clone()).collect();
        self.merge_sandboxes(std::mem::take(&mut present.sandboxes));
        self.merge_workers(present, since_backup);
        self.bind_anew(allocations);
        self.merge_pools(present, since_backup);
    }

    /// A sandbox that has left a worker may have come back to it since. The roster shows which copy is there.
    fn forget_stops_of_the_living(&mut self) {
        let stopping: HashSet<_> = self.workers.iter().flat_map(|worker| worker.stopping.keys()).collect();
        let living: HashSet<_> =
            self.live_sandboxes().map(|sandbox| sandbox.uid).filter(|uid| stopping.contains(uid)).collect();
        for worker in self.workers.iter_mut().filter(|worker| !worker.stopping.is_empty()) {
            Arc::make_mut(worker).stopping.retain(|uid, _| !living.contains(uid));
        }
    }

    fn mark_uncertain_sandboxes(&mut self, present: &Self, since_backup: &SinceBackup, now: Timestamp) {
        let workers: HashMap<_, _> = present.workers.iter().map(|worker| (&worker.id, worker)).collect();
        let (mut replaced, mut moved) = (HashSet::new(), HashSet::new());
        for old in &self.workers {
            match workers.get(&old.id).filter(|new| new.stands_in_for(old)) {
                Some(new) if !new.is_same_machine(old) => drop(replaced.insert(&old.id)),
                Some(new) if new.pool != old.pool => drop(moved.insert(&old.id)),
                _ => {}
            }
        }
        let scaled_in: HashSet<_> = present.tombstones.iter().collect();
        // The agents give these sandboxes back, in the new pool.
        let has_moved =
            |sandbox: &mut Arc<SandboxRecord>| sandbox.worker().is_some_and(|worker| moved.contains(worker));
        for sandbox in self.sandboxes.extract_if(.., has_moved) {
            // Usage has counted its beginning, and would take it to live for ever.
            if sandbox.has_left_a_worker() && sandbox.ending().is_none() {
                self.usage.iter_mut().for_each(|usage| usage.note_end(&sandbox, now));
            }
        }
        for sandbox in &mut self.sandboxes {
            let is_gone = |worker: &WorkerId| replaced.contains(worker) || scaled_in.contains(worker);
            if sandbox.saved.is_some() || sandbox.open_save().is_some() {
                let has_lost_worker = sandbox.worker().is_some_and(is_gone);
                let before = Arc::clone(sandbox);
                Arc::make_mut(sandbox).doubt_checkpoint(has_lost_worker, now);
                // No event tells of this hibernation, so the fold would never count the stay that it ends.
                if before.as_bound().is_some() && sandbox.is_hibernated() {
                    self.usage.iter_mut().for_each(|usage| usage.note_departure(&before, now));
                    Arc::make_mut(sandbox).metered_until = now;
                }
            }
            match &sandbox.phase {
                Phase::Pending { .. } if !since_backup.waiting_claims.contains(&sandbox.uid) => {
                    Arc::make_mut(sandbox).phase =
                        Phase::Pending { why: Some(HELD.to_owned()), is_held: true };
                }
                Phase::Bound { binding, lease } if is_gone(&binding.worker) => {
                    let is_replaced = replaced.contains(&binding.worker);
                    let reason = if is_replaced { Reason::WorkerRestarted } else { Reason::WorkerDeleted };
                    let may_have_run = !lease.has_started();
                    // No event tells of this end, so the fold would never count it.
                    self.usage.iter_mut().for_each(|usage| usage.note_end(sandbox, now));
                    let sandbox = Arc::make_mut(sandbox);
                    sandbox.may_have_run |= may_have_run;
                    sandbox.record(ending(reason, now));
                }
                Phase::Bound { lease, .. } if !lease.has_started() => {
                    Arc::make_mut(sandbox).may_have_run = true
                }
                Phase::Pending { .. }
                | Phase::Bound { .. }
                | Phase::Hibernated { .. }
                | Phase::Ended { .. } => {}
            }
        }
    }

    /// Leaves the backup's first, and numbers them all anew, since two logs count their arrivals apart.
    fn merge_sandboxes(&mut self, mut present: Vec<Arc<SandboxRecord>>) {
        let is_pending = |sandbox: &SandboxRecord| sandbox.is_unplaced() && sandbox.resumption().is_none();
        self.sandboxes.sort_by_key(|sandbox| sandbox.arrival);
        present.sort_by_key(|sandbox| sandbox.arrival);
        let places: SandboxMap<_> =
            self.sandboxes.iter().enumerate().map(|(place, sandbox)| (sandbox.uid, place)).collect();
        for new in present {
            match places.get(&new.uid).map(|&place| &mut self.sandboxes[place]) {
                Some(old) if is_pending(&new) && !is_pending(old) => {}
                Some(old) => *old = new,
                None => self.sandboxes.push(new),
            }
        }
        self.settle_names();
        for (arrival, sandbox) in (1..).zip(&mut self.sandboxes) {
            Arc::make_mut(sandbox).arrival = arrival;
        }
        let entry = |sandbox: &Arc<SandboxRecord>| {
            Some((sandbox.ending()?.ended_at, sandbox.arrival, text_bytes(&sandbox.spec)))
        };
        self.ended = self.sandboxes.iter().filter_map(entry).collect();
        self.ended.sort_unstable();
    }

    /// Of two sandboxes with one id, a live one keeps it, or else the later. A bound or saved one that loses goes by its uid.
    fn settle_names(&mut self) {
        let mut owners = HashMap::<SandboxKey, _>::new();
        for (place, sandbox) in self.sandboxes.iter().enumerate() {
            let rank = (sandbox.state().is_live(), place);
            owners
                .entry(sandbox.key.clone())
                .and_modify(|best: &mut (bool, usize)| *best = rank.max(*best))
                .or_insert(rank);
        }
        let mut places = 0..;
        self.sandboxes.retain_mut(|sandbox| {
            if places.next() == Some(owners[&sandbox.key].1) {
                return true;
            }
            let key = SandboxKey { tenant: sandbox.key.tenant.clone(), id: sandbox.uid.into() };
            let is_kept = (sandbox.as_bound().is_some() || sandbox.checkpoint().is_some())
                && !owners.contains_key(&key);
            Arc::make_mut(sandbox).key = key;
            is_kept
        });
    }

    fn merge_workers(&mut self, present: &Self, since_backup: &SinceBackup) {
        let scaled_in_since: HashSet<_> = present.tombstones.iter().collect();
        let mut workers: BTreeMap<WorkerId, _> =
            present.workers.iter().map(|worker| (worker.id.clone(), Arc::clone(worker))).collect();
        for mut old in std::mem::take(&mut self.workers) {
            if let Some(new) = workers.get_mut(&old.id).filter(|new| new.stands_in_for(&old)) {
                Arc::make_mut(new).take_over_from(&old, since_backup);
                continue;
            }
            // The machine's `scale_in` may be on its way to the executor.
            if scaled_in_since.contains(&old.id) {
                continue;
            }
            let worker = Arc::make_mut(&mut old);
            worker.is_unverified = worker.agent.is_some();
            // The worker may have come back since, and be in use.
            if worker.liveness == Liveness::Lost {
                worker.liveness = Liveness::NotReady;
            }

            workers.insert(old.id.clone(), old);
        }
        let scaled_in: HashSet<_> = self.tombstones.iter().collect();
        for worker in workers.values_mut().map(Arc::make_mut) {
            worker.is_unverified |= worker.agent.is_some() && !since_backup.is_own_past;
            if scaled_in.contains(&worker.id) && !worker.is_tombstoned {
                worker.delete_for_good();
            }
        }
        self.workers = workers.into_values().collect();
    }

    /// Gives each worker the allocations of just those sandboxes that are bound to it.
    fn bind_anew(&mut self, mut allocations: SandboxMap<Allocation>) {
        let mut bindings = HashMap::<&WorkerId, BTreeMap<_, _>>::new();
        for sandbox in &self.sandboxes {
            if let (Phase::Bound { binding, .. }, Some(mut allocation)) =
                (&sandbox.phase, allocations.remove(&sandbox.uid))
            {
                allocation.key = sandbox.key.clone();
                bindings.entry(&binding.worker).or_default().insert(sandbox.uid, allocation);
            }
        }
        for worker in self.workers.iter_mut().map(Arc::make_mut) {
            let bindings = bindings.remove(&worker.id).unwrap_or_default();
            worker.allocated =
                bindings.values().fold(Resources::default(), |sum, allocation| sum + allocation.size);
            worker.observed_epoch =
                bindings.values().map(|allocation| allocation.epoch).fold(worker.observed_epoch, Ord::min);
            worker.spared.retain(|uid, _| !bindings.contains_key(uid));
            worker.stopping.retain(|uid, _| !bindings.contains_key(uid));
            worker.bindings = bindings;
        }
    }

    /// The settings are the backup's. Which machines there are is no setting.
    fn merge_pools(&mut self, present: &Self, since_backup: &SinceBackup) {
        let mut pools: BTreeMap<_, _> = std::mem::take(&mut self.pools).into_iter().collect();
        pools.values_mut().for_each(|pool| pool.workers = 0);
        for worker in &self.workers {
            pools.entry(worker.pool.clone()).or_default().workers += 1;
        }
        let scaled_in: HashSet<_> = present.tombstones.iter().collect();
        pools.values_mut().for_each(|pool| pool.record.forget(|machine| scaled_in.contains(machine)));
        for (id, newer) in present.pools.iter().filter(|_| since_backup.is_own_past) {
            pools.entry(id.clone()).and_modify(|pool| pool.record = newer.record.clone());
        }
        self.pools = pools.into_iter().collect();
    }
}

impl SandboxRecord {
    /// For a sandbox of the backup. It may have run since, so nothing goes on from its checkpoint by itself.
    fn doubt_checkpoint(&mut self, has_lost_worker: bool, now: Timestamp) {
        if let Phase::Bound { binding, .. } = &mut self.phase
            && let Some(save) = binding.save_state.as_mut().and_then(|state| state.open.as_mut())
        {
            // The backup lacks what the save had stored, so it times out at once.
            Arc::make_mut(save).started_at = Timestamp::MIN;
        }
        self.saved.take_if(|saved| saved.standing == Standing::Spent);
        let Some(saved) = self.saved.as_mut().filter(|saved| saved.standing != Standing::Origin) else {
            return;
        };
        saved.standing = Standing::FromBackup;
        let stays = self.lease().is_some_and(|lease| lease.phase == LeasePhase::Paused) && !has_lost_worker;
        if !stays && !self.is_hibernated() {
            let deadline = now + Leases::default().max_paused;
            let message = Some("a restore has left it paused: resume it".to_owned());
            self.record(SandboxChange::Hibernated { deadline, lease_until: None, message });
        }
    }
}

impl WorkerRecord {
    /// Whether this present record says more than the backup's `old` one of the same id.
    fn stands_in_for(&self, old: &Self) -> bool {
        self.agent.is_some() || self.uid == old.uid && old.agent.is_none()
    }

    fn is_same_machine(&self, other: &Self) -> bool {
        let instances = self.agent.as_ref().zip(other.agent.as_ref());
        instances.is_none_or(|(own, other)| own.instance == other.instance)
    }

    /// Labels and cordons are the operator's settings, and so the backup's. A drain is not undone, or begun again.
    fn take_over_from(&mut self, old: &Self, since_backup: &SinceBackup) {
        if !self.is_same_machine(old) {
            return;
        }
        self.labels = old.labels.clone();
        self.version = self.version.max(old.version) + 1;
        let was_closed = old.state != WorkerState::Active && old.cordoned_by != Some(Owner::Planner);
        if was_closed && self.state == WorkerState::Active {
            self.state = WorkerState::Cordoned;
            self.cordoned_by = Some(Owner::Operator);
        } else if !was_closed && self.cordoned_by == Some(Owner::Operator) {
            self.state = WorkerState::Active;
            self.cordoned_by = None;
        }
        if !since_backup.is_own_past {
            self.epoch = self.epoch.max(old.epoch);
            let stops = old.stopping.iter().filter(|(_, stop)| stop.epoch == self.epoch);
            self.stopping.extend(stops.map(|(&uid, stop)| (uid, stop.clone())));
        }
    }

    fn delete_for_good(&mut self) {
        self.is_tombstoned = true;
        self.deleting = Some(Reason::WorkerDeleted);
    }
}
