//! A worker's logged state, and how events change it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound;
use std::sync::Arc;

use sandfleet_events::agent::{AgentProfile, RosterEntry, Target};
use sandfleet_events::{
    Binding, Epoch, Fields, Labels, Owner, Platform, PoolId, Reason, Resources, SandboxChange, SandboxEvent,
    SandboxKey, SandboxUid, Timestamp, WarmShare, Worker, WorkerChange, WorkerEvent, WorkerId, WorkerState,
    WorkerStatus, WorkerUid,
};
use serde::{Deserialize, Serialize};

use super::lease::Lease;
use crate::limits::MAX_VERSION;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub(crate) id: WorkerId,
    pub(crate) uid: WorkerUid,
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
    pub(crate) bindings: BTreeMap<SandboxUid, Allocation>,
    pub(crate) allocated: Resources,
    /// Sandboxes that hold no room, but that the agent may still be running.
    pub(crate) stopping: BTreeMap<SandboxUid, Target>,
    /// The agent has not said what it holds since a restore, so the worker is left alone.
    pub(crate) is_unverified: bool,
    /// Sandboxes that the restored backup lacks. They keep their room until they end by themselves.
    pub(crate) spared: BTreeMap<SandboxUid, RosterEntry>,
    #[serde(default)]
    pub(crate) warm: WarmState,
}

/// The warm sandboxes that a worker is to keep.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WarmState {
    pub version: u64,
    pub shares: Vec<WarmShare>,
    /// The worker has had a share, and its agent has not said since that it holds none.
    pub may_be_held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Liveness {
    Ready,
    NotReady,
    Lost,
}

/// The worker's side of a binding: the room that one sandbox takes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub key: SandboxKey,
    pub epoch: Epoch,
    pub size: Resources,
    pub lease: Lease,
    /// The sandbox starts from an image or a checkpoint, so a failure to start may be no fault of the worker's.
    pub is_pinned: bool,
}

impl Allocation {
    pub fn target(&self, uid: SandboxUid) -> Target {
        Fields::<Target> {
            id: self.key.id.clone(),
            uid: uid.plain(),
            version: self.lease.ordered,
            epoch: self.epoch,
            deadline: self.lease.deadline,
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
            warm: WarmState::default(),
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
            WorkerChange::Reinstated {} => {
                self.set_aside_until = None;
                self.failed_starts = 0;
            }
            WorkerChange::WarmShared { version, shares } => {
                let may_be_held = self.warm.may_be_held || !shares.is_empty();
                self.warm = WarmState { version: *version, shares: shares.clone(), may_be_held };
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
                self.stopping.insert(uid.into(), target);
            }
            WorkerChange::StraySpared { stray } => drop(self.spared.insert(stray.uid.into(), stray.clone())),
            WorkerChange::Unverified {} => self.is_unverified = true,
            WorkerChange::Verified {} => self.is_unverified = false,
            WorkerChange::StopsSettled { uids } => {
                for uid in uids {
                    self.stopping.remove(uid);
                    self.spared.remove(uid);
                }
                free_if_empty(&mut self.stopping);
            }
            &WorkerChange::Deleting { reason } => self.deleting = Some(reason),
            // Whoever keeps the record handles its beginning and its end.
            WorkerChange::Registered { .. } | WorkerChange::Deleted {} => {}
        }
    }

    fn enter(&mut self, state: WorkerState, drain_deadline: Option<Timestamp>) {
        self.state = state;
        self.cordoned_by = None;
        self.drain_deadline = drain_deadline;
        self.version += 1;
    }

    /// Folds an event about a sandbox on this worker. The Sandbox folds the very same event.
    pub(crate) fn apply_sandbox(&mut self, event: &SandboxEvent) {
        match &event.change {
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Strained { .. } => {}
            &SandboxChange::Bound { epoch, size, deadline, is_pinned, is_restore, .. } => {
                if let Entry::Vacant(entry) = self.bindings.entry(event.uid) {
                    let lease = Lease::granted(deadline, event.version, is_restore);
                    entry.insert(Allocation { key: event.key(), epoch, size, lease, is_pinned });
                    self.spared.remove(&event.uid);
                    // The order to restore it also ends any copy of an earlier binding.
                    self.stopping.remove(&event.uid);
                    self.allocated = self.allocated + size;
                }
            }
            SandboxChange::Started { .. } => {
                if let Some(allocation) = self.bindings.get_mut(&event.uid) {
                    allocation.lease.apply(event);
                    self.failed_starts = 0;
                    self.times_set_aside = 0;
                }
            }
            SandboxChange::Delayed { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::Paused { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::SaveStarted { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::LeaseConfirmed { .. } => {
                if let Some(allocation) = self.bindings.get_mut(&event.uid) {
                    allocation.lease.apply(event);
                }
            }
            &SandboxChange::Requeued { is_untried, needs_stop, .. } => {
                self.unbind(event, !is_untried, needs_stop)
            }
            SandboxChange::Hibernated { .. } | SandboxChange::Departed { .. } => {
                self.unbind(event, false, true)
            }
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
                self.unbind(event, ending.reason == Reason::StartFailed, ending.needs_stop);
            }
        }
    }

    fn unbind(&mut self, event: &SandboxEvent, has_start_failed: bool, needs_stop: bool) {
        let Some(allocation) = self.bindings.remove(&event.uid) else { return };
        free_if_empty(&mut self.bindings);
        self.allocated = self.allocated - allocation.size;
        // Otherwise one tenant's broken image would set every worker aside.
        if has_start_failed && !allocation.is_pinned {
            self.failed_starts = self.failed_starts.saturating_add(1);
        }
        if needs_stop && allocation.epoch == self.epoch {
            self.stopping.insert(
                event.uid,
                Fields::<Target> {
                    version: event.version,
                    deadline: allocation.lease.latest_deadline,
                    ..allocation.target(event.uid).into()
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

    pub(crate) fn takes_claims(&self) -> bool {
        self.state == WorkerState::Active
            && self.liveness == Liveness::Ready
            && self.set_aside_until.is_none()
            && self.deleting.is_none()
            && !self.is_unverified
    }

    /// What selectors see: the agent's labels and the operator's, which win.
    pub(crate) fn all_labels(&self) -> Labels {
        self.agent
            .as_ref()
            .map_or_else(|| self.labels.clone(), |agent| agent.labels.overlaid_with(&self.labels))
    }

    /// Whether [`Self::all_labels`] satisfy `required`, without copying them.
    pub(crate) fn has_labels(&self, required: &Labels) -> bool {
        let own = |key| self.labels.get(key).or_else(|| self.agent.as_ref()?.labels.get(key));
        required.iter().all(|(key, value)| own(key) == Some(value))
    }

    /// None if its agent knows nothing of checkpoints.
    pub(crate) fn platforms(&self) -> Option<&Arc<[Platform]>> {
        self.agent.as_ref()?.platforms.as_ref()
    }

    pub(crate) fn keeps_warm(&self) -> bool {
        self.takes_claims() && self.agent.as_ref().is_some_and(|agent| agent.keeps_warm)
    }

    /// Whether its agent has not reported since a restore, and still may.
    pub(crate) fn is_awaited(&self) -> bool {
        self.is_unverified && self.liveness != Liveness::Lost
    }

    /// Whether its agent is expected to bring sandboxes that the log lacks.
    pub(crate) fn may_tell_of_more(&self) -> bool {
        self.liveness == Liveness::Ready && (self.is_unverified || self.spared.values().any(is_adoptable))
    }

    /// The worker as replies show it.
    pub fn show(&self) -> Worker {
        let agent = self.agent.as_deref();
        Fields::<Worker> {
            id: self.id.clone(),
            uid: self.uid.plain(),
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
                message: None,
                warning: None,
            }
            .into(),
        }
        .into()
    }

    /// The worker's bindings, in the order of their uids.
    pub(crate) fn bindings_after(&self, after: Option<SandboxUid>) -> impl Iterator<Item = Binding> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.bindings.range((start, Bound::Unbounded)).map(|(&uid, allocation)| {
            Fields::<Binding> {
                id: allocation.key.id.clone(),
                uid: uid.plain(),
                tenant: allocation.key.tenant.clone(),
                epoch: allocation.epoch,
                state: allocation.lease.state(),
                deadline: allocation.lease.deadline,
                cpu_millis: allocation.size.cpu_millis,
                memory_mib: allocation.size.memory_mib,
            }
            .into()
        })
    }
}

/// An emptied map keeps its last node, and each such node would keep a page of the allocator that a burst has left.
fn free_if_empty<V>(map: &mut BTreeMap<SandboxUid, V>) {
    if map.is_empty() {
        *map = BTreeMap::new();
    }
}

/// An agent that says less of a sandbox leaves it spared until it ends.
pub(crate) fn is_adoptable(entry: &RosterEntry) -> bool {
    entry.size.is_some() && entry.deadline.is_some() && entry.version < MAX_VERSION / 2
}
