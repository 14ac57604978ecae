//! The data plane's calls that copies of a sandbox need.

use std::sync::Arc;

use sandfleet_bus::internal::{Tunnel, TunnelRequest};
use sandfleet_events::{ApiError, SandboxKey};
use sandfleet_model::{Receipt, SandboxRecord};
use serde::de::DeserializeOwned;

pub(super) use crate::data_plane::{NO_ANSWER, unreachable_sandbox, why_it_broke};
use crate::state::Api;

impl Api {
    pub async fn once_started(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        self.data_plane.once_started(key).await
    }

    pub async fn open_tunnel(
        &self,
        sandbox: &SandboxRecord,
        request: TunnelRequest,
    ) -> Result<Tunnel, ApiError> {
        self.data_plane.open_tunnel(sandbox, request).await
    }

    pub async fn ask_agent<T: DeserializeOwned>(
        &self,
        sandbox: &SandboxRecord,
        request: TunnelRequest,
    ) -> Result<Result<T, String>, ApiError> {
        self.data_plane.ask_agent(sandbox, request).await
    }

    pub async fn explain(&self, sandbox: &Receipt, why: &str) -> ApiError {
        self.data_plane.explain(sandbox, why).await
    }
}
