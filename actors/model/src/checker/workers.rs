//! The rules for workers and machines: capacity, epochs and scale-in.

use std::collections::{HashMap, HashSet};

use sandfleet_events::{
    Epoch, Owner, PoolChange, PoolEvent, PoolId, Resources, SandboxUid, WarmShare, WorkerChange, WorkerEvent,
    WorkerId, WorkerState, WorkerUid,
};

use super::verdict::{Verdict, require};
use crate::records::worker::Liveness;
use crate::snapshot::Snapshot;

#[derive(Default)]
pub(super) struct Workers {
    workers: HashMap<WorkerId, Worker>,
    machines: HashSet<(PoolId, WorkerId)>,
    tombstones: HashSet<WorkerId>,
}

struct Worker {
    uid: WorkerUid,
    pool: PoolId,
    epoch: Epoch,
    capacity: Resources,
    is_open: bool,
    is_ready: bool,
    is_retired: bool,
    is_held_by_operator: bool,
    bindings: HashMap<SandboxUid, (Epoch, Resources)>,
    allocated: Resources,
    /// Found running after a restore. Binding one gives the worker nothing that it did not have.
    spared: HashSet<SandboxUid>,
    /// The room of the warm sandboxes that it is to keep.
    warm: Resources,
    may_hold_warm: bool,
    is_lost: bool,
}

impl Worker {
    fn check_room(&self) -> Verdict {
        require(
            self.capacity.holds(self.allocated + self.warm),
            "a worker is never given more than its capacity",
        )
    }

    /// A lost worker can report nothing.
    fn check_is_cold(&self) -> Verdict {
        require(
            !self.may_hold_warm || self.is_lost,
            "a worker goes only once its agent has reported no warm sandbox",
        )
    }
}

impl Workers {
    pub fn of(snapshot: &Snapshot) -> Self {
        let workers = snapshot.workers.iter().map(|record| {
            let worker = Worker {
                uid: record.uid,
                pool: record.pool.clone(),
                epoch: record.epoch,
                capacity: record.agent.as_ref().map(|agent| agent.capacity).unwrap_or_default(),
                is_open: record.state == WorkerState::Active && record.deleting.is_none(),
                is_ready: record.liveness == Liveness::Ready,
                is_retired: record.state == WorkerState::Retired,
                is_held_by_operator: record.state == WorkerState::Draining
                    || record.cordoned_by == Some(Owner::Operator),
                bindings: record
                    .bindings
                    .iter()
                    .map(|(&uid, allocation)| (uid, (allocation.epoch, allocation.size)))
                    .collect(),
                allocated: record.allocated,
                spared: record.spared.keys().copied().collect(),
                warm: WarmShare::room(&record.warm.shares),
                may_hold_warm: record.warm.may_be_held,
                is_lost: record.liveness == Liveness::Lost,
            };
            (record.id.clone(), worker)
        });
        let machines = snapshot
            .pools
            .iter()
            .flat_map(|(pool, entry)| entry.record.machine_ids().map(|id| (pool.clone(), id.clone())));
        Self {
            workers: workers.collect(),
            machines: machines.collect(),
            tombstones: snapshot.tombstones.iter().cloned().collect(),
        }
    }

    /// For the workers that a restore has put in the place of those `before`.
    pub fn check_restore(&mut self, before: Self) -> Verdict {
        let has_fallen = |(id, old): (&WorkerId, &Worker)| {
            self.workers.get(id).is_some_and(|new| new.uid == old.uid && new.epoch < old.epoch)
        };
        require(!before.workers.iter().any(has_fallen), "an epoch only rises")?;
        let returns = |(id, worker): (&WorkerId, &Worker)| worker.is_open && before.tombstones.contains(id);
        require(!self.workers.iter().any(returns), "a machine that was scaled in never returns")?;
        self.tombstones.extend(before.tombstones);
        Ok(())
    }

    pub fn has_spared(&self, id: Option<&WorkerId>, uid: SandboxUid) -> bool {
        id.and_then(|id| self.workers.get(id)).is_some_and(|worker| worker.spared.contains(&uid))
    }

    pub fn is_lost(&self, id: Option<&WorkerId>) -> bool {
        id.and_then(|id| self.workers.get(id)).is_some_and(|worker| worker.is_lost)
    }

    /// Whether the worker's epoch has risen since it was given the sandbox.
    pub fn has_restarted(&self, id: Option<&WorkerId>, uid: SandboxUid) -> bool {
        let worker = id.and_then(|id| self.workers.get(id));
        worker.is_some_and(|worker| worker.bindings.get(&uid).is_some_and(|&(epoch, _)| epoch < worker.epoch))
    }

    pub fn bind(&mut self, id: Option<&WorkerId>, uid: SandboxUid, epoch: Epoch, size: Resources) -> Verdict {
        let worker = id.and_then(|id| self.workers.get_mut(id));
        let worker =
            worker.filter(|worker| worker.spared.contains(&uid) || worker.is_open && worker.is_ready);
        let worker = worker.ok_or("only a ready, active worker is given a sandbox")?;
        require(epoch == worker.epoch, "a binding is stamped with its worker's epoch")?;
        worker.allocated = worker.allocated + size;
        worker.bindings.insert(uid, (epoch, size));
        if worker.spared.remove(&uid) { Ok(()) } else { worker.check_room() }
    }

    pub fn unbind(&mut self, id: &WorkerId, uid: SandboxUid) {
        if let Some(worker) = self.workers.get_mut(id)
            && let Some((_, size)) = worker.bindings.remove(&uid)
        {
            worker.allocated = worker.allocated - size;
        }
    }

    pub fn check_pool(&mut self, PoolEvent { pool, change, .. }: &PoolEvent) -> Verdict {
        for id in change.machines() {
            let machine = (pool.clone(), id.clone());
            match change {
                PoolChange::ScaledOut { .. } => {
                    let is_unused = !self.tombstones.contains(id) && !self.workers.contains_key(id);
                    require(is_unused && self.machines.insert(machine), "the planner never reuses an id")?;
                }
                PoolChange::MachineAdopted { .. } => drop(self.machines.insert(machine)),
                PoolChange::MachineGone { .. } => drop(self.machines.remove(&machine)),
                PoolChange::ScaledIn { uid, .. } => {
                    require(self.machines.contains(&machine), "a scale_in names a machine of its pool")?;
                    if let Some(worker) = self.workers.get(id) {
                        let is_named = worker.pool == *pool && Some(worker.uid) == *uid;
                        require(is_named, "a scale_in names the machine's worker, which is in its pool")?;
                        let is_final = worker.is_retired && self.tombstones.contains(id);
                        require(is_final, "a scale_in follows its worker's retiring and tombstone")?;
                    }
                    self.tombstones.insert(id.clone());
                }
                PoolChange::Configured { .. }
                | PoolChange::RollStarted {}
                | PoolChange::MachineBooted { .. }
                | PoolChange::SuccessorChosen { .. }
                | PoolChange::GroupBackedOff { .. } => {}
            }
        }
        Ok(())
    }

    pub fn check_worker(&mut self, event: &WorkerEvent) -> Verdict {
        if matches!(event.change, WorkerChange::Registered { .. } | WorkerChange::Uncordoned { .. }) {
            require(!self.tombstones.contains(&event.worker), "a machine that was scaled in never returns")?;
        }
        if let WorkerChange::Registered { epoch, .. } = event.change {
            let worker = Worker {
                uid: event.uid,
                epoch,
                capacity: Resources::default(),
                is_open: true,
                is_ready: false,
                is_retired: false,
                is_held_by_operator: false,
                pool: event.pool.clone(),
                bindings: HashMap::new(),
                allocated: Resources::default(),
                spared: HashSet::new(),
                warm: Resources::default(),
                may_hold_warm: false,
                is_lost: false,
            };
            return require(
                self.workers.insert(event.worker.clone(), worker).is_none(),
                "an id names one worker",
            );
        }
        let worker = self.workers.get_mut(&event.worker).filter(|worker| worker.uid == event.uid);
        let worker = worker.ok_or("a worker's events lie between its registration and its deletion")?;
        match &event.change {
            WorkerChange::Described { agent } => worker.capacity = agent.capacity,
            WorkerChange::Ready {} => {
                worker.is_ready = true;
                worker.is_lost = false;
            }
            WorkerChange::NotReady {} => worker.is_ready = false,
            WorkerChange::Lost {} => {
                worker.is_ready = false;
                worker.is_lost = true;
            }
            WorkerChange::WarmShared { shares, .. } => {
                worker.warm = WarmShare::room(shares);
                if !shares.is_empty() {
                    require(
                        worker.is_open && worker.is_ready,
                        "only a ready, active worker keeps sandboxes warm",
                    )?;
                    worker.may_hold_warm = true;
                    worker.check_room()?;
                }
            }
            WorkerChange::WarmCleared {} => {
                require(worker.warm.slots == 0, "a worker is cleared only once its shares are withdrawn")?;
                worker.may_hold_warm = false;
            }
            &WorkerChange::Cordoned { by, .. } | &WorkerChange::Uncordoned { by, .. } => {
                let is_allowed = by == Owner::Operator || !worker.is_held_by_operator;
                require(is_allowed, "the planner leaves an operator's cordon alone")?;
                worker.is_open = matches!(event.change, WorkerChange::Uncordoned { .. });
                worker.is_retired = false;
                worker.is_held_by_operator = by == Owner::Operator && !worker.is_open;
            }
            WorkerChange::Draining { .. } => {
                worker.is_open = false;
                worker.is_held_by_operator = true;
            }
            WorkerChange::StraySpared { stray } => drop(worker.spared.insert(stray.uid.into())),
            WorkerChange::StopsSettled { uids } => uids.iter().for_each(|uid| _ = worker.spared.remove(uid)),
            WorkerChange::Deleting { .. } => worker.is_open = false,
            WorkerChange::Tombstoned {} => {
                worker.check_is_cold()?;
                self.tombstones.insert(event.worker.clone());
            }
            &WorkerChange::EpochRaised { epoch } => {
                require(epoch > worker.epoch, "an epoch only rises")?;
                worker.epoch = epoch;
            }
            &WorkerChange::EpochObserved { epoch } => {
                require(epoch <= worker.epoch, "the observed epoch never passes the epoch")?;
                let is_clear = worker.bindings.values().all(|&(bound_in, _)| bound_in >= epoch);
                require(is_clear, "an epoch is observed only when no earlier binding is left")?;
            }
            WorkerChange::Retired {} => {
                require(
                    worker.bindings.is_empty() && !worker.is_open,
                    "only an empty, cordoned worker retires",
                )?;
                worker.check_is_cold()?;
                worker.is_retired = true;
            }
            WorkerChange::Deleted {} => {
                require(worker.bindings.is_empty(), "only an empty worker is deleted")?;
                self.workers.remove(&event.worker);
            }
            WorkerChange::Registered { .. }
            | WorkerChange::Relabelled { .. }
            | WorkerChange::SetAside { .. }
            | WorkerChange::Reinstated {}
            | WorkerChange::StrayFound { .. }
            | WorkerChange::Unverified {}
            | WorkerChange::Verified {} => {}
        }
        Ok(())
    }
}
