//! Finds the sandbox that a call is for, and wakes it if the call may.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::RenewRequest;
use sandfleet_events::{ApiError, SandboxKey, SandboxState};
use sandfleet_model::SandboxRecord;
use serde::de::IgnoredAny;
use tokio::time::sleep;

use super::guest::ANSWER_TIMEOUT;
use super::plane::DataPlane;
use crate::errors::try_again;

/// How long a call waits for a sandbox that is still starting or resuming.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// A sandbox that is resumed by its use gets its own ttl, or this if that is shorter.
const LEAST_RESUMED_SECONDS: u64 = 300;
pub(crate) const FROZEN: &str = "is frozen, as its lease ran out while nobody could renew it: renew it first";

/// Whether the log has the sandbox running past its deadline, as after an outage.
pub(super) fn has_lapsed(sandbox: &SandboxRecord) -> bool {
    let status = sandbox.show().status;
    status.state == SandboxState::Running
        && status.deadline.zip(crate::clock::known()).is_some_and(|(deadline, now)| deadline < now)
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

    /// The sandbox, once it runs. A paused one is resumed if it has `auto_resume`, and otherwise refused.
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
        if sandbox.spec().auto_resume {
            if sandbox.state() == SandboxState::Paused {
                let ttl_seconds = sandbox.spec().ttl_seconds.unwrap_or(0).max(LEAST_RESUMED_SECONDS);
                Box::pin(self.resume(key, ttl_seconds)).await?;
                self.confirm_view().await?;
            }
            // Another caller's resumption may be on its way to the worker too.
            let latest = self.view.sandbox(key)?.receipt(false);
            let is_settled =
                |sandbox: &SandboxRecord| sandbox.has_confirmed(&latest) || sandbox.ending().is_some();
            sandbox = self.view.wait_for(&latest, sleep(ANSWER_TIMEOUT), is_settled).await?;
        }
        match sandbox.state() {
            SandboxState::Paused => {
                Err(ApiError::conflict(format!("sandbox {key} is paused: resume it first")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }

    /// Asks on the bus, as a client would.
    async fn resume(&self, key: &SandboxKey, seconds: u64) -> Result<(), ApiError> {
        let bus = self.requests.get().ok_or_else(|| try_again("this server has not reached NATS yet"))?;
        let request = RenewRequest {
            id: key.id.clone(),
            ttl_seconds: Some(seconds),
            shutdown_time: None,
            timeout: Some(Duration::ZERO),
        };
        let answer = bus.request::<IgnoredAny>(bus.subjects.api(&key.tenant, "resume"), &request).await;
        answer.map_err(try_again)?.map(drop)
    }

    /// The sandbox, once it runs or is paused.
    pub async fn once_started(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let receipt = self.locate(key).await?.receipt(false);
        let is_past_start = |sandbox: &SandboxRecord| sandbox.state() != SandboxState::Starting;
        let sandbox = self.view.wait_for(&receipt, sleep(START_TIMEOUT), is_past_start).await?;
        match sandbox.state() {
            state @ (SandboxState::Pending | SandboxState::Starting) => {
                Err(ApiError::conflict(format!("sandbox {key} is still {state}: wait until it runs")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }
}
