//! What the log has said so far, in a fold that shares nothing with the actors', and what was asked of the fleet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sandfleet_events::agent::{Order, Target};
use sandfleet_events::{
    Epoch, Event, OperatorChange, PoolChange, Reason, RegionChange, Resources, SandboxChange, SandboxEvent,
    SandboxKey, TenantId, Timestamp, TokenId, Uid, WorkerChange, WorkerEvent, WorkerId, WorkerState,
};
use sandfleet_model::{Operation, State};

use super::calls::Request;

#[derive(Default)]
pub struct History {
    pub term: u64,
    pub sandboxes: BTreeMap<Uid, Life>,
    pub workers: BTreeMap<WorkerId, Career>,
    pub asked_for: BTreeSet<WorkerId>,
    pub scaled_in: BTreeSet<WorkerId>,
    pub strays: BTreeSet<Uid>,
    /// In any log.
    pub revoked: BTreeSet<TokenId>,
    pub tokens_ever: u64,
    pub deleted_since_loss: BTreeSet<TenantId>,
    /// The last time at which a lease might not have been renewable.
    pub troubled_at: Timestamp,
    /// The longest that the order of each version took to arrive.
    pub order_delays: BTreeMap<(Uid, u64), Duration>,
    /// The versions that have been ordered. Only a plant keeps it.
    pub ordered: BTreeSet<(Uid, u64)>,
}

pub struct Life {
    pub key: SandboxKey,
    /// The number that its client gave the claim, which a repeat has too.
    pub claim: Option<String>,
    /// The token that claimed it.
    pub owner: Option<String>,
    pub size: Resources,
    pub version: u64,
    /// The highest version that a client was told of.
    pub acknowledged: u64,
    /// None unless it is bound now.
    pub worker: Option<WorkerId>,
    pub epoch: Epoch,
    /// Every deadline that it has had as far as this log knows, by version.
    pub leases: BTreeMap<u64, Timestamp>,
    /// The same of all logs.
    pub granted: BTreeSet<(u64, Timestamp)>,
    pub is_of_lost_log: bool,
    /// This log knows nothing of it, or only that it is over.
    pub is_forgotten: bool,
    pub has_ever_ended: bool,
    /// The version of its binding, or the latest that its agent has confirmed.
    pub in_force: u64,
    pub ended_at: Option<Timestamp>,
    pub holds_its_id: bool,
    /// The host that started it.
    pub ran_on: Option<usize>,
}

impl Life {
    /// A restore or an adoption has brought it into this log.
    fn begin_again(&mut self, version: u64) {
        self.version = version;
        self.is_forgotten = false;
        self.ended_at = None;
        self.acknowledged = 0;
        self.in_force = 0;
        self.leases.clear();
    }

    /// The earliest end that its agent may rightly go by.
    pub fn earliest_deadline(&self) -> Timestamp {
        self.leases.range(self.in_force..).map(|(_, &deadline)| deadline).min().unwrap_or(Timestamp::MIN)
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.leases.values().last().copied().filter(|_| self.worker.is_some())
    }
}

/// All the records of one worker id.
#[derive(Default)]
pub struct Career {
    pub records: BTreeSet<Uid>,
    pub highest_epoch: Epoch,
    pub highest_warm_version: u64,
    pub is_registered: bool,
    pub is_lost: bool,
    pub is_retired: bool,
    pub is_unverified: bool,
}

impl History {
    pub fn apply(&mut self, event: &Event) {
        match event {
            &Event::Region(RegionChange::LeaderElected { term, .. }) => self.term = term,
            &Event::Region(RegionChange::EndedSandboxesDropped { ended_before }) => {
                let dropped = self
                    .sandboxes
                    .values_mut()
                    .filter(|life| life.ended_at.is_some_and(|at| at < ended_before));
                dropped.for_each(|life| life.holds_its_id = false);
            }
            Event::Pool(event) => match &event.change {
                PoolChange::ScaledOut { machines, .. } => self.asked_for.extend(machines.iter().cloned()),
                PoolChange::ScaledIn { machine, .. } => drop(self.scaled_in.insert(machine.clone())),
                _ => {}
            },
            Event::Operator(event) => match &event.change {
                OperatorChange::TokenRevoked { token } => drop(self.revoked.insert(token.clone())),
                OperatorChange::TenantDeleted { tenant } => {
                    self.deleted_since_loss.insert(tenant.clone());
                }
                _ => {}
            },
            Event::Worker(event) => self.apply_worker(event),
            Event::Sandbox(event) => self.apply_sandbox(event),
            _ => {}
        }
    }

    pub fn lose_the_log(&mut self) {
        self.term = 0;
        self.deleted_since_loss.clear();
        self.workers.values_mut().for_each(|career| career.is_registered = false);
        for life in self.sandboxes.values_mut() {
            life.is_of_lost_log = true;
            life.is_forgotten = true;
            life.holds_its_id = false;
            life.worker = None;
            life.acknowledged = 0;
        }
    }

    /// Goes on from what a restore has put in place.
    pub fn take_restored(&mut self, state: &State, unverified: &[WorkerId]) {
        self.workers.values_mut().for_each(|career| career.is_registered = false);
        for worker in &state.workers {
            let career = self.workers.entry(worker.id.clone()).or_default();
            career.is_registered = true;
            career.is_lost = worker.status.lost;
            career.is_retired = worker.status.state == WorkerState::Retired;
            career.is_unverified = unverified.contains(&worker.id);
        }
        for (uid, life) in self.sandboxes.iter_mut().filter(|(_, life)| life.is_of_lost_log) {
            let Some(sandbox) = state.sandboxes.iter().find(|sandbox| sandbox.uid == *uid) else {
                life.is_forgotten |= life.ended_at.is_none();
                continue;
            };
            life.key.id = sandbox.id.clone();
            if life.is_forgotten || life.ended_at.is_some() || life.worker != sandbox.status.worker {
                life.begin_again(sandbox.version);
                life.worker = sandbox.status.worker.clone();
                life.epoch = sandbox.status.epoch.unwrap_or_default();
                life.leases = life
                    .granted
                    .iter()
                    .copied()
                    .filter(|&(version, deadline)| {
                        version <= sandbox.version && Some(deadline) == sandbox.status.deadline
                    })
                    .collect();
            }
        }
    }

    pub fn has_granted(&self, uid: Uid, version: u64, deadline: Timestamp) -> bool {
        self.sandboxes.get(&uid).is_some_and(|life| life.granted.contains(&(version, deadline)))
    }

    fn apply_worker(&mut self, event: &WorkerEvent) {
        let career = self.workers.entry(event.worker.clone()).or_default();
        match event.change {
            WorkerChange::Registered { epoch, .. } => {
                career.records.insert(event.uid.plain());
                career.highest_epoch = career.highest_epoch.max(epoch);
                career.is_registered = true;
                career.is_lost = false;
                career.is_retired = false;
                career.is_unverified = false;
            }
            WorkerChange::EpochRaised { epoch } => career.highest_epoch = career.highest_epoch.max(epoch),
            WorkerChange::WarmShared { version, .. } => {
                career.highest_warm_version = career.highest_warm_version.max(version)
            }
            WorkerChange::Unverified {} => career.is_unverified = true,
            WorkerChange::Verified {} => career.is_unverified = false,
            WorkerChange::Lost {} => career.is_lost = true,
            WorkerChange::Ready {} => career.is_lost = false,
            WorkerChange::Retired {} => career.is_retired = true,
            WorkerChange::Cordoned { .. } | WorkerChange::Uncordoned { .. } => career.is_retired = false,
            WorkerChange::Deleted {} => career.is_registered = false,
            WorkerChange::StrayFound { ref stray, .. } => drop(self.strays.insert(stray.uid)),
            _ => {}
        }
    }

    fn apply_sandbox(&mut self, event: &SandboxEvent) {
        if let (SandboxChange::Claimed { .. }, Some(life)) =
            (&event.change, self.sandboxes.get_mut(&event.uid.plain()))
        {
            life.begin_again(event.version);
            life.key = event.key();
        } else if let SandboxChange::Claimed { spec, .. } = &event.change {
            let (version, acknowledged, worker, epoch, leases, in_force, ended_at, ran_on) =
                Default::default();
            let (key, claim, size) = (event.key(), spec.labels.get("claim").map(str::to_owned), spec.size());
            let holds_its_id = true;
            let life = Life {
                key,
                claim,
                owner: spec.labels.get("owner").map(str::to_owned),
                granted: BTreeSet::new(),
                is_of_lost_log: false,
                is_forgotten: false,
                has_ever_ended: false,
                size,
                version,
                acknowledged,
                worker,
                epoch,
                leases,
                in_force,
                ended_at,
                holds_its_id,
                ran_on,
            };
            self.sandboxes.insert(event.uid.plain(), life);
        }
        let Some(life) = self.sandboxes.get_mut(&event.uid.plain()) else { return };
        life.version = event.version;
        match event.change {
            SandboxChange::Bound { epoch, deadline, .. } => {
                life.worker = event.worker.clone();
                life.epoch = epoch;
                life.in_force = event.version;
                life.leases.insert(event.version, deadline);
            }
            SandboxChange::Started { confirmed, deadline, .. } => {
                life.in_force = confirmed;
                life.leases.extend(deadline.map(|deadline| (event.version, deadline)));
            }
            SandboxChange::Delayed { deadline }
            | SandboxChange::Renewed { deadline }
            | SandboxChange::Paused { deadline, .. }
            | SandboxChange::LeaseAdopted { deadline, .. }
            | SandboxChange::Resumed { deadline } => drop(life.leases.insert(event.version, deadline)),
            SandboxChange::LeaseConfirmed { confirmed, .. } => life.in_force = confirmed,
            SandboxChange::Requeued { .. } => life.worker = None,
            SandboxChange::Crashed(ref ending) | SandboxChange::Ended(ref ending) => {
                life.worker = None;
                life.ended_at = Some(ending.ended_at);
                life.holds_its_id = ending.reason != Reason::NoCapacity && !life.is_of_lost_log;
                life.has_ever_ended = true;
            }
            _ => {}
        }
        life.granted.extend(life.leases.get(&event.version).map(|&deadline| (event.version, deadline)));
    }

    pub fn is_bound_to(&self, uid: Uid, worker: &WorkerId) -> bool {
        self.sandboxes.get(&uid).is_some_and(|life| life.worker.as_ref() == Some(worker))
    }
}

/// What clients and operators have asked for, whether or not it was answered. It is what may end a sandbox early.
#[derive(Default)]
pub struct Wishes {
    pub released: BTreeSet<SandboxKey>,
    pub deleted: BTreeSet<WorkerId>,
    pub drained_by_force: BTreeSet<WorkerId>,
    pub epochs: BTreeMap<WorkerId, Epoch>,
    /// Ids that more than one agent has been started under.
    pub contested: BTreeSet<WorkerId>,
}

impl Wishes {
    pub fn note(&mut self, request: &Request) {
        match request {
            Request::Release(key) => drop(self.released.insert(key.clone())),
            Request::Operate(id, Operation::Delete { .. }) => drop(self.deleted.insert(id.clone())),
            Request::Operate(id, Operation::Drain { within: Some(_), .. }) => {
                self.drained_by_force.insert(id.clone());
            }
            Request::Operate(id, Operation::Update(update)) => {
                let highest = self.epochs.entry(id.clone()).or_default();
                *highest = update.epoch.unwrap_or_default().max(*highest);
            }
            _ => {}
        }
    }
}

pub fn target_of(order: &Order) -> Option<&Target> {
    match order {
        Order::Start { target, .. }
        | Order::Renew(target)
        | Order::Pause(target)
        | Order::Resume(target)
        | Order::Stop(target) => Some(target),
        _ => None,
    }
}
