//! The data plane of one server, as the rest of the server sees it.

use std::sync::Arc;

use axum::body::Body;
use sandfleet_bus::internal::{Bus, BusError, EventLog, Tunnel, TunnelRequest};
use sandfleet_events::{ApiError, TenantId, TokenId};
use sandfleet_model::{Receipt, SandboxRecord, View};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::catch_up::{CatchUp, ViewStatus};
use super::guest::Guest;
use super::tunnels::{END_TIMEOUT, Tunnels, unreachable_sandbox};
use crate::log_end::LogEnd;

pub(crate) struct DataPlane {
    pub(super) view: Arc<View>,
    pub(super) tunnels: Tunnels,
    catch_up: Arc<CatchUp>,
}

impl DataPlane {
    pub fn new(view: Arc<View>) -> Self {
        let catch_up = Arc::new(CatchUp::new(Arc::clone(&view)));
        Self { tunnels: Tunnels::new(Arc::clone(&view), Arc::clone(&catch_up)), catch_up, view }
    }

    /// Neither may be the connection that carries appends.
    pub async fn attach(&self, tunnels: Bus, requests: &Bus) -> Result<(), BusError> {
        self.tunnels.attach(tunnels);
        self.catch_up.attach(LogEnd::new(EventLog::open(requests).await?, None));
        self.tunnels.waker.attach(requests.clone());
        Ok(())
    }

    pub fn set_view_status(&self, status: ViewStatus) {
        self.catch_up.set_status(status);
    }

    /// Call this once for each call to a sandbox, before its token is checked. The view then has what any server has
    /// answered so far, if NATS can tell that at once. An error means that the view has been in doubt for too long.
    pub async fn catch_up(&self) -> Result<(), ApiError> {
        self.catch_up.if_possible().await
    }

    /// For a call that the view would refuse. An error means that the view may be out of date.
    pub async fn confirm_view(&self) -> Result<(), ApiError> {
        self.catch_up.for_certain().await
    }

    /// Returns once `catch_up` refuses calls.
    pub async fn until_view_is_unusable(&self) {
        self.catch_up.until_unusable().await;
    }

    /// Calls to the guest are cut once `token` is no longer valid.
    pub fn guest(&self, sandbox: Arc<SandboxRecord>, token: Option<TokenId>) -> Guest {
        Guest {
            view: Arc::clone(&self.view),
            tunnels: self.tunnels.clone(),
            sandbox,
            token,
            answer_timeout: None,
        }
    }

    pub async fn open_tunnel(
        &self,
        sandbox: &SandboxRecord,
        request: TunnelRequest,
    ) -> Result<Tunnel, ApiError> {
        self.tunnels.open(sandbox, request, None, CancellationToken::new()).await
    }

    /// For bytes in bulk that take no tunnel: waits until that many may move.
    pub async fn pace(&self, bytes: usize) {
        self.tunnels.pacer.wait(bytes).await;
    }

    /// For an answer that streams to a client. Call this from the task that serves the connection.
    pub fn charge_unread(&self, tenant: &TenantId, body: Body) -> Body {
        self.tunnels.charge_unread(tenant, body)
    }

    /// Returns once no call to a sandbox is under way, or at `give_up_at`.
    pub async fn drain(&self, give_up_at: Instant) {
        self.tunnels.drain(give_up_at).await;
    }

    /// The likeliest reason for a broken stream is that the sandbox has ended.
    pub async fn explain(&self, sandbox: &Receipt, why: &str) -> ApiError {
        let latest =
            self.view.wait_for(sandbox, sleep(END_TIMEOUT), |sandbox| sandbox.ending().is_some()).await;
        latest
            .ok()
            .and_then(|latest| latest.refusal_if_over())
            .unwrap_or_else(|| unreachable_sandbox(&sandbox.key, why))
    }
}
