//! What the actors tell each other of their state.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{DRAINING_LABEL, Finished, Origin, RosterEntry};
use sandfleet_events::{
    Driver, GroupId, Labels, Owner, Platform, PoolId, Resources, RevocationProof, SandboxEvent, SandboxUid,
    TenantId, Timestamp, WorkerId, WorkerState, WorkerUid,
};

use crate::records::sandbox::SandboxRecord;
use crate::records::worker::{Liveness, WorkerRecord};

/// What a Planner knows of a worker. It counts the worker's bindings itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Availability {
    pub id: WorkerId,
    pub group: Option<GroupId>,
    pub capacity: Resources,
    pub labels: Labels,
    pub takes_claims: bool,
    pub keeps_warm: bool,
    /// None if its agent knows nothing of checkpoints.
    pub platforms: Option<Arc<[Platform]>>,
    pub state: WorkerState,
    pub cordoned_by: Option<Owner>,
    pub drain_deadline: Option<Timestamp>,
    /// The worker has been set aside, and has started nothing since.
    pub fails_starts: bool,
    /// None before its first heartbeat.
    pub(crate) liveness: Option<Liveness>,
}

impl Availability {
    pub(crate) fn of(worker: &WorkerRecord) -> Self {
        Self {
            id: worker.id.clone(),
            group: worker.agent.as_ref().and_then(|agent| agent.group.clone()),
            capacity: worker.capacity(),
            labels: worker.all_labels(),
            takes_claims: worker.takes_claims(),
            keeps_warm: worker.keeps_warm(),
            platforms: worker.platforms().cloned(),
            state: worker.state,
            cordoned_by: worker.cordoned_by,
            drain_deadline: worker.drain_deadline,
            fails_starts: worker.times_set_aside > 0,
            liveness: worker.agent.is_some().then_some(worker.liveness),
        }
    }

    /// Room aside. `required` are the claim's labels, which a caller that asks many workers makes once.
    pub(crate) fn may_be_offered(&self, claim: &SandboxRecord, required: &Labels) -> bool {
        self.takes_claims && self.labels.satisfy(required) && self.may_start(claim)
    }

    /// What labels cannot say: the worker has not failed to start the claim, and can restore its checkpoint.
    pub(crate) fn may_start(&self, claim: &SandboxRecord) -> bool {
        !claim.has_failed_on(&self.id) && claim.suits(self.platforms.as_deref())
    }

    pub(crate) fn is_agent_stopping(&self) -> bool {
        self.labels.get(DRAINING_LABEL) == Some("true")
    }

    pub(crate) fn is_drain_urgent(&self, now: Timestamp) -> bool {
        is_urgent(self.is_agent_stopping(), self.drain_deadline, now)
    }

    pub(crate) fn is_heard(&self) -> bool {
        self.liveness == Some(Liveness::Ready)
    }

    /// The silence of a retired worker, or of one whose agent said that it would stop, says nothing of the network.
    pub(crate) fn counted_liveness(&self) -> Option<Liveness> {
        self.liveness.filter(|_| self.state != WorkerState::Retired && !self.is_agent_stopping())
    }
}

#[derive(Clone, Copy)]
pub struct Reservation {
    pub worker: WorkerUid,
    pub size: Resources,
    pub deadline: Timestamp,
    pub priority: u32,
    /// The claim that it is about to make room for.
    pub preempted_by: Option<SandboxUid>,
    /// The sandbox is paused and saved, and gives its room to any claim.
    pub is_saved: bool,
    /// Its claim allows moves.
    pub may_move: bool,
    /// None if its worker chooses.
    pub driver: Option<Driver>,
}

impl Reservation {
    pub fn of(claim: &SandboxRecord, worker: WorkerUid, deadline: Timestamp) -> Self {
        Self {
            worker,
            size: claim.spec.size(),
            deadline,
            priority: claim.spec.priority,
            preempted_by: None,
            is_saved: claim.can_hibernate(),
            may_move: claim.spec.movable,
            driver: claim.spec.pin.as_ref().and_then(|pin| pin.driver),
        }
    }
}

/// A claim that takes a sandbox's room.
pub struct Preemptor {
    pub uid: SandboxUid,
    pub tenant: TenantId,
    pub priority: u32,
}

/// Each text is the reason for the log. One that no longer applies is ignored.
#[derive(Debug)]
pub enum Directive {
    Cordon(String),
    Uncordon(String),
    ScaleIn(String),
    /// The worker's machine no longer exists.
    Forget,
}

/// With a drain's deadline this near, a move waits no longer for a sandbox's connections to close.
const URGENT_WITHIN: Duration = Duration::from_mins(3);

fn is_urgent(is_agent_stopping: bool, deadline: Option<Timestamp>, now: Timestamp) -> bool {
    is_agent_stopping || deadline.is_some_and(|deadline| deadline <= now + URGENT_WITHIN)
}

/// What a draining Worker tells its Sandboxes.
#[derive(Debug, PartialEq)]
pub struct Drain {
    pub deadline: Option<Timestamp>,
    /// From then on, a sandbox leaves even if no worker has room for it.
    pub evacuate_at: Timestamp,
    /// The deadline is when its agent stops, which it may yet not do. So only the agent ends a sandbox for it.
    pub is_agents_own: bool,
}

impl Drain {
    pub(crate) fn is_urgent(&self, now: Timestamp) -> bool {
        is_urgent(self.is_agents_own, self.deadline, now)
    }
}

pub struct Adoption {
    pub claim: SandboxRecord,
    /// Yet to be recorded. None for a claim that the backup has.
    pub claimed: Option<SandboxEvent>,
    pub entry: RosterEntry,
}

pub struct Findings {
    pub worker: WorkerId,
    pub pool: PoolId,
    /// Spared sandboxes.
    pub found: Vec<(RosterEntry, Option<Origin>)>,
    pub finished: Vec<Finished>,
    pub revocations: Vec<RevocationProof>,
}

/// A machine that can never be given work again, and so may be scaled in.
pub struct Retirement {
    pub machine: WorkerId,
    /// None if it has no worker.
    pub uid: Option<WorkerUid>,
    pub reason: String,
}
