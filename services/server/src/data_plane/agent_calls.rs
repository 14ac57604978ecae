//! A sandbox's main command's output, and what it uses. Both come through a tunnel from its agent.

use std::sync::Arc;

use sandfleet_bus::internal::{LogFollower, Service, Tunnel, TunnelRequest};
use sandfleet_events::{
    ApiError, Encoding, Fields, Logs, MAX_MESSAGE_BYTES, SandboxKey, SandboxState, SandboxUsage,
};
use sandfleet_model::SandboxRecord;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::guest::ANSWER_TIMEOUT;
use super::plane::DataPlane;
use super::tunnels::{END_TIMEOUT, unreachable_sandbox, why_it_broke};
use super::whereabouts::is_stored;

impl DataPlane {
    /// A paused sandbox stays paused.
    pub async fn logs(&self, key: &SandboxKey, follower: Option<LogFollower>) -> Result<Logs, ApiError> {
        let mut sandbox = self.locate(key).await?;
        if !is_stored(&sandbox) && (sandbox.worker().is_none() || sandbox.state() == SandboxState::Starting) {
            return Ok(Logs::default());
        }
        let request =
            TunnelRequest { follower: follower.clone(), ..TunnelRequest::new(sandbox.uid, Service::Logs) };
        loop {
            let failure = match self.ask_agent(&sandbox, request.clone()).await {
                Ok(Ok(logs)) => return Ok(logs),
                Ok(Err(why)) if sandbox.ending().is_some() => {
                    return Err(ApiError::not_found(format!("sandbox {key} has no output to show: {why}")));
                }
                Ok(Err(why)) => unreachable_sandbox(key, &why),
                Err(error) if is_stored(&sandbox) => error,
                Err(error) => return Err(error),
            };
            sandbox = self.after_move(&sandbox, failure).await?;
            if sandbox.is_hibernated() {
                let Some(LogFollower { offset, .. }) = follower else {
                    return Err(ApiError::conflict(format!(
                        "sandbox {key} is hibernated, and only its checkpoint has its output: resume it first"
                    )));
                };
                let output = String::new();
                return Ok(Fields::<Logs> {
                    output,
                    truncated: false,
                    written: offset,
                    offset: Some(offset),
                }
                .into());
            }
        }
    }

    /// A paused sandbox stays paused, and a hibernated one uses nothing.
    pub async fn usage(&self, key: &SandboxKey) -> Result<SandboxUsage, ApiError> {
        let mut sandbox = self.once_started(key).await?;
        while !sandbox.is_hibernated() {
            let failure =
                match self.ask_agent(&sandbox, TunnelRequest::new(sandbox.uid, Service::Usage)).await? {
                    Ok(usage) => return Ok(usage),
                    Err(why) => unreachable_sandbox(key, &why),
                };
            sandbox = self.after_move(&sandbox, failure).await?;
        }
        let spec = sandbox.spec();
        let mut usage = SandboxUsage::default();
        usage.memory_limit_bytes = u64::from(spec.memory_max_mib.unwrap_or(spec.memory_mib)) << 20;
        usage.disk_limit_bytes = spec.pin.as_ref().map_or(0, |pin| u64::from(pin.disk_mib) << 20);
        Ok(usage)
    }

    /// For a question that the agent of `asked` has not answered. If the sandbox has left that worker, this gives it
    /// once it is hibernated or on another. Otherwise it gives the sandbox's end, or `failure`.
    async fn after_move(
        &self,
        asked: &SandboxRecord,
        failure: ApiError,
    ) -> Result<Arc<SandboxRecord>, ApiError> {
        let has_left = |latest: &SandboxRecord| {
            is_stored(asked) || is_stored(latest) || latest.worker() != asked.worker()
        };
        let is_explained = |latest: &SandboxRecord| has_left(latest) || latest.ending().is_some();
        let latest = self.view.wait_for(&asked.receipt(false), sleep(END_TIMEOUT), is_explained).await?;
        if !is_explained(&latest) {
            return Err(failure);
        }
        let latest = self.once_restored(latest).await?;
        latest.refusal_if_over().map_or(Ok(latest), Err)
    }

    /// The inner error says why no answer came.
    pub async fn ask_agent<T: DeserializeOwned>(
        &self,
        sandbox: &SandboxRecord,
        request: TunnelRequest,
    ) -> Result<Result<T, String>, ApiError> {
        let (Tunnel { stream, outcome }, mut json) = (self.open_tunnel(sandbox, request).await?, Vec::new());
        let _ = timeout(ANSWER_TIMEOUT, stream.take(MAX_MESSAGE_BYTES as u64).read_to_end(&mut json)).await;
        Ok(match Encoding::Json.decode(&json) {
            Ok(answer) => Ok(answer),
            Err(_) => Err(why_it_broke(outcome).await),
        })
    }
}
