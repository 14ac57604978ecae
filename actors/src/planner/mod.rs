//! A Planner owns one pool's queue of claims and its index of free room.

mod fit_tree;
mod index;
mod mailbox;
mod placement;
mod queue;
mod silence;

use actix::Addr;
use sandfleet_events::{Labels, Resources, SandboxEvent, Uid, WorkerId};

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
    /// A pending claim: one that a Worker could not take or start, or one left by the last leader.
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

/// What a Planner knows of a worker. It counts the worker's bindings itself.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Availability {
    pub id: WorkerId,
    pub capacity: Resources,
    pub labels: Labels,
    pub takes_claims: bool,
    /// None until its first heartbeat.
    pub liveness: Option<Liveness>,
}

impl Availability {
    pub fn of(worker: &WorkerRecord) -> Self {
        Self {
            id: worker.id.clone(),
            capacity: worker.capacity(),
            labels: worker.all_labels(),
            takes_claims: worker.takes_claims(),
            liveness: worker.agent.is_some().then_some(worker.liveness),
        }
    }
}
