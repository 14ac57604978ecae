//! A Planner owns one pool's queue of claims, its index of free room, its warm pools, and its machines.
//! The rules for claims are here, and those for machines in `scaling`.

mod algorithm;
mod fit_tree;
mod index;
mod mailbox;
mod members;
mod placement;
mod preemption;
mod queue;
mod sharing;
mod silence;
mod waiting;
mod warm;

use std::sync::Arc;

use actix::Addr;
use sandfleet_events::{
    GroupId, Labels, Owner, Plan, PoolChange, Resources, SandboxEvent, Timestamp, Uid, WarmShare, WarmStock,
    WorkerId, WorkerState,
};

pub(crate) use mailbox::PlannerActor;
pub(crate) use members::{Member, Members, Reservation};
pub(crate) use queue::{Queue, Waiting};
pub(crate) use sharing::within_room;
pub(crate) use warm::{WarmPools, suits};

use crate::journal::Reply;
use crate::sandbox::Request;
use crate::worker::{Liveness, WorkerActor};
use crate::{Receipt, Reported, SandboxRecord, WorkerRecord};

pub(crate) enum PlannerCommand {
    /// From the Region: a `SandboxClaimed` to record, unless the claim would overfill the queue.
    /// `is_named` says that the Region keeps the id reserved until it hears the outcome.
    Claim {
        event: Box<SandboxEvent>,
        is_named: bool,
        /// With no room now, it goes on to another region.
        spills: bool,
        reply: Reply<Receipt>,
    },
    Request(Uid, Request),
    /// From a Worker that no longer has the claim.
    Missed(Request),
    /// From the Region: a pending claim that the last leader left.
    Recovered(Box<SandboxRecord>),
    /// From a Worker: a claim that it could not take or start.
    Returned(Box<SandboxRecord>),
    /// After a restore, this sandbox was found running.
    Adopted(Uid, Reservation),
    /// This sandbox has left its worker.
    Freed(Uid),
    Joined {
        uid: Uid,
        address: Addr<WorkerActor>,
        availability: Availability,
        bound: Vec<(Uid, Reservation)>,
    },
    Update(Uid, Availability),
    Left(Uid),
    /// This worker has been silent for long enough to be lost.
    LongSilent(Uid),
    /// This sandbox's lease now ends at another time.
    Leased(Uid, Timestamp),
    /// From the Region: the pool has settings that the Planner has not seen.
    Configured,
    /// From the Region: so has the scheduler.
    Rescheduled,
    /// From the Region: templates ask for other warm sandboxes than before.
    WarmWanted,
    /// From a Worker: the warm sandboxes that it now keeps.
    WarmShared(Uid, Vec<WarmShare>),
    /// From a Worker: how many of those its agent has ready.
    WarmReady(Uid, WarmStock),
    Inventory(Reported, Reply<()>),
    ShowPlan(Reply<Arc<Plan>>),
    Roll(Reply<Arc<Plan>>),
    /// From a Worker or the Region: the `ScaledIn` that it has recorded.
    ScaledIn(PoolChange),
}

impl PlannerCommand {
    /// Whether the Region counts it among those that it has sent.
    fn is_counted(&self) -> bool {
        matches!(
            self,
            Self::Claim { .. }
                | Self::Request(..)
                | Self::Recovered(_)
                | Self::Joined { .. }
                | Self::Configured
                | Self::Rescheduled
                | Self::WarmWanted
                | Self::Inventory(..)
                | Self::ShowPlan(_)
                | Self::Roll(_)
        )
    }
}

/// What a Planner knows of a worker. It counts the worker's bindings itself.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Availability {
    pub id: WorkerId,
    pub group: Option<GroupId>,
    pub capacity: Resources,
    pub labels: Labels,
    pub takes_claims: bool,
    pub keeps_warm: bool,
    pub state: WorkerState,
    pub cordoned_by: Option<Owner>,
    /// It drains with a deadline.
    pub is_on_notice: bool,
    /// It has been set aside, and has started nothing since.
    pub fails_starts: bool,
    /// None before its first heartbeat.
    pub liveness: Option<Liveness>,
}

impl Availability {
    pub fn of(worker: &WorkerRecord) -> Self {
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
    fn may_be_offered(&self, claim: &SandboxRecord, required: &Labels) -> bool {
        self.takes_claims && self.labels.satisfy(required) && !claim.has_failed_on(&self.id)
    }

    /// A retired worker's silence says nothing of the network.
    fn counted_liveness(&self) -> Option<Liveness> {
        self.liveness.filter(|_| self.state != WorkerState::Retired)
    }
}
