//! Requests to a sandbox's guest, and through it to the sandbox's ports. Bodies stream both ways.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HOST, HeaderValue, UPGRADE};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use sandfleet_actors::{Caller, LeaseChange, SandboxRecord};
use sandfleet_bus::internal::{RenewRequest, Service, Tunnel};
use sandfleet_events::{ApiError, LeaseRequest, SandboxKey, SandboxState};
use sandfleet_guest::protocol::{PORT_UPGRADE, PORTS_PATH};
use serde::de::IgnoredAny;
use tokio::time::timeout;

use super::tunnels::{unreachable_sandbox, why_it_broke};
use super::{Api, Freshness, exchange, for_next_hop, try_again};

/// How long a call waits for a sandbox that is still starting or resuming.
pub(super) const START_PATIENCE: Duration = Duration::from_secs(10);
/// How long an agent or guest may take beyond what it was asked to wait.
pub(super) const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
/// A sandbox that is resumed by its use gets its own ttl, or this if that is shorter.
const LEAST_RESUMED_SECONDS: u64 = 300;

impl Api {
    /// The sandbox, once it runs. A paused one is resumed if it has `auto_resume`, and otherwise refused.
    pub async fn awake(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let mut sandbox = self.once_started(key).await?;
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
    pub(super) async fn once_started(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        let receipt = self.read(Freshness::Fresh).await?.sandbox(key)?.receipt(false);
        let is_past_start = |sandbox: &SandboxRecord| sandbox.state() != SandboxState::Starting;
        let sandbox = self.view.wait_for(&receipt, START_PATIENCE, is_past_start).await?;
        match sandbox.state() {
            state @ (SandboxState::Pending | SandboxState::Starting) => {
                Err(ApiError::conflict(format!("sandbox {key} is still {state}: wait until it runs")))
            }
            _ => sandbox.refusal_if_over().map_or(Ok(sandbox), Err),
        }
    }

    /// The guest runs beside the user's code, so nothing in its answer is to be trusted.
    pub async fn relay(
        &self,
        sandbox: &SandboxRecord,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, ApiError> {
        request.headers_mut().insert(HOST, HeaderValue::from_static("guest"));
        *request.version_mut() = Version::HTTP_11;
        let Tunnel { stream, outcome } = self.open_tunnel(sandbox, Service::Guest).await?;
        match exchange(stream, request).await {
            Ok(answer) => Ok(answer),
            Err(error) if error.is_user() => {
                Err(ApiError::invalid("the request's body broke off: send it again"))
            }
            Err(_) => Err(self.explain(&sandbox.receipt(false), &why_it_broke(outcome).await).await),
        }
    }

    /// Gives the guest's 101. If `request` is a client's, its connection is then joined to the port.
    pub async fn open_port(
        &self,
        sandbox: &SandboxRecord,
        port: NonZeroU16,
        request: Request<()>,
    ) -> Result<Response<Incoming>, ApiError> {
        let opening = Request::get(format!("{PORTS_PATH}{port}"))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, PORT_UPGRADE);
        let mut opening = opening.body(Body::empty()).expect("the path and headers are well-formed");
        *opening.extensions_mut() = request.into_parts().0.extensions;
        let why = match timeout(ANSWER_PATIENCE, self.relay(sandbox, opening)).await {
            Ok(Ok(answer)) if answer.status() == StatusCode::SWITCHING_PROTOCOLS => return Ok(answer),
            Ok(Err(refusal)) => return Err(refusal),
            Ok(Ok(_)) => format!("port is not open: start a program that listens on {port}"),
            Err(_) => format!("port {port} accepted no connection in {ANSWER_PATIENCE:?}"),
        };
        Err(unreachable_sandbox(&sandbox.key, &why))
    }

    /// Passes on an HTTP request, or a WebSocket, as it is. Take sandfleet's own credentials out first.
    pub async fn relay_to_port(
        &self,
        sandbox: &SandboxRecord,
        port: NonZeroU16,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, ApiError> {
        let opened = self.open_port(sandbox, port, Request::new(())).await?;
        for_next_hop(request.headers_mut());
        let asking = async { exchange(TokioIo::new(hyper::upgrade::on(opened).await?), request).await };
        let mut answer = asking.await.map_err(|error| {
            unreachable_sandbox(&sandbox.key, &format!("port {port} gave no answer in HTTP ({error})"))
        })?;
        for_next_hop(answer.headers_mut());
        let (mut head, body) = answer.into_parts();
        // The client's connection is this server's own, and outlasts the request.
        (head.version, head.extensions) = (Version::HTTP_11, Default::default());
        Ok(Response::from_parts(head, Body::new(body)))
    }
}
