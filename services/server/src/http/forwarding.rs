//! A standby passes writes to the leader, and any server passes calls to another region, as HTTP through a tunnel
//! over NATS. So servers need no way to each other, and any body can stream.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::Request;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use sandfleet_bus::internal::{Backoff, Bus, Tunnel, TunnelError};
use sandfleet_events::{ApiError, RegionId, ServerId, Uid};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::paths::is_streamed;
use super::request::read_bytes;
use super::spans;
use crate::data_plane::{exchange, for_next_hop};
use crate::errors::region_unreachable;
use crate::state::{Api, Link, ServerRole};

/// How long a write waits for a leader. A frozen one is replaced within it.
const LEADER_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(100);
const REASON_TIMEOUT: Duration = Duration::from_secs(1);
/// The refusal of a tunnel. Nothing has been read from it.
pub(super) const NOT_LEADING: &str = "it does not lead";
/// How the refusal of a server that has all the tunnels that it takes ends.
const TOO_MANY_STREAMS: &str = "streams open";

pub(super) enum Outcome {
    Answered(Response),
    LeadsItself(Request<Body>),
}

/// Why a call to another region failed.
pub(super) enum ForwardError {
    NotSent(ApiError),
    /// The region may have acted on it.
    Sent(ApiError),
}

impl From<ForwardError> for ApiError {
    fn from((ForwardError::NotSent(error) | ForwardError::Sent(error)): ForwardError) -> Self {
        error
    }
}

/// What opens a tunnel.
#[derive(Serialize, Deserialize)]
pub(super) struct Sender {
    #[serde(default)]
    pub is_from_another_region: bool,
}

/// A request that can be sent again, unless its body is a stream.
struct PendingRequest {
    head: Parts,
    kept: Option<Bytes>,
    streamed: Option<Body>,
}

impl PendingRequest {
    async fn of(request: Request<Body>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        for_next_hop(&mut head.headers);
        spans::pass_on(&mut head.headers);
        Ok(match has_body && is_streamed(head.uri.path()) {
            true => Self { head, kept: None, streamed: Some(body) },
            false => Self { head, kept: Some(read_bytes(body).await?), streamed: None },
        })
    }

    fn request(&mut self) -> Option<Request<Body>> {
        let body = self.kept.clone().map(Body::from).or_else(|| self.streamed.take())?;
        Some(Request::from_parts(self.head.clone(), body))
    }
}

/// A request is sent again only if it is certain that no leader has read it.
pub(super) async fn to_leader(api: &Api, request: Request<Body>) -> Result<Outcome, ApiError> {
    let mut pending = PendingRequest::of(request).await?;
    let give_up_at = Instant::now() + LEADER_TIMEOUT;
    let mut role = api.role();
    let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
    let is_bulk = is_streamed(pending.head.uri.path());
    loop {
        let mut request = || pending.request().ok_or_else(leader_changed);
        let present = role.borrow_and_update().clone();
        match present {
            ServerRole::Leader(..) => return Ok(Outcome::LeadsItself(request()?)),
            ServerRole::Standby(leader) => {
                let sending = send(
                    connection_for(api.link()?, is_bulk),
                    &leader,
                    false,
                    request()?,
                    until_replaced(api, &leader),
                );
                if let Some(response) = sending.await.map_err(lost_by_leader)? {
                    return Ok(Outcome::Answered(response));
                }
            }
            ServerRole::Waiting(_) => drop(api.link()?),
        }
        if Instant::now() >= give_up_at {
            return Err(api.readiness().err().unwrap_or_else(leader_changed));
        }
        let _ = timeout(backoff.next_delay(), role.changed()).await;
    }
}

/// No forwarded claim waits behind a forwarded file.
fn connection_for(link: &Link, is_bulk: bool) -> &Bus {
    if is_bulk { &link.bulk } else { &link.forwarding }
}

async fn until_replaced(api: &Api, leader: &ServerId) -> &'static str {
    let is_another = |role: &ServerRole| match role {
        ServerRole::Standby(present) => present != leader,
        other => matches!(other, ServerRole::Leader(..)),
    };
    drop(api.role().wait_for(is_another).await);
    "another server leads now"
}

fn lost_by_leader(why: String) -> ApiError {
    match why.ends_with(TOO_MANY_STREAMS) {
        true => ApiError::overloaded(format!("the leader takes no more ({why}): try again in a moment")),
        false => ApiError::no_leader(unanswered("the leader", why)),
    }
}

fn leader_changed() -> ApiError {
    ApiError::no_leader("the leader is changing: try again")
}

fn unanswered(who: &str, why: String) -> String {
    format!(
        "{who} did not answer ({why}). The request may or may not have taken effect: send it again, with the same id"
    )
}

/// That region checks the token. The next of its servers is tried only if it is certain that none has read it.
pub(super) async fn to_region(
    api: &Api,
    region: &RegionId,
    request: Request<Body>,
) -> Result<Response, ForwardError> {
    let is_read = request.method().is_safe();
    let mut pending = PendingRequest::of(request).await.map_err(ForwardError::NotSent)?;
    let not_sent = |why: &str| {
        ForwardError::NotSent(region_unreachable(format!(
            "region {region} cannot be reached: {why}. Try again later"
        )))
    };
    let servers = api.regions.servers_of(region).map_err(ForwardError::NotSent)?;
    let link = api.link().map_err(|_| not_sent("this server cannot reach NATS"))?;
    let bus = connection_for(link, is_streamed(pending.head.uri.path())).of_region(region);
    for (server, request) in servers.iter().zip(std::iter::from_fn(|| pending.request())) {
        let silence = async {
            api.regions.until_silent(region).await;
            "it has fallen silent"
        };
        let lost = |why| match is_read {
            true => ForwardError::Sent(region_unreachable(format!("region {region} did not answer ({why})"))),
            false => ForwardError::Sent(region_unreachable(unanswered(&format!("region {region}"), why))),
        };
        if let Some(response) = send(&bus, server, true, request, silence).await.map_err(lost)? {
            return Ok(response);
        }
    }
    Err(not_sent("none of its servers listens"))
}

/// None if that server has read nothing of it. An error says why no answer came.
async fn send(
    bus: &Bus,
    server: &ServerId,
    is_from_another_region: bool,
    request: Request<Body>,
    given_up: impl Future<Output = &'static str>,
) -> Result<Option<Response>, String> {
    let tunnel =
        Tunnel::open_to_server(bus, server, Uid(rand::random()), &Sender { is_from_another_region }).await;
    let Tunnel { stream, outcome } = tunnel.map_err(|error| error.to_string())?;

    let answer = tokio::select! {
        biased;
        answer = exchange(stream, request) => answer,
        why = given_up => return Err(why.to_owned()),
    };
    match answer {
        Ok(response) => Ok(Some(response.map(Body::new))),
        Err(error) => match timeout(REASON_TIMEOUT, outcome).await {
            Ok(Ok(Err(TunnelError::NoAgent))) => Ok(None),
            Ok(Ok(Err(TunnelError::Broken(why)))) if why == NOT_LEADING => Ok(None),
            Ok(Ok(Err(error))) => Err(error.to_string()),
            _ => Err(error.to_string()),
        },
    }
}
