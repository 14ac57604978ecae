//! A standby passes writes to the leader, and any server passes calls to another region, as HTTP through a tunnel
//! over NATS. So servers need no way to each other, and any body can stream.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::request::Parts;
use axum::http::{Method, Request};
use axum::response::Response;
use bytes::Bytes;
use sandfleet_bus::internal::{Bus, BusError, Listener, Tunnel, TunnelError};
use sandfleet_events::{ApiError, RegionId, ServerId, Uid};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::gate::{Origin, Routes};
use super::request::read_bytes;
use super::ticket::Peer;
use crate::api::{Api, Duty, exchange, for_next_hop};
use crate::regions::unreachable;

/// How long a write waits for a leader. A frozen one is replaced within it.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const REASON_PATIENCE: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 64 << 10;
/// The refusal of a tunnel. Nothing has been read from it.
const NOT_LEADING: &str = "it does not lead";
/// How the refusal of a server that has all the tunnels that it takes ends.
const TOO_MANY_STREAMS: &str = "streams open";

pub(super) enum Outcome {
    Answered(Response),
    LeadsItself(Request<Body>),
}

/// Why a call to another region failed.
pub(super) enum Miss {
    NotSent(ApiError),
    /// The region may have acted on it.
    Sent(ApiError),
}

impl From<Miss> for ApiError {
    fn from((Miss::NotSent(error) | Miss::Sent(error)): Miss) -> Self {
        error
    }
}

/// What opens a tunnel.
#[derive(Serialize, Deserialize)]
struct Sender {
    #[serde(default)]
    is_from_another_region: bool,
}

/// A request that can be sent again, unless its body is a stream.
struct Parcel {
    head: Parts,
    kept: Option<Bytes>,
    streamed: Option<Body>,
}

impl Parcel {
    async fn of(request: Request<Body>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        for_next_hop(&mut head.headers);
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

/// Those after `/v1/`.
fn segments(path: &str) -> Vec<&str> {
    path.split('/').skip(2).collect()
}

/// Whether its bodies may be too large to keep.
pub(super) fn is_streamed(path: &str) -> bool {
    matches!(
        segments(path)[..],
        ["operator", "snapshot"] | ["blobs", _] | ["sandboxes", _, "files" | "archive" | "ports", ..]
    )
}

/// Every server reads the view and reaches sandboxes by itself.
pub(super) fn is_for_leader<B>(request: &Request<B>) -> bool {
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    match segments(request.uri().path())[..] {
        ["pools", _, "plan"] | ["blobs", _] => true,
        ["sandboxes", _, "exec" | "process" | "filesystem" | "files" | "archive" | "ports", ..] => false,
        _ => !is_read,
    }
}

/// A request is sent again only if it is certain that no leader has read it.
pub(super) async fn to_leader(api: &Api, request: Request<Body>) -> Result<Outcome, ApiError> {
    let mut parcel = Parcel::of(request).await?;
    let (give_up_at, mut duty) = (Instant::now() + LEADER_PATIENCE, api.duty());
    loop {
        let mut request = || parcel.request().ok_or_else(leader_changed);
        let present = duty.borrow_and_update().clone();
        match present {
            Duty::Leader(..) => return Ok(Outcome::LeadsItself(request()?)),
            Duty::Standby(leader) => {
                let sending =
                    send(&api.link()?.forwarding, &leader, false, request()?, until_replaced(api, &leader));
                if let Some(response) = sending.await.map_err(lost_by_leader)? {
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

async fn until_replaced(api: &Api, leader: &ServerId) -> &'static str {
    let is_another = |duty: &Duty| match duty {
        Duty::Standby(present) => present != leader,
        other => matches!(other, Duty::Leader(..)),
    };
    drop(api.duty().wait_for(is_another).await);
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
) -> Result<Response, Miss> {
    let is_read = request.method().is_safe();
    let mut parcel = Parcel::of(request).await.map_err(Miss::NotSent)?;
    let not_sent = |why: &str| {
        Miss::NotSent(unreachable(format!("region {region} cannot be reached: {why}. Try again later")))
    };
    let servers = api.regions.servers_of(region).map_err(Miss::NotSent)?;
    let bus = api.link().map_err(|_| not_sent("this server cannot reach NATS"))?.forwarding.of_region(region);
    for (server, request) in servers.iter().zip(std::iter::from_fn(|| parcel.request())) {
        let silence = async {
            api.regions.until_silent(region).await;
            "it has fallen silent"
        };
        let lost = |why| match is_read {
            true => Miss::Sent(unreachable(format!("region {region} did not answer ({why})"))),
            false => Miss::Sent(unreachable(unanswered(&format!("region {region}"), why))),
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
        Err(error) => match timeout(REASON_PATIENCE, outcome).await {
            Ok(Ok(Err(TunnelError::NoAgent))) => Ok(None),
            Ok(Ok(Err(TunnelError::Broken(why)))) if why == NOT_LEADING => Ok(None),
            Ok(Ok(Err(error))) => Err(error.to_string()),
            _ => Err(error.to_string()),
        },
    }
}

/// It outlasts each term, since a restore ends one in the middle of its request.
pub(crate) async fn serve_servers(
    bus: &Bus,
    server: &ServerId,
    routes: Routes,
) -> Result<impl Future<Output = ()> + use<>, BusError> {
    Ok(Listener::bind_as_server(bus, server).await?.serve(move |Sender { is_from_another_region }| {
        let origin = if is_from_another_region { Origin::Region } else { Origin::Standby };
        let connecting = (is_from_another_region || routes.api.is_leader()).then(|| {
            let (near, far) = tokio::io::duplex(BUFFER_BYTES);
            tokio::spawn(routes.clone().serve(far, Peer { origin, connection: None }));
            near
        });
        std::future::ready(connecting.ok_or_else(|| NOT_LEADING.to_owned()))
    }))
}
