//! Refusals that both the view and the rules give.

use sandfleet_events::{ApiError, ErrorCode, PoolId, SandboxKey, WorkerId};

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

pub(crate) fn cannot_move(why: impl std::fmt::Display) -> ApiError {
    ApiError::conflict(format!("the sandbox cannot move, because {why}"))
}

pub(crate) fn may_run_elsewhere(key: &SandboxKey) -> ApiError {
    let message = format!(
        "not every worker has reported since the restore, and one may be running sandbox {key}: try again"
    );
    ApiError::new(ErrorCode::SandboxUnreachable, message)
}
