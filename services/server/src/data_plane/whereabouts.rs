//! What a sandbox's record means for a call to it.

use sandfleet_events::{ApiError, SandboxState, Saved, WorkerId};
use sandfleet_model::SandboxRecord;

/// Whether the sandbox is on its way from a checkpoint to a worker. A call need not wait until the thaw is confirmed,
/// since the agent holds it until then. A fresh start must be over, so that a new call is told from an earlier one.
pub(super) fn is_restoring(sandbox: &SandboxRecord) -> bool {
    sandbox
        .resumption()
        .is_some_and(|resumption| resumption.keeps == Saved::Files || sandbox.checkpoint().is_some())
}

/// Whether no agent can speak for the sandbox, since only its checkpoint has it.
pub(super) fn is_stored(sandbox: &SandboxRecord) -> bool {
    sandbox.is_hibernated() || is_restoring(sandbox)
}

/// The worker that has room kept for a sandbox that is being saved for a move.
pub(crate) fn destination_of(sandbox: &SandboxRecord) -> Option<&WorkerId> {
    sandbox.open_save()?.for_move.as_ref()?.to.as_ref()
}

pub(super) fn is_reachable(sandbox: &SandboxRecord) -> bool {
    sandbox.state() == SandboxState::Running && !is_restoring(sandbox)
}

/// Whether the sandbox has paused itself for lack of use, which no caller is to notice.
pub(super) fn is_idle(sandbox: &SandboxRecord) -> bool {
    sandbox.lease_until().is_some() && sandbox.resumption().is_none() && may_be_woken(sandbox)
}

/// After a pause without memory, only a request may start the sandbox afresh.
pub(super) fn may_be_woken(sandbox: &SandboxRecord) -> bool {
    sandbox.state() == SandboxState::Paused
        && sandbox.spec().wakes_on_call()
        && sandbox.pause().is_none_or(|pause| pause.keeps == Saved::Memory)
}

/// Whether the sandbox is paused, and stays so for the calls that are open.
pub(crate) fn stays_paused(sandbox: &SandboxRecord) -> bool {
    sandbox.state() == SandboxState::Paused && !is_restoring(sandbox) && !is_idle(sandbox)
}

/// An error if the guest that a call began with is gone for good. A new one would run a repeated command again.
pub(super) fn check_has_memory(sandbox: &SandboxRecord) -> Result<(), ApiError> {
    let keeps = match sandbox.resumption() {
        Some(resumption) => Some(resumption.keeps),
        None => sandbox.checkpoint().filter(|_| sandbox.is_hibernated()).map(|checkpoint| checkpoint.keeps()),
    };
    if keeps == Some(Saved::Files) {
        return Err(ApiError::conflict(format!(
            "sandbox {} has kept only its files, so its commands have ended: resume it, and start them again",
            sandbox.key
        )));
    }
    Ok(())
}
