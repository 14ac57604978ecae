//! The Region owns which ids each tenant has. It spawns the other actors, and routes to them.

mod claims;
mod mailbox;
mod recovery;
mod workers;

use sandfleet_events::{ApiError, NewWorker, PoolId, SandboxKey, TenantId, ValidClaim, Worker, WorkerId};
use tokio::sync::OwnedSemaphorePermit;

#[cfg(test)]
pub(crate) use claims::claimed_event;
pub(crate) use mailbox::RegionActor;

use crate::Receipt;
use crate::journal::Reply;
use crate::sandbox::Request;
use crate::worker::{Operation, Signal};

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
    /// From a Worker: its record is gone.
    Deleted(WorkerId),
    /// From a Planner: after this many commands from the Region, it has no worker and no claim.
    Idle {
        pool: PoolId,
        commands: u64,
    },
}

pub(crate) fn no_such_sandbox(key: &SandboxKey) -> ApiError {
    ApiError::not_found(format!(
        "there is no sandbox {key}: check the id and the tenant, or it ended a while ago"
    ))
}

pub(crate) fn no_such_worker(id: &WorkerId) -> ApiError {
    ApiError::not_found(format!("there is no worker {id}: list the workers to see their ids"))
}
