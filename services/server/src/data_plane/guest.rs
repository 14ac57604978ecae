//! One request to a sandbox's guest, which outlasts a move, a pause and a restart of NATS or the agent, and takes
//! effect at most once. A request needs only the view and a way to the agent: no leader, and no quorum.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response, Version};
use sandfleet_bus::internal::{Backoff, SANDBOX_AWAY, Service, Tunnel, TunnelError, TunnelRequest};
use sandfleet_events::{ApiError, ErrorCode, TokenId, Uid};
use sandfleet_guest_protocol::{
    ARCHIVE_PATH, CALL_ID_HEADER, FILES_PATH, HEALTH_PATH, Method, PORTS_PATH, RECONNECT_TIMEOUT,
    REVISION_HEADER, Rpc,
};
use sandfleet_model::{SandboxRecord, View};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::budget::Allocation;
use super::exchange::Connection;
use super::tunnels::{END_TIMEOUT, NO_ANSWER, OpenCall, Tunnels, unreachable_sandbox};
use super::whereabouts::{check_has_memory, is_idle, is_reachable};

/// How long an agent or guest may take beyond what it was asked to wait.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a call that has not left this server waits for NATS or the agent.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Bodies up to these sizes are kept, so that they can be sent again.
const KEPT_RPC_BYTES: usize = 1 << 20;
const KEPT_UPLOAD_BYTES: usize = 128 << 10;
const FREE_REQUEST_BYTES: usize = 16 << 10;
const DRIVER_LABEL: &str = "sandfleet/driver";

/// The way to one sandbox's guest. The guest runs beside the user's code, so nothing in its answers is to be trusted.
#[derive(Clone)]
pub(crate) struct Guest {
    pub(super) view: Arc<View>,
    pub(super) tunnels: Tunnels,
    /// As the call found it. Each attempt goes to where it is by then.
    pub(super) sandbox: Arc<SandboxRecord>,
    pub(super) token: Option<TokenId>,
    /// For the head of an answer, once the request is on its way.
    pub(super) answer_timeout: Option<Duration>,
}

pub(super) enum Payload {
    Kept(Bytes),
    Streamed(Body),
}

/// A request's body, from one attempt to the next.
enum Outgoing {
    Kept(Bytes),
    /// None once an attempt has begun to read it.
    Streamed(Option<Body>),
}

/// Whether a request that may have arrived can be sent again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeat {
    Safe,
    /// Safe too: the request goes on with a call that the guest has had.
    Resumption,
    /// Only to a guest that knows call ids.
    WithCallId,
    Never,
}

enum Failure {
    Refused(ApiError),
    NotSent(ApiError),
    Broken(String),
}

/// Whether the answer is from a guest that knows ids, offsets and readers.
pub(super) fn knows_ids<B>(answer: &Response<B>) -> bool {
    answer.headers().contains_key(REVISION_HEADER)
}

pub(super) fn new_id() -> String {
    format!("{}{}", Uid(rand::random()), Uid(rand::random()))
}

pub(super) fn head_for(method: hyper::Method, path: &str) -> Parts {
    let request = Request::builder().method(method).uri(path).body(());
    request.expect("the path is well-formed").into_parts().0
}

fn request_for(head: Parts, body: Body) -> Request<Body> {
    let mut request = Request::from_parts(head, body);
    request.headers_mut().insert(HOST, HeaderValue::from_static("guest"));
    *request.version_mut() = Version::HTTP_11;
    request
}

/// Whether a move would cut the call. Any other is repeated, or goes on from an offset.
fn is_transfer(head: &Parts, body: &Outgoing) -> bool {
    let path = head.uri.path();
    matches!(body, Outgoing::Streamed(_))
        || [FILES_PATH, ARCHIVE_PATH].contains(&path)
        || path.starts_with(PORTS_PATH)
}

fn broke_off() -> ApiError {
    ApiError::invalid("the request's body broke off: send it again")
}

impl Guest {
    /// The answer's body streams.
    pub async fn relay(&self, request: Request<Body>) -> Result<Response<Body>, ApiError> {
        let call = self.tunnels.begin_call();
        let allocation = self.allocation();
        let (mut head, body) = request.into_parts();
        let repeat = match Rpc::at(head.uri.path()).is_some_and(Rpc::needs_call_id) {
            true => Repeat::WithCallId,
            false => Repeat::Safe,
        };
        if repeat == Repeat::WithCallId {
            head.headers.insert(CALL_ID_HEADER, new_id().try_into().expect("an id is digits"));
        }
        let answer = match read_if_small(&head, body, &allocation).await? {
            Payload::Kept(bytes) => self.send(&head, bytes, repeat, Some(&call)).await?,
            Payload::Streamed(body) => self.send_streamed(&head, body).await?,
        };
        Ok(answer
            .map(|body| self.tunnels.charge_unread_of(Some(call), &self.sandbox.key.tenant, Body::new(body))))
    }

    /// For an answer that streams to a client.
    pub fn charge_unread(&self, body: Body) -> Body {
        self.tunnels.charge_unread(&self.sandbox.key.tenant, body)
    }

    /// For bytes on their way to or from this sandbox.
    pub(super) fn allocation(&self) -> Allocation {
        self.tunnels.transit.open(&self.sandbox.key.tenant)
    }

    /// The body cannot be sent twice, so it waits until the guest can be reached.
    pub(super) async fn send_streamed(
        &self,
        head: &Parts,
        body: Body,
    ) -> Result<Response<Incoming>, ApiError> {
        self.keep_trying(head, Outgoing::Streamed(Some(body)), Repeat::Safe, None).await
    }

    /// `call` stays open for as long as the connection does, also after an upgrade.
    pub(super) async fn send(
        &self,
        head: &Parts,
        body: Bytes,
        repeat: Repeat,
        call: Option<&OpenCall>,
    ) -> Result<Response<Incoming>, ApiError> {
        let mut head = head.clone();
        let allocation = self.allocation();
        head.headers.remove(CONTENT_LENGTH);
        // To cut a small request would free nothing.
        allocation.set(if body.len() > FREE_REQUEST_BYTES { body.len() } else { 0 });
        tokio::select! {
            answer = self.keep_trying(&head, Outgoing::Kept(body), repeat, call) => answer,
            error = allocation.until_cut() => Err(error),
        }
    }

    async fn keep_trying(
        &self,
        head: &Parts,
        mut body: Outgoing,
        repeat: Repeat,
        call: Option<&OpenCall>,
    ) -> Result<Response<Incoming>, ApiError> {
        let mut may_have_arrived = repeat == Repeat::Resumption;
        let mut failing_since = None;
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        loop {
            let sandbox = self.once_reachable().await?;
            let trying = async {
                if may_have_arrived && repeat == Repeat::WithCallId {
                    let health = head_for(hyper::Method::GET, HEALTH_PATH);
                    let mut nothing = Outgoing::Kept(Bytes::new());
                    if !knows_ids(&self.attempt(&sandbox, &health, &mut nothing, None).await?) {
                        let why = "the connection broke, and the call may or may not have taken effect";
                        return Err(Failure::Refused(unreachable_sandbox(&self.sandbox.key, why)));
                    }
                }
                self.attempt(&sandbox, head, &mut body, call.cloned()).await
            };
            let failure = match trying.await {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let is_spent = matches!(body, Outgoing::Streamed(None));
            let error = match failure {
                Failure::Refused(error) | Failure::NotSent(error) if is_spent => return Err(error),
                // Tunnels that have broken count against the limits until that is noticed.
                Failure::Refused(error) if may_have_arrived && error.code == ErrorCode::Overloaded => error,
                Failure::Refused(error) => return Err(error),
                Failure::NotSent(error) => error,
                Failure::Broken(why) if is_spent || repeat == Repeat::Never => {
                    return Err(self.explain(&why).await);
                }
                Failure::Broken(why) => {
                    may_have_arrived = true;
                    unreachable_sandbox(&self.sandbox.key, &why)
                }
            };
            let tried = sandbox.receipt(false);
            let has_changed = |latest: &SandboxRecord| latest.receipt(false).version > tried.version;
            let latest = self.view.wait_for(&tried, sleep(backoff.next_delay()), has_changed).await?;
            // A move or a pause is no outage, however long it takes.
            if latest.is_moving() || !is_reachable(&latest) {
                failing_since = None;
                backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
                continue;
            }
            let limit = if may_have_arrived { RECONNECT_TIMEOUT } else { CONNECT_TIMEOUT };
            if failing_since.get_or_insert_with(Instant::now).elapsed() > limit {
                return Err(error);
            }
        }
    }

    /// Waits out a move or a pause. Only an idle sandbox is woken, since any other pause was meant to stop calls.
    async fn once_reachable(&self) -> Result<Arc<SandboxRecord>, ApiError> {
        let receipt = self.sandbox.receipt(false);
        let is_decided = |latest: &SandboxRecord| {
            is_reachable(latest)
                || is_idle(latest)
                || latest.ending().is_some()
                || check_has_memory(latest).is_err()
        };
        let mut backoff = None;
        loop {
            let latest = self.view.wait_for(&receipt, pending(), is_decided).await?;
            if is_reachable(&latest) {
                return Ok(latest);
            }
            latest.refusal_if_over().map_or_else(|| check_has_memory(&latest), Err)?;
            match &mut backoff {
                None => backoff = Some(Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY)),
                // The last wake found no room.
                Some(backoff) => backoff.wait().await,
            }
            Box::pin(self.tunnels.waker.wake(&latest)).await?;
        }
    }

    async fn attempt(
        &self,
        sandbox: &SandboxRecord,
        head: &Parts,
        body: &mut Outgoing,
        call: Option<OpenCall>,
    ) -> Result<Response<Incoming>, Failure> {
        let cut = CancellationToken::new();
        // A frozen guest closes nothing, so the tunnel of a caller who gives up must be ended from here.
        let unanswered = cut.clone().drop_guard();
        let wanted = TunnelRequest {
            is_transfer: is_transfer(head, body),
            ..TunnelRequest::new(self.sandbox.uid, Service::Guest)
        };
        let opened = self.tunnels.open(sandbox, wanted, self.token.clone(), cut.clone()).await;
        let Tunnel { stream, outcome } = opened.map_err(|error| match error.code {
            ErrorCode::NoLeader | ErrorCode::SandboxUnreachable | ErrorCode::NotFound => {
                Failure::NotSent(error)
            }
            _ => Failure::Refused(error),
        })?;
        let until_cut = async move {
            let _call = call;
            cut.cancelled().await;
        };
        let exchanging = async {
            let mut connection = Connection::open(stream, until_cut).await?;
            let body = match body {
                Outgoing::Kept(bytes) => Body::from(bytes.clone()),
                // Once the guest has answered on this very tunnel, its agent counts the transfer, and a move waits.
                Outgoing::Streamed(body) => {
                    connection
                        .probe(request_for(head_for(hyper::Method::GET, HEALTH_PATH), Body::empty()))
                        .await?;
                    body.take().unwrap_or_default()
                }
            };
            connection.send(request_for(head.clone(), body)).await
        };
        let limit = self.answer_timeout.unwrap_or(Duration::MAX);
        let key = &self.sandbox.key;
        match timeout(limit, exchanging).await {
            Ok(Ok(mut answer)) => {
                // For whoever takes the connection over.
                answer.extensions_mut().insert(unanswered.disarm());
                Ok(answer)
            }
            Err(_) if self.has_stood_still_since(sandbox) => Err(Failure::Broken(NO_ANSWER.to_owned())),
            Err(_) => Err(Failure::Refused(unreachable_sandbox(key, &format!("{NO_ANSWER} in {limit:?}")))),
            Ok(Err(error)) if error.is_user() && is_from_body(&error) => Err(Failure::Refused(broke_off())),
            Ok(Err(_)) => Err(match timeout(END_TIMEOUT, outcome).await {
                Ok(Ok(Err(error @ TunnelError::NoAgent))) => {
                    let error = unreachable_sandbox(key, &error.to_string());
                    if self.has_guest(sandbox) { Failure::NotSent(error) } else { Failure::Refused(error) }
                }
                Ok(Ok(Err(TunnelError::Broken(why)))) if why == SANDBOX_AWAY => {
                    Failure::NotSent(unreachable_sandbox(key, &why))
                }
                Ok(Ok(Err(error))) => Failure::Broken(error.to_string()),
                _ => Failure::Broken(NO_ANSWER.to_owned()),
            }),
        }
    }

    /// Whether a move or an idle pause, which no caller is to notice, may have kept the guest from answering.
    fn has_stood_still_since(&self, earlier: &SandboxRecord) -> bool {
        self.view.sandbox_by_uid(earlier.uid).is_some_and(|latest| {
            earlier.is_moving()
                || earlier.resumption().is_some()
                || latest.is_moving()
                || is_idle(&latest)
                || latest.worker() != earlier.worker()
        })
    }

    /// A simulated worker, or another program's agent, never listens for tunnels.
    fn has_guest(&self, sandbox: &SandboxRecord) -> bool {
        let worker = sandbox.worker().and_then(|worker| self.view.worker(worker).ok());
        worker.is_none_or(|worker| {
            worker.status.labels.get(DRIVER_LABEL).is_some_and(|driver| driver != "simulated")
        })
    }

    /// For a stream that its client must take up again. The client is told only once that can work, since it would
    /// take a long pause for an outage.
    pub(super) async fn explain_break(&self) -> ApiError {
        let is_explained = |latest: &SandboxRecord| {
            latest.ending().is_some() || latest.worker() != self.sandbox.worker() || latest.is_moving()
        };
        let _ = self.view.wait_for(&self.sandbox.receipt(false), sleep(END_TIMEOUT), is_explained).await;
        let broke = || unreachable_sandbox(&self.sandbox.key, "the connection broke: connect again");
        self.once_reachable().await.err().unwrap_or_else(broke)
    }

    /// The likeliest reason for a broken stream is that the sandbox has ended.
    pub(super) async fn explain(&self, why: &str) -> ApiError {
        let has_ended = |sandbox: &SandboxRecord| sandbox.ending().is_some();
        let latest = self.view.wait_for(&self.sandbox.receipt(false), sleep(END_TIMEOUT), has_ended).await;
        let ended = latest.map_or_else(Some, |latest| latest.refusal_if_over());
        ended.unwrap_or_else(|| unreachable_sandbox(&self.sandbox.key, why))
    }
}

/// hyper also blames its user when the connection's task is dropped, as when a tunnel is cut.
fn is_from_body(error: &hyper::Error) -> bool {
    error.is_body_write_aborted()
        || std::error::Error::source(error).is_some_and(|cause| cause.is::<axum::Error>())
}

pub(super) async fn read_if_small(
    head: &Parts,
    body: Body,
    allocation: &Allocation,
) -> Result<Payload, ApiError> {
    let most_bytes = match Rpc::at(head.uri.path()) {
        Some(Rpc::Process(Method::StreamInput)) => return Ok(Payload::Streamed(body)),
        Some(_) => KEPT_RPC_BYTES,
        None => KEPT_UPLOAD_BYTES,
    };
    if body.size_hint().lower() > most_bytes as u64 {
        return Ok(Payload::Streamed(body));
    }
    let mut pieces = body.into_data_stream();
    let mut start = Vec::new();
    let reading = async {
        while start.len() <= most_bytes {
            let Some(piece) = pieces.try_next().await.map_err(|_| broke_off())? else { return Ok(true) };
            start.extend_from_slice(&piece);
            allocation.note_progress();
            allocation.set(start.len());
        }
        Ok(false)
    };
    let is_whole = tokio::select! {
        is_whole = reading => is_whole,
        error = allocation.until_cut() => Err(error),
    }?;
    allocation.set(0);
    Ok(match is_whole {
        true => Payload::Kept(start.into()),
        false => Payload::Streamed(Body::from_stream(stream::iter([Ok(Bytes::from(start))]).chain(pieces))),
    })
}
