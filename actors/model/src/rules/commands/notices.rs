//! What the actors tell each other of their state.

use sandfleet_events::agent::{Finished, Origin, RosterEntry};
use sandfleet_events::{
    GroupId, Labels, Owner, PoolId, Resources, RevocationProof, SandboxEvent, SandboxUid, Timestamp,
    WorkerId, WorkerState, WorkerUid,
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
    pub state: WorkerState,
    pub cordoned_by: Option<Owner>,
    /// The worker drains with a deadline.
    pub is_on_notice: bool,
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
            state: worker.state,
            cordoned_by: worker.cordoned_by,
            is_on_notice: worker.drain_deadline.is_some(),
            fails_starts: worker.times_set_aside > 0,
            liveness: worker.agent.is_some().then_some(worker.liveness),
        }
    }

    /// Room aside. `required` are the claim's labels, which a caller that asks many workers makes once.
    pub(crate) fn may_be_offered(&self, claim: &SandboxRecord, required: &Labels) -> bool {
        self.takes_claims && self.labels.satisfy(required) && !claim.has_failed_on(&self.id)
    }

    /// A retired worker's silence says nothing of the network.
    pub(crate) fn counted_liveness(&self) -> Option<Liveness> {
        self.liveness.filter(|_| self.state != WorkerState::Retired)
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
}

impl Reservation {
    pub fn of(claim: &SandboxRecord, worker: WorkerUid, deadline: Timestamp) -> Self {
        Self { worker, size: claim.spec.size(), deadline, priority: claim.spec.priority, preempted_by: None }
    }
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
