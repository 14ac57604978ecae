//! Requests to a sandbox's guest, and through it to the sandbox's ports. Bodies stream both ways.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use sandfleet_actors::{Caller, LeaseChange, SandboxRecord};
use sandfleet_bus::internal::RenewRequest;
use sandfleet_events::{ApiError, LeaseRequest, SandboxKey, SandboxState};
use sandfleet_guest::protocol::{PORT_UPGRADE, PORTS_PATH};
use serde::de::IgnoredAny;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::exchange::exchange_until;
use super::relay::Guest;
use super::tunnels::unreachable_sandbox;
use super::{Api, Freshness, for_next_hop, try_again};

/// How long a standby tries to see the latest changes to a sandbox that runs, before it goes by what it has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a call waits for a sandbox that is still starting or resuming.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// How long an agent or guest may take beyond what it was asked to wait.
pub(super) const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
/// A sandbox that is resumed by its use gets its own ttl, or this if that is shorter.
const LEAST_RESUMED_SECONDS: u64 = 300;
pub(super) const FROZEN: &str = "is frozen, as its lease ran out while nobody could renew it: renew it first";

/// Whether the log has it running past its deadline, as after an outage.
pub(super) fn has_lapsed(sandbox: &SandboxRecord) -> bool {
    let status = sandbox.show().status;
    status.state == SandboxState::Running
        && status.deadline.zip(crate::clock::known()).is_some_and(|(deadline, now)| deadline < now)
}

impl Api {
    pub fn guest(&self, sandbox: Arc<SandboxRecord>) -> Guest {
        Guest { view: Arc::clone(&self.view), tunnels: self.tunnels.clone(), sandbox, answer_timeout: None }
    }

    /// Brings the view up to date for a call to a sandbox that it has in this state. A call to one that
    /// runs or is paused goes on with no leader and no quorum.
    pub async fn catch_up_for(&self, state: Option<SandboxState>) -> Result<(), ApiError> {
        match state {
            Some(SandboxState::Running | SandboxState::Paused) if self.is_leader() => {}
            Some(SandboxState::Running) => drop(timeout(CATCH_UP_TIMEOUT, self.read(Freshness::Fresh)).await),
            Some(SandboxState::Paused) => drop(self.read(Freshness::Fresh).await),
            _ => _ = self.read(Freshness::Fresh).await?,
        }
        Ok(())
    }

    pub(super) async fn locate(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        self.catch_up_for(self.view.sandbox(key).ok().map(|known| known.state())).await?;
        self.view.sandbox(key)
    }

    /// The sandbox, once it runs. A paused one is resumed if it has `auto_resume`, and otherwise refused.
    pub async fn awake(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let mut sandbox = self.once_started(key).await?;
        if has_lapsed(&sandbox) {
            // It may be about to end, be paused or be renewed.
            sandbox =
                self.view.wait_for(&sandbox.receipt(false), ANSWER_PATIENCE, |now| !has_lapsed(now)).await?;
            if has_lapsed(&sandbox) {
                return Err(ApiError::conflict(format!("sandbox {key} {FROZEN}")));
            }
        }
        if sandbox.spec().auto_resume {
            if sandbox.state() == SandboxState::Paused {
                let ttl_seconds = sandbox.spec().ttl_seconds.unwrap_or(0).max(LEAST_RESUMED_SECONDS);
                Box::pin(self.resume_from_any_server(key, ttl_seconds)).await?;
                self.read(Freshness::Fresh).await?;
            }
            // Another caller's resumption may be on its way to the worker too.
            let latest = self.view.sandbox(key)?.receipt(false);
            let is_settled =
                |sandbox: &SandboxRecord| sandbox.has_confirmed(&latest) || sandbox.ending().is_some();
            sandbox = self.view.wait_for(&latest, ANSWER_PATIENCE, is_settled).await?;
        }
        match sandbox.state() {
            SandboxState::Paused => {
                Err(ApiError::conflict(format!("sandbox {key} is paused: resume it first")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }

    async fn resume_from_any_server(&self, key: &SandboxKey, seconds: u64) -> Result<(), ApiError> {
        if self.is_leader() {
            let change = LeaseChange::Resume(LeaseRequest::new(Some(seconds), None));
            return self.fleet(&Caller::default()).await?.change_lease(key.clone(), change).await.map(drop);
        }
        let (bus, id, timeout) = (&self.link()?.bus, key.id.clone(), Some(Duration::ZERO));
        let request = RenewRequest { id, ttl_seconds: Some(seconds), shutdown_time: None, timeout };
        let answer = bus.request::<IgnoredAny>(bus.subjects.api(&key.tenant, "resume"), &request).await;
        answer.map_err(try_again)?.map(drop)
    }

    /// The sandbox, once it runs or is paused.
    pub async fn once_started(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let receipt = self.locate(key).await?.receipt(false);
        let is_past_start = |sandbox: &SandboxRecord| sandbox.state() != SandboxState::Starting;
        let sandbox = self.view.wait_for(&receipt, START_PATIENCE, is_past_start).await?;
        match sandbox.state() {
            state @ (SandboxState::Pending | SandboxState::Starting) => {
                Err(ApiError::conflict(format!("sandbox {key} is still {state}: wait until it runs")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }

    /// Gives the guest's 101. If `request` is a client's, its connection is then joined to the port.
    pub async fn open_port(
        &self,
        sandbox: &Arc<SandboxRecord>,
        port: NonZeroU16,
        request: Request<()>,
    ) -> Result<Response<Body>, ApiError> {
        let opening = Request::get(format!("{PORTS_PATH}{port}"))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, PORT_UPGRADE);
        let mut opening = opening.body(Body::empty()).expect("the path and headers are well-formed");
        *opening.extensions_mut() = request.into_parts().0.extensions;
        let guest = Guest { answer_timeout: Some(ANSWER_PATIENCE), ..self.guest(Arc::clone(sandbox)) };
        let answer = guest.relay(opening).await?;
        if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer);
        }
        let why = format!("port is not open: start a program that listens on {port}");
        Err(unreachable_sandbox(&sandbox.key, &why))
    }

    /// Passes on an HTTP request, or a WebSocket, as it is. Take sandfleet's own credentials out first.
    pub async fn relay_to_port(
        &self,
        sandbox: &Arc<SandboxRecord>,
        port: NonZeroU16,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, ApiError> {
        let call = self.tunnels.begin_call();
        let mut opened = self.open_port(sandbox, port, Request::new(())).await?;
        for_next_hop(request.headers_mut());
        let cut = opened.extensions_mut().remove::<CancellationToken>().unwrap_or_default();
        let until_cut = async move {
            let _call = call;
            cut.cancelled().await;
        };
        let asking = async {
            exchange_until(TokioIo::new(hyper::upgrade::on(opened).await?), request, until_cut).await
        };
        let mut answer = asking.await.map_err(|error| {
            unreachable_sandbox(&sandbox.key, &format!("port {port} gave no answer in HTTP ({error})"))
        })?;
        for_next_hop(answer.headers_mut());
        let (mut head, body) = answer.into_parts();
        // The client's connection is this server's own, and outlasts the request.
        (head.version, head.extensions) = (Version::HTTP_11, Default::default());
        Ok(Response::from_parts(head, self.tunnels.charge_unread(&sandbox.key.tenant, Body::new(body))))
    }
}
