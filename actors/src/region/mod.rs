//! The Region owns the settings, tenants, tokens and templates, and which ids are taken. It spawns the other actors, and routes to them.

mod claims;
mod controls;
mod findings;
mod held;
mod keys;
mod mailbox;
mod pools;
mod quotas;
mod recovery;
mod roll_call;
mod templates;
mod workers;

use std::sync::Arc;

use sandfleet_events::{
    ApiError, NewWorker, Plan, PoolId, SandboxKey, TenantId, ValidClaim, Worker, WorkerId,
};
use tokio::sync::OwnedSemaphorePermit;

#[cfg(test)]
pub(crate) use claims::claimed_event;
pub use controls::Control;
pub(crate) use findings::Findings;
pub(crate) use mailbox::RegionActor;
pub use pools::Changes;
pub(crate) use quotas::{Uncommitted, check_limits};

use crate::journal::Reply;
use crate::sandbox::Request;
use crate::worker::{Operation, Signal};
use crate::{Receipt, Reported, SandboxRecord};

pub(crate) enum RegionCommand {
    Claim {
        tenant: TenantId,
        claim: Box<ValidClaim>,
        reply: Reply<Receipt>,
    },
    /// From a Planner: the claim under this id is committed or refused.
    Settled(SandboxKey),
    Request(Request),
    Register {
        worker: NewWorker,
        reply: Reply<Worker>,
    },
    Operate {
        worker: WorkerId,
        operation: Operation,
        reply: Reply<Worker>,
    },
    Signal {
        worker: WorkerId,
        signal: Signal,
        pass: OwnedSemaphorePermit,
    },
    /// From a Worker: what its agent knows of the time before a restore.
    Found(Box<Findings>),
    /// From a Worker: it has recorded the adoption under this id, or gives a held claim back.
    Adopted {
        key: SandboxKey,
        unadopted: Option<Box<SandboxRecord>>,
    },
    /// From a Worker: its record is gone.
    Deleted(WorkerId),
    /// From a Worker: it has recorded its `ScaledIn`.
    Tombstoned(WorkerId),
    /// From a Planner: scale this machine in, unless its worker has registered since.
    ScaleInUnregistered {
        pool: PoolId,
        machine: WorkerId,
        reason: String,
    },
    Configure {
        pool: PoolId,
        changes: Changes,
        cas: Option<u64>,
        reply: Reply<()>,
    },
    Control(Box<Control>, Reply<()>),
    ChangeKeys(crate::KeyChange, Reply<()>),
    /// From itself: revocations that an agent has proved are committed.
    TokensRevoked,
    /// From itself: the last control is committed.
    NextControl,
    /// From itself: a change to this pool's settings is committed.
    Configured(PoolId),
    Inventory {
        pool: PoolId,
        reported: Reported,
        reply: Reply<()>,
    },
    ShowPlan {
        pool: PoolId,
        reply: Reply<Arc<Plan>>,
    },
    Roll {
        pool: PoolId,
        reply: Reply<Arc<Plan>>,
    },
    /// From a Planner: after this many commands from the Region, it has no worker and no claim.
    Idle {
        pool: PoolId,
        commands: u64,
    },
}

pub(crate) fn no_such_sandbox(key: &SandboxKey) -> ApiError {
    ApiError::not_found(format!(
        "there is no sandbox {key}: check the id and the tenant. Or it is in another region, or ended a while ago"
    ))
}

pub(crate) fn no_such_pool(id: &PoolId) -> ApiError {
    ApiError::not_found(format!("there is no pool {id}: list the pools to see their names"))
}

pub(crate) fn scaled_in(id: &WorkerId) -> ApiError {
    ApiError::conflict(format!("machine {id} has been scaled in, which is final: use another id"))
}

pub(crate) fn no_such_worker(id: &WorkerId) -> ApiError {
    ApiError::not_found(format!("there is no worker {id}: list the workers to see their ids"))
}
