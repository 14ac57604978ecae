//! Finds the sandbox that a call is for, and wakes it if the call may.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, ErrorCode, SandboxKey, SandboxState, Saved};
use sandfleet_model::SandboxRecord;
use tokio::time::sleep;

use super::guest::ANSWER_TIMEOUT;
use super::plane::DataPlane;
use super::whereabouts::{is_restoring, may_be_woken};

/// How long a call waits for a sandbox that is still starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call waits for a worker to have room for a saved sandbox.
const ROOM_TIMEOUT: Duration = Duration::from_mins(1);
pub(crate) const FROZEN: &str = "is frozen, as its lease ran out while nobody could renew it: renew it first";

/// Whether the log has the sandbox running past its deadline, as after an outage.
pub(super) fn has_lapsed(sandbox: &SandboxRecord) -> bool {
    let status = sandbox.show().status;
    status.state == SandboxState::Running
        && status.deadline.zip(crate::clock::known()).is_some_and(|(deadline, now)| deadline < now)
}

/// For a saved sandbox that no worker has taken.
fn not_placed(sandbox: &SandboxRecord, what: &str) -> ApiError {
    let why = sandbox.show().status.message.unwrap_or_else(|| "no worker has room".to_owned());
    ApiError::new(ErrorCode::NoCapacity, format!("sandbox {} {what}: {why}. Try again", sandbox.key))
}

impl DataPlane {
    /// The view may be behind, so it is confirmed before a call to a sandbox in `state` is refused. A call to one
    /// that runs asks nobody.
    pub async fn confirm_unless_running(&self, state: Option<SandboxState>) -> Result<(), ApiError> {
        match state {
            Some(SandboxState::Running) => Ok(()),
            // Whoever can resume it has a leader, and with none the pause stands.
            Some(SandboxState::Paused) => self.confirm_view().await.or(Ok(())),
            _ => self.confirm_view().await,
        }
    }

    pub(super) async fn locate(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        self.confirm_unless_running(self.view.sandbox(key).ok().map(|known| known.state())).await?;
        self.view.sandbox(key)
    }

    /// The sandbox, once it runs. A paused one is resumed if its claim allows that, and otherwise refused.
    pub async fn awake(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let mut sandbox = self.once_started(key).await?;
        if has_lapsed(&sandbox) {
            // The sandbox may be about to end, be paused or be renewed.
            sandbox = self
                .view
                .wait_for(&sandbox.receipt(false), sleep(ANSWER_TIMEOUT), |now| !has_lapsed(now))
                .await?;
            if has_lapsed(&sandbox) {
                return Err(ApiError::conflict(format!("sandbox {key} {FROZEN}")));
            }
        }
        if may_be_woken(&sandbox) {
            let woken = Box::pin(self.tunnels.waker.wake(&sandbox)).await?;
            sandbox = self.once_restored(woken).await?;
            if sandbox.is_hibernated() {
                return Err(not_placed(&sandbox, "could not be woken, and has lost nothing"));
            }
        }
        match sandbox.state() {
            SandboxState::Paused
                if sandbox.is_hibernated()
                    && sandbox.checkpoint().is_some_and(|checkpoint| checkpoint.keeps() == Saved::Files) =>
            {
                Err(ApiError::conflict(format!(
                    "sandbox {key} is paused, and only its files are kept: resume it first, with memory set to false (--no-memory)"
                )))
            }
            SandboxState::Paused => {
                Err(ApiError::conflict(format!("sandbox {key} is paused: resume it first")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }

    /// Waits while the sandbox is on its way from a checkpoint to a worker. The log bounds the restore itself.
    pub(super) async fn once_restored(
        &self,
        mut sandbox: Arc<SandboxRecord>,
    ) -> Result<Arc<SandboxRecord>, ApiError> {
        let has_arrived = |latest: &SandboxRecord| !is_restoring(latest);
        while !has_arrived(&sandbox) {
            sandbox = self.view.wait_for(&sandbox.receipt(false), sleep(ROOM_TIMEOUT), has_arrived).await?;
            if !has_arrived(&sandbox) && sandbox.worker().is_none() {
                return Err(not_placed(&sandbox, "is saved, and still waits for room"));
            }
        }
        Ok(sandbox)
    }

    /// The sandbox, once it runs or is paused. A paused one may have no worker.
    pub async fn once_started(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let receipt = self.locate(key).await?.receipt(false);
        let is_past_start =
            |sandbox: &SandboxRecord| sandbox.state() != SandboxState::Starting || is_restoring(sandbox);
        let sandbox = self.view.wait_for(&receipt, sleep(START_TIMEOUT), is_past_start).await?;
        let sandbox = self.once_restored(sandbox).await?;
        match sandbox.state() {
            state @ (SandboxState::Pending | SandboxState::Starting) => {
                Err(ApiError::conflict(format!("sandbox {key} is still {state}: wait until it runs")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }
}
