//! A standby passes writes to the leader, as HTTP through a tunnel over NATS. So servers need no way to each
//! other, and any body can stream.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONNECTION, EXPECT};
use axum::http::{Method, Request};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use sandfleet_bus::internal::{Bus, BusError, Listener, Tunnel, TunnelError};
use sandfleet_events::{ApiError, ServerId, Uid};
use serde::de::IgnoredAny;
use tokio::time::{Instant, timeout};

use super::gate::{Origin, Routes};
use super::request::read_bytes;
use crate::api::{Api, Duty};

/// How long a write waits for a leader. A frozen one is replaced within it.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const REASON_PATIENCE: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 64 << 10;
/// The refusal of a tunnel. Nothing has been read from it.
const NOT_LEADING: &str = "it does not lead";

pub(super) enum Outcome {
    Answered(Response),
    LeadsItself(Request<Body>),
}

/// Every server reads the view and reaches sandboxes by itself.
pub(super) fn is_for_leader<B>(request: &Request<B>) -> bool {
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    match request.uri().path().split('/').skip(2).collect::<Vec<_>>()[..] {
        ["pools", _, "plan"] => true,
        ["sandboxes", _, "exec" | "process", ..] => false,
        _ => !is_read,
    }
}

/// A request is sent again only if it is certain that no leader has read it.
pub(super) async fn to_leader(api: &Api, request: Request<Body>) -> Result<Outcome, ApiError> {
    let (mut head, body) = request.into_parts();
    for name in [CONNECTION, EXPECT] {
        head.headers.remove(name);
    }
    let (mut streamed, kept) = match head.uri.path() {
        super::backups::PATH => (Some(body), None),
        _ => (None, Some(read_bytes(body).await?)),
    };
    let (give_up_at, mut duty) = (Instant::now() + LEADER_PATIENCE, api.duty());
    loop {
        let mut request = || {
            let body = kept.clone().map(Body::from).or_else(|| streamed.take());
            body.map(|body| Request::from_parts(head.clone(), body)).ok_or_else(leader_changed)
        };
        let present = duty.borrow_and_update().clone();
        match present {
            Duty::Leader(..) => return Ok(Outcome::LeadsItself(request()?)),
            Duty::Standby(leader) => {
                if let Some(response) = send(api, &leader, request()?).await? {
                    return Ok(Outcome::Answered(response));
                }
            }
            Duty::Waiting(_) => drop(api.link()?),
        }
        if Instant::now() >= give_up_at {
            return Err(api.readiness().err().unwrap_or_else(leader_changed));
        }
        let _ = timeout(RETRY_PAUSE, duty.changed()).await;
    }
}

fn leader_changed() -> ApiError {
    ApiError::no_leader("the leader is changing: try again")
}

/// None if that server does not lead.
async fn send(api: &Api, leader: &ServerId, request: Request<Body>) -> Result<Option<Response>, ApiError> {
    let lost = |why: &dyn std::fmt::Display| {
        ApiError::no_leader(format!(
            "the leader did not answer ({why}). The request may or may not have taken effect: \
             send it again, with the same id"
        ))
    };
    let tunnel = Tunnel::open_to_leader(&api.link()?.bus, leader, Uid(rand::random())).await;
    let Tunnel { stream, outcome } = tunnel.map_err(|error| lost(&error))?;
    let asking = async {
        let (mut server, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        server.send_request(request).await
    };
    let is_another = |duty: &Duty| match duty {
        Duty::Standby(present) => present != leader,
        other => matches!(other, Duty::Leader(..)),
    };
    let mut duty = api.duty();
    let answer = tokio::select! {
        biased;
        answer = asking => answer,
        _ = async { drop(duty.wait_for(is_another).await) } => return Err(lost(&"another server leads now")),
    };
    match answer {
        Ok(response) => Ok(Some(response.map(Body::new))),
        Err(error) => match timeout(REASON_PATIENCE, outcome).await {
            Ok(Ok(Err(TunnelError::NoAgent))) => Ok(None),
            Ok(Ok(Err(TunnelError::Broken(why)))) if why == NOT_LEADING => Ok(None),
            Ok(Ok(Err(error))) => Err(lost(&error)),
            _ => Err(lost(&error)),
        },
    }
}

/// It outlasts each term, since a restore ends one in the middle of its request.
pub(crate) async fn serve_standbys(
    bus: &Bus,
    server: &ServerId,
    routes: Routes,
) -> Result<impl Future<Output = ()> + use<>, BusError> {
    Ok(Listener::bind_as_leader(bus, server).await?.serve(move |IgnoredAny| {
        let connecting = routes.api.is_leader().then(|| {
            let (near, far) = tokio::io::duplex(BUFFER_BYTES);
            tokio::spawn(routes.clone().serve(far, Origin::Standby));
            near
        });
        std::future::ready(connecting.ok_or_else(|| NOT_LEADING.to_owned()))
    }))
}
