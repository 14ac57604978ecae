//! A sandbox's main command's output, and what it uses. Both come through a tunnel from its agent, if it has one.

use std::sync::Arc;

use sandfleet_bus::internal::{LogFollower, Service, Tunnel, TunnelRequest};
use sandfleet_events::{ApiError, Encoding, Logs, MAX_MESSAGE_BYTES, SandboxKey, SandboxState, SandboxUsage};
use sandfleet_guest_protocol::usage_history::WithHistory;
use sandfleet_model::SandboxRecord;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::guest::ANSWER_TIMEOUT;
use super::plane::DataPlane;
use super::tunnels::{END_TIMEOUT, unreachable_sandbox, why_it_broke};
use super::whereabouts::is_stored;

pub(crate) enum Reading<T> {
    Live(T),
    /// No agent has the sandbox, so only its checkpoint can answer.
    Stored(Arc<SandboxRecord>),
}

impl DataPlane {
    /// A paused sandbox stays paused.
    pub async fn logs(
        &self,
        key: &SandboxKey,
        follower: Option<LogFollower>,
    ) -> Result<Reading<Logs>, ApiError> {
        let mut sandbox = self.locate(key).await?;
        if !is_stored(&sandbox) && (sandbox.worker().is_none() || sandbox.state() == SandboxState::Starting) {
            return Ok(Reading::Live(Logs::default()));
        }
        let request = TunnelRequest { follower, ..TunnelRequest::new(sandbox.uid, Service::Logs) };
        while !is_stored(&sandbox) {
            let failure = match self.ask_agent(&sandbox, request.clone()).await? {
                Ok(logs) => return Ok(Reading::Live(logs)),
                Err(why) if sandbox.ending().is_some() => {
                    return Err(ApiError::not_found(format!("sandbox {key} has no output to show: {why}")));
                }
                Err(why) => unreachable_sandbox(key, &why),
            };
            sandbox = self.after_move(&sandbox, failure).await?;
        }
        Ok(Reading::Stored(sandbox))
    }

    /// A paused sandbox stays paused.
    pub async fn usage(
        &self,
        key: &SandboxKey,
        wants_history: bool,
    ) -> Result<Reading<WithHistory<SandboxUsage>>, ApiError> {
        let mut sandbox = self.once_started(key).await?;
        let request = TunnelRequest { wants_history, ..TunnelRequest::new(sandbox.uid, Service::Usage) };
        while !sandbox.is_hibernated() {
            let failure = match self.ask_agent(&sandbox, request.clone()).await? {
                Ok(usage) => return Ok(Reading::Live(usage)),
                Err(why) => unreachable_sandbox(key, &why),
            };
            sandbox = self.after_move(&sandbox, failure).await?;
        }
        Ok(Reading::Stored(sandbox))
    }

    /// For a question that the agent of `asked` has not answered. If the sandbox has left that worker, this gives it
    /// once it is hibernated or on another. Otherwise it gives the sandbox's end, or `failure`.
    async fn after_move(
        &self,
        asked: &SandboxRecord,
        failure: ApiError,
    ) -> Result<Arc<SandboxRecord>, ApiError> {
        let has_left = |latest: &SandboxRecord| is_stored(latest) || latest.worker() != asked.worker();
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
