//! A Planner owns one pool's queue of claims and its index of free room.

mod fit_tree;
mod index;
mod mailbox;
mod placement;
mod queue;
mod silence;

use actix::Addr;
use sandfleet_events::{Labels, Resources, SandboxEvent, Uid, WorkerId, WorkerState};

pub(crate) use mailbox::PlannerActor;

use crate::journal::Reply;
use crate::sandbox::Request;
use crate::worker::{Liveness, WorkerActor};
use crate::{Receipt, SandboxRecord, WorkerRecord};

pub(crate) enum PlannerCommand {
    /// From the Region: a `SandboxClaimed` to record, unless the claim would overfill the queue.
    /// `is_named` says that the Region keeps the id reserved until it hears the outcome.
    Claim {
        event: Box<SandboxEvent>,
        is_named: bool,
        reply: Reply<Receipt>,
    },
    Request(Uid, Request),
    /// From a Worker that no longer has the claim.
    Missed(Request),
    /// From the Region: a pending claim that the last leader left.
    Recovered(Box<SandboxRecord>),
    /// From a Worker: a claim that it could not take or start.
    Returned(Box<SandboxRecord>),
    /// This sandbox has left its worker.
    Freed(Uid),
    Joined {
        uid: Uid,
        address: Addr<WorkerActor>,
        availability: Availability,
        bound: Vec<(Uid, Resources)>,
    },
    Update(Uid, Availability),
    Left(Uid),
    /// This worker has been silent for long enough to be lost.
    LongSilent(Uid),
}

impl PlannerCommand {
    fn is_from_region(&self) -> bool {
        matches!(self, Self::Claim { .. } | Self::Request(..) | Self::Recovered(_) | Self::Joined { .. })
    }
}

/// What a Planner knows of a worker. It counts the worker's bindings itself.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Availability {
    pub id: WorkerId,
    pub capacity: Resources,
    pub labels: Labels,
    pub takes_claims: bool,
    /// None where silence says nothing of the network: before its first heartbeat, and once it has retired.
    pub liveness: Option<Liveness>,
}

impl Availability {
    pub fn of(worker: &WorkerRecord) -> Self {
        Self {
            id: worker.id.clone(),
            capacity: worker.capacity(),
            labels: worker.all_labels(),
            takes_claims: worker.takes_claims(),
            liveness: (worker.agent.is_some() && worker.state != WorkerState::Retired)
                .then_some(worker.liveness),
        }
    }
}
