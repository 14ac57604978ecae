//! A sandbox's main command's output, and what it uses. Both come through a tunnel from its agent.

use sandfleet_bus::internal::{LogFollower, Service, Tunnel, TunnelRequest};
use sandfleet_events::{ApiError, Encoding, Logs, MAX_MESSAGE_BYTES, SandboxKey, SandboxState, SandboxUsage};
use sandfleet_model::SandboxRecord;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::guest::ANSWER_TIMEOUT;
use super::plane::DataPlane;
use super::tunnels::{unreachable_sandbox, why_it_broke};

impl DataPlane {
    pub async fn logs(&self, key: &SandboxKey, follower: Option<LogFollower>) -> Result<Logs, ApiError> {
        let sandbox = self.locate(key).await?;
        if sandbox.worker().is_none() || sandbox.state() == SandboxState::Starting {
            return Ok(Logs::default());
        }
        let request = TunnelRequest { follower, ..TunnelRequest::new(sandbox.uid, Service::Logs) };
        self.ask_agent(&sandbox, request).await?.map_err(|why| match sandbox.ending() {
            Some(_) => ApiError::not_found(format!("sandbox {key} has no output to show: {why}")),
            None => unreachable_sandbox(key, &why),
        })
    }

    /// A paused sandbox stays paused.
    pub async fn usage(&self, key: &SandboxKey) -> Result<SandboxUsage, ApiError> {
        let sandbox = self.once_started(key).await?;
        match self.ask_agent(&sandbox, TunnelRequest::new(sandbox.uid, Service::Usage)).await? {
            Ok(usage) => Ok(usage),
            Err(why) => Err(self.explain(&sandbox.receipt(false), &why).await),
        }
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
