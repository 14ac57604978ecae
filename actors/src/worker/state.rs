//! A worker's logged state, and how events change it.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use sandfleet_events::agent::{AgentProfile, RosterEntry, Target};
use sandfleet_events::{
    Binding, Epoch, Fields, Labels, Owner, PoolId, Reason, Resources, SandboxChange, SandboxEvent,
    SandboxKey, SandboxState, Timestamp, Uid, WarmShare, Worker, WorkerChange, WorkerEvent, WorkerId,
    WorkerState, WorkerStatus,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub(crate) id: WorkerId,
    pub(crate) uid: Uid,
    pub(crate) pool: PoolId,
    pub(crate) version: u64,
    pub(crate) epoch: Epoch,
    pub(crate) observed_epoch: Epoch,
    pub(crate) labels: Labels,
    /// None until its first heartbeat.
    pub(crate) agent: Option<Arc<AgentProfile>>,
    pub(crate) state: WorkerState,
    pub(crate) cordoned_by: Option<Owner>,
    pub(crate) is_tombstoned: bool,
    pub(crate) liveness: Liveness,
    pub(crate) drain_deadline: Option<Timestamp>,
    pub(crate) deleting: Option<Reason>,
    pub(crate) set_aside_until: Option<Timestamp>,
    /// Both count since the last start that worked.
    pub(crate) failed_starts: u32,
    pub(crate) times_set_aside: u32,
    pub(crate) bindings: BTreeMap<Uid, Hold>,
    pub(crate) allocated: Resources,
    /// Sandboxes that hold no room, but that the agent may still be running.
    pub(crate) stopping: BTreeMap<Uid, Target>,
    /// Its agent has not said what it holds since a restore, so it is left alone.
    pub(crate) is_unverified: bool,
    /// Sandboxes that the restored backup lacks. They keep their room until they end by themselves.
    pub(crate) spared: BTreeMap<Uid, RosterEntry>,
    #[serde(default)]
    pub(crate) warm: Warmth,
}

/// The warm sandboxes that a worker is to keep.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Warmth {
    pub version: u64,
    pub shares: Vec<WarmShare>,
    /// It has had a share, and its agent has not said since that it holds none.
    pub may_be_held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Liveness {
    Ready,
    NotReady,
    Lost,
}

/// The worker's side of a binding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub key: SandboxKey,
    pub epoch: Epoch,
    pub size: Resources,
    pub deadline: Timestamp,
    /// The latest deadline that the agent may have, since it may not have heard of a shortening.
    pub latest_deadline: Timestamp,
    /// The version that set `deadline`.
    pub ordered: u64,
    /// The highest version that the agent has echoed. None until it reports the start.
    pub confirmed: Option<u64>,
    pub motion: Motion,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_pinned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Motion {
    Free,
    Paused,
    /// Until the agent confirms, every order is a `resume`, so that a renewal cannot take its place.
    Resuming,
}

impl Hold {
    fn set_deadline(&mut self, deadline: Timestamp, version: u64) {
        (self.deadline, self.latest_deadline, self.ordered) =
            (deadline, deadline.max(self.latest_deadline), version);
    }

    pub fn target(&self, uid: Uid) -> Target {
        Fields::<Target> {
            id: self.key.id.clone(),
            uid,
            version: self.ordered,
            epoch: self.epoch,
            deadline: self.deadline,
        }
        .into()
    }
}

impl WorkerRecord {
    /// The record that a `WorkerRegistered` event begins.
    pub(crate) fn registered(event: &WorkerEvent) -> Option<Self> {
        let WorkerChange::Registered { epoch, labels } = &event.change else { return None };
        Some(Self {
            id: event.worker.clone(),
            uid: event.uid,
            pool: event.pool.clone(),
            version: 1,
            epoch: *epoch,
            observed_epoch: *epoch,
            labels: labels.clone(),
            agent: None,
            state: WorkerState::Active,
            cordoned_by: None,
            is_tombstoned: false,
            liveness: Liveness::NotReady,
            drain_deadline: None,
            deleting: None,
            set_aside_until: None,
            failed_starts: 0,
            times_set_aside: 0,
            bindings: BTreeMap::new(),
            allocated: Resources::default(),
            stopping: BTreeMap::new(),
            is_unverified: false,
            spared: BTreeMap::new(),
            warm: Warmth::default(),
        })
    }

    pub(crate) fn apply(&mut self, change: &WorkerChange) {
        match change {
            WorkerChange::Described { agent } => self.agent = Some(Arc::clone(agent)),
            WorkerChange::Ready {} => self.liveness = Liveness::Ready,
            WorkerChange::NotReady {} => self.liveness = Liveness::NotReady,
            WorkerChange::Lost {} => self.liveness = Liveness::Lost,
            WorkerChange::Relabelled { labels } => {
                self.labels = labels.clone();
                self.version += 1;
            }
            &WorkerChange::EpochRaised { epoch } => {
                self.epoch = epoch;
                // The epoch order stops them all.
                self.stopping.clear();
                self.spared.clear();
                self.version += 1;
            }
            &WorkerChange::EpochObserved { epoch } => self.observed_epoch = epoch,
            &WorkerChange::Cordoned { by, .. } => {
                self.enter(WorkerState::Cordoned, None);
                self.cordoned_by = Some(by);
            }
            WorkerChange::Uncordoned { .. } => self.enter(WorkerState::Active, None),
            &WorkerChange::Draining { deadline } => self.enter(WorkerState::Draining, deadline),
            WorkerChange::Retired {} => self.enter(WorkerState::Retired, None),
            WorkerChange::Tombstoned {} => self.is_tombstoned = true,
            &WorkerChange::SetAside { until } => {
                self.set_aside_until = Some(until);
                self.times_set_aside = self.times_set_aside.saturating_add(1);
            }
            WorkerChange::Reinstated {} => (self.set_aside_until, self.failed_starts) = (None, 0),
            WorkerChange::WarmShared { version, shares } => {
                let may_be_held = self.warm.may_be_held || !shares.is_empty();
                self.warm = Warmth { version: *version, shares: shares.clone(), may_be_held };
            }
            WorkerChange::WarmCleared {} => self.warm.may_be_held = false,
            WorkerChange::StrayFound { stray, give_up_at } => {
                let (uid, version) = (stray.uid, stray.version.saturating_add(1));
                let target = Fields::<Target> {
                    id: stray.id.clone(),
                    uid,
                    version,
                    epoch: self.epoch,
                    deadline: *give_up_at,
                }
                .into();
                self.stopping.insert(uid, target);
            }
            WorkerChange::StraySpared { stray } => drop(self.spared.insert(stray.uid, stray.clone())),
            WorkerChange::Unverified {} => self.is_unverified = true,
            WorkerChange::Verified {} => self.is_unverified = false,
            WorkerChange::StopsSettled { uids } => {
                for uid in uids {
                    self.stopping.remove(uid);
                    self.spared.remove(uid);
                }
            }
            &WorkerChange::Deleting { reason } => self.deleting = Some(reason),
            // Whoever keeps the record handles its beginning and its end.
            _ => {}
        }
    }

    fn enter(&mut self, state: WorkerState, drain_deadline: Option<Timestamp>) {
        (self.state, self.cordoned_by, self.drain_deadline) = (state, None, drain_deadline);
        self.version += 1;
    }

    /// Folds an event about a sandbox on this worker. The Sandbox folds the very same event.
    pub(crate) fn apply_sandbox(&mut self, event: &SandboxEvent) {
        match (&event.change, self.bindings.get_mut(&event.uid)) {
            (&SandboxChange::Bound { epoch, size, deadline, is_pinned, .. }, None) => {
                let hold = Hold {
                    key: event.key(),
                    epoch,
                    size,
                    deadline,
                    latest_deadline: deadline,
                    ordered: event.version,
                    confirmed: None,
                    motion: Motion::Free,
                    is_pinned,
                };
                self.bindings.insert(event.uid, hold);
                self.spared.remove(&event.uid);
                self.allocated = self.allocated + size;
            }
            (&SandboxChange::Started { confirmed, deadline }, Some(hold)) => {
                hold.confirmed = Some(confirmed);
                if let Some(deadline) = deadline {
                    hold.set_deadline(deadline, event.version);
                }
                (self.failed_starts, self.times_set_aside) = (0, 0);
            }
            (&(SandboxChange::Delayed { deadline } | SandboxChange::Renewed { deadline }), Some(hold)) => {
                hold.set_deadline(deadline, event.version)
            }
            (&SandboxChange::Paused { deadline }, Some(hold)) => {
                hold.set_deadline(deadline, event.version);
                hold.motion = Motion::Paused;
            }
            (&SandboxChange::Resumed { deadline }, Some(hold)) => {
                hold.set_deadline(deadline, event.version);
                hold.motion = Motion::Resuming;
            }
            (&SandboxChange::LeaseAdopted { deadline, is_paused }, Some(hold)) => {
                hold.set_deadline(deadline, event.version);
                hold.motion = if is_paused { Motion::Paused } else { Motion::Free };
                hold.confirmed.get_or_insert(0);
            }
            (&SandboxChange::LeaseConfirmed { confirmed }, Some(hold)) => {
                hold.confirmed = Some(confirmed);
                if hold.motion == Motion::Resuming && confirmed == hold.ordered {
                    hold.motion = Motion::Free;
                }
            }
            (&SandboxChange::Requeued { is_untried, .. }, Some(_)) => self.unbind(
                event,
                if is_untried { Reason::WorkerRestarted } else { Reason::StartFailed },
                false,
            ),
            (SandboxChange::Crashed(ending) | SandboxChange::Ended(ending), Some(_)) => {
                self.unbind(event, ending.reason, ending.needs_stop);
            }
            _ => {}
        }
    }

    fn unbind(&mut self, event: &SandboxEvent, reason: Reason, needs_stop: bool) {
        let Some(hold) = self.bindings.remove(&event.uid) else { return };
        self.allocated = self.allocated - hold.size;
        // Otherwise one tenant's broken image would set every worker aside.
        if reason == Reason::StartFailed && !hold.is_pinned {
            self.failed_starts = self.failed_starts.saturating_add(1);
        }
        if needs_stop && hold.epoch == self.epoch {
            self.stopping.insert(
                event.uid,
                Fields::<Target> {
                    version: event.version,
                    deadline: hold.latest_deadline,
                    ..hold.target(event.uid).into()
                }
                .into(),
            );
        }
    }

    /// What its agent last reported, less what spared sandboxes take. Admission goes by it.
    pub(crate) fn capacity(&self) -> Resources {
        let reported = self.agent.as_ref().map(|agent| agent.capacity).unwrap_or_default();
        self.spared.values().filter_map(|entry| entry.size).fold(reported, |left, size| left - size)
    }

    /// The worker as replies show it.
    pub fn show(&self) -> Worker {
        let agent = self.agent.as_deref();
        Fields::<Worker> {
            id: self.id.clone(),
            uid: self.uid,
            version: self.version,
            pool: self.pool.clone(),
            group: agent.and_then(|agent| agent.group.clone()),
            epoch: self.epoch,
            labels: self.labels.clone(),
            status: Fields::<WorkerStatus> {
                state: self.state,
                cordoned_by: self.cordoned_by,
                ready: self.liveness == Liveness::Ready,
                lost: self.liveness == Liveness::Lost,
                observed_epoch: self.observed_epoch,
                sandboxes: self.allocated.slots,
                warm: WarmShare::room(&self.warm.shares).slots,
                // An agent that restarts smaller ends no sandbox. Its capacity falls as they leave.
                capacity: self.capacity().at_least(self.allocated),
                allocated: self.allocated,
                labels: agent.map(|agent| agent.labels.clone()).unwrap_or_default(),
                instance: agent.map(|agent| agent.instance.clone()),
                drain_deadline: self.drain_deadline,
                set_aside_until: self.set_aside_until,
                warning: None,
            }
            .into(),
        }
        .into()
    }

    /// Its bindings in the order of their uids.
    pub(crate) fn bindings_after(&self, after: Option<Uid>) -> impl Iterator<Item = Binding> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.bindings.range((start, Bound::Unbounded)).map(|(&uid, hold)| {
            Fields::<Binding> {
                id: hold.key.id.clone(),
                uid,
                tenant: hold.key.tenant.clone(),
                epoch: hold.epoch,
                state: match (hold.confirmed, hold.motion) {
                    (None, _) => SandboxState::Starting,
                    (_, Motion::Paused) => SandboxState::Paused,
                    _ => SandboxState::Running,
                },
                deadline: hold.deadline,
                cpu_millis: hold.size.cpu_millis,
                memory_mib: hold.size.memory_mib,
            }
            .into()
        })
    }
}
