//! Request and reply, the work queue, and the event feed, with types.

mod secrets;
mod usage;
mod volumes;
mod webhooks;

mod builds;
mod links;
mod metrics;

use std::fmt;
use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sandfleet_events::frame::FrameError;
use sandfleet_events::{
    ApiError, Claim, Encoding, ErrorBody, ErrorCode, Exec, ExecId, ExecResult, FeedFilter, FeedItem, Fork,
    Forks, Logs, MoveOptions, NewSnapshot, Page, PauseOptions, PauseWait, RegionId, Renewal, ResumeOptions,
    Sandbox, SandboxId, SandboxQuery, Template, TenantId, tolerantly,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::connection::Bus;
use crate::error::BusError;
use crate::log::{EventLog, LogEntry};
use crate::retry::Backoff;
use crate::subjects::last_token;
use crate::url::{NatsUrl, Security};
use crate::verbs::{
    DEFAULT_CLAIM_TIMEOUT, DEFAULT_RENEW_TIMEOUT, DEFAULT_SAVE_TIMEOUT, ExecAnswer, ExecRequest, ForkRequest,
    MoveRequest, Named, PauseRequest, RenewRequest, ResumeRequest, SnapshotRequest,
};

/// How long an answer may take, beyond the time that the request asks the server to wait.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// For a sandbox's files and memory to be stored.
const COPY_TIMEOUT: Duration = Duration::from_mins(5);
/// A request to a server that dies is never answered, so `exec` asks for a sign of life this often.
const EXEC_WAIT: Duration = Duration::from_secs(5);
/// As long as a guest keeps a result for a caller that is away.
const EXEC_RETRY_TIMEOUT: Duration = Duration::from_mins(5);
const FIRST_EXEC_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_EXEC_RETRY_DELAY: Duration = Duration::from_millis(400);

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The request was refused.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// No usable answer came. A write may or may not have taken effect.
    #[error("{0}")]
    Transport(String),
}

#[doc(hidden)]
impl From<BusError> for ClientError {
    fn from(error: BusError) -> Self {
        Self::Transport(error.to_string())
    }
}

/// Acts as one tenant in one region. Clones share a connection, which comes back by itself when lost.
#[derive(Clone)]
pub struct Client {
    bus: Bus,
    tenant: TenantId,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("region", &self.bus.subjects.0).field("tenant", &self.tenant).finish()
    }
}

impl Client {
    /// Connects to `nats://TOKEN@HOST:PORT`, or with `USER:PASSWORD@`, as tenant `default`. Off loopback, write `tls://`.
    /// Several URLs may be joined by commas.
    pub async fn connect(url: &str, region: RegionId) -> Result<Self, ClientError> {
        Self::connect_with(url, region, Security::default()).await
    }

    pub async fn connect_with(url: &str, region: RegionId, security: Security) -> Result<Self, ClientError> {
        let url = url.parse::<NatsUrl>()?.secured_by(security);
        Ok(Self { bus: Bus::connect(&url, region, "sandfleet client").await?, tenant: TenantId::default() })
    }

    /// With a token, NATS drops whatever is sent as another tenant than its own.
    #[must_use]
    pub fn as_tenant(&self, tenant: TenantId) -> Self {
        Self { bus: self.bus.clone(), tenant }
    }

    /// Gives the sandbox once it meets the claim's `wait`, or as it stands after its `timeout`.
    pub async fn claim(&self, claim: Claim) -> Result<Sandbox, ClientError> {
        self.request("claim", &claim, claim.timeout.unwrap_or(DEFAULT_CLAIM_TIMEOUT)).await
    }

    /// Stores a claim in the work queue, where it waits for a server if none leads. It needs an `id`.
    /// A later refusal is a `ClaimRefused` event.
    pub async fn enqueue(&self, claim: Claim) -> Result<(), ClientError> {
        if claim.clone().validate()?.id.is_none() {
            return Err(ApiError::invalid("id: a claim on the work queue needs one").into());
        }
        let payload = Encoding::MessagePack.encode(&claim).into();
        let sent = self.bus.jetstream().publish(self.bus.subjects.claims(&self.tenant), payload).await;
        let ack = sent.map_err(BusError::while_doing("send the claim"))?;
        ack.await.map_err(BusError::while_doing("store the claim"))?;
        Ok(())
    }

    pub async fn get(&self, id: &SandboxId) -> Result<Sandbox, ClientError> {
        self.request("get", &Named { id: id.clone() }, Duration::ZERO).await
    }

    pub async fn list(&self, query: &SandboxQuery) -> Result<Page<Sandbox>, ClientError> {
        self.request("list", query, Duration::ZERO).await
    }

    /// The new deadline is promised only if the answer's `status.confirmed` is true.
    pub async fn renew(&self, id: &SandboxId, renewal: Renewal) -> Result<Sandbox, ClientError> {
        let Renewal { ttl_seconds, shutdown_time, .. } = renewal;
        let request = RenewRequest { id: id.clone(), ttl_seconds, shutdown_time, timeout: None };
        self.request("renew", &request, DEFAULT_RENEW_TIMEOUT).await
    }

    /// The pause is in force only if the answer's `status.confirmed` is true. The sandbox is saved in the background.
    pub async fn pause(&self, id: &SandboxId) -> Result<Sandbox, ClientError> {
        self.pause_with(id, PauseOptions::default(), PauseWait::Frozen).await
    }

    /// Gives the sandbox once it meets `wait`, or as it stands after a minute: see its `status.saved` and
    /// `status.worker`. If the save fails, the error says why, and the sandbox stays paused on its worker.
    pub async fn pause_with(
        &self,
        id: &SandboxId,
        options: PauseOptions,
        wait: PauseWait,
    ) -> Result<Sandbox, ClientError> {
        let wait = Some(wait).filter(|&wait| wait != PauseWait::Frozen);
        let request = PauseRequest { id: id.clone(), memory: options.memory, wait, timeout: None };
        self.request("pause", &request, wait.map_or(DEFAULT_RENEW_TIMEOUT, |_| DEFAULT_SAVE_TIMEOUT)).await
    }

    /// With the default `renewal`, it gets the ttl that it was claimed with.
    pub async fn resume(&self, id: &SandboxId, renewal: Renewal) -> Result<Sandbox, ClientError> {
        let mut options = ResumeOptions::default();
        options.ttl_seconds = renewal.ttl_seconds;
        options.shutdown_time = renewal.shutdown_time;
        self.resume_with(id, options).await
    }

    /// A hibernated sandbox is placed like a claim, and may still be `pending` after a minute. One whose memory is
    /// gone is refused as a `conflict`, unless `options.memory` is false.
    pub async fn resume_with(&self, id: &SandboxId, options: ResumeOptions) -> Result<Sandbox, ClientError> {
        let ResumeOptions { ttl_seconds, shutdown_time, memory, .. } = options;
        let request = ResumeRequest {
            id: id.clone(),
            ttl_seconds,
            shutdown_time,
            timeout: None,
            memory,
            is_wake: false,
        };
        // A fresh start may have to wait for a save first.
        let waits = if memory == Some(false) { 2 } else { 1 };
        self.request("resume", &request, DEFAULT_SAVE_TIMEOUT * waits).await
    }

    /// Gives the sandbox once it runs on another worker, or as it stands after a minute: see its `status.moves`.
    /// To name the worker takes the servers' own login.
    pub async fn move_sandbox(&self, id: &SandboxId, options: MoveOptions) -> Result<Sandbox, ClientError> {
        let request = MoveRequest { id: id.clone(), worker: options.worker, timeout: None };
        self.request("move", &request, DEFAULT_SAVE_TIMEOUT).await
    }

    /// Saves the sandbox as a template of its tenant. It goes on if no answer comes within 5 minutes.
    pub async fn snapshot(&self, id: &SandboxId, wanted: NewSnapshot) -> Result<Template, ClientError> {
        let request = SnapshotRequest { id: id.clone(), name: wanted.name, memory: wanted.memory };
        self.request("snapshot", &request, COPY_TIMEOUT).await
    }

    /// Gives each copy once it runs, or why it was refused. With `fork.id` it is safe to repeat.
    pub async fn fork(&self, id: &SandboxId, fork: Fork) -> Result<Forks, ClientError> {
        let Fork { id: fork_id, count, ttl_seconds, memory, .. } = fork;
        let request = ForkRequest { id: id.clone(), fork_id, count, ttl_seconds, memory, timeout: None };
        self.request("fork", &request, COPY_TIMEOUT + DEFAULT_CLAIM_TIMEOUT).await
    }

    /// Safe to repeat.
    pub async fn release(&self, id: &SandboxId) -> Result<Sandbox, ClientError> {
        self.request("release", &Named { id: id.clone() }, Duration::ZERO).await
    }

    /// Runs the command once, and asks for the result again if a server, NATS or the agent restarts meanwhile.
    /// After an error, only a call with the same `exec.id` is sure not to run it again.
    pub async fn exec(&self, id: &SandboxId, exec: Exec) -> Result<ExecResult, ClientError> {
        let timeout = exec.validate()?;
        let Exec { command, stdin, timeout_seconds, id: own_id, .. } = exec;
        let exec_id = Some(own_id.clone().map_or_else(|| self.new_exec_id(), Ok)?);
        let mut request = ExecRequest {
            id: id.clone(),
            command,
            stdin,
            timeout_seconds,
            exec_id,
            wait: Some(EXEC_WAIT),
            is_repeat: false,
        };
        let mut may_have_run = false;
        let mut heard_at = Instant::now();
        let give_up_at = heard_at + timeout + ANSWER_TIMEOUT + EXEC_RETRY_TIMEOUT;
        let mut backoff = Backoff::new(FIRST_EXEC_RETRY_DELAY, MAX_EXEC_RETRY_DELAY);
        loop {
            let mut connection = self.bus.is_connected.clone();
            connection.mark_unchanged();
            let answer = tokio::select! {
                answer = self.request("exec", &request, EXEC_WAIT) => answer,
                Ok(()) = connection.changed() => Err(ClientError::Transport("the connection to NATS broke".to_owned())),
            };
            let error = match answer {
                Ok(ExecAnswer::Ended(result)) => return Ok(result),
                Ok(ExecAnswer::Unfinished { .. }) => {
                    may_have_run = true;
                    heard_at = Instant::now();
                    let why = format!(
                        "sandbox {id} did not give the command's result: it is paused, or out of reach"
                    );
                    ApiError::new(ErrorCode::SandboxUnreachable, why).into()
                }
                // The server or the sandbox may be of a release that knows no ids. Nothing has run.
                Err(ClientError::Api(error))
                    if error.code == ErrorCode::Invalid && own_id.is_none() && !may_have_run =>
                {
                    request.exec_id = None;
                    request.wait = None;
                    return self.request("exec", &request, timeout).await;
                }
                Err(ClientError::Api(error)) if is_worth_repeating(error.code, may_have_run) => error.into(),
                Err(error @ ClientError::Api(_)) => return Err(error),
                Err(error @ ClientError::Transport(_)) => {
                    may_have_run = true;
                    error
                }
            };
            let limit = if may_have_run { EXEC_RETRY_TIMEOUT } else { ANSWER_TIMEOUT };
            if heard_at.elapsed() > limit || Instant::now() > give_up_at {
                return Err(error);
            }
            request.is_repeat = may_have_run;
            backoff.wait().await;
        }
    }

    /// The last part of an inbox is unique to this call among all clients.
    fn new_exec_id(&self) -> Result<ExecId, ApiError> {
        last_token(&self.bus.nats.new_inbox()).parse()
    }

    pub async fn logs(&self, id: &SandboxId) -> Result<Logs, ClientError> {
        self.request("logs", &Named { id: id.clone() }, Duration::ZERO).await
    }

    /// Every event after index `after` that passes `filter`, without end. It reads the log itself, so it
    /// needs no server, but the servers' own login. After an error, call it again with the last index seen.
    /// Kinds of event from later releases come too.
    pub async fn events(
        &self,
        after: u64,
        filter: FeedFilter,
    ) -> Result<BoxStream<'static, Result<FeedItem, ClientError>>, ClientError> {
        if self.bus.token.is_some() {
            return Err(ApiError::new(
                ErrorCode::Forbidden,
                "a token cannot follow the log: use /v1/events over HTTP",
            )
            .into());
        }
        let log = EventLog::open(&self.bus).await?;
        log.check_kept(after).await?;
        let start = log.seek(after, log.last_sequence().await?).await?;
        let mut cursor = after;
        let frames = log.read_after(start).await?.map(move |entry| {
            let LogEntry { sequence, frame, bytes, .. } = entry?;
            let items = match frame {
                Ok(frame) if (1..frame.first_index - 1).contains(&cursor) => {
                    let message = format!("the log has been trimmed past event {cursor}: list again, and follow from that list's index");
                    return Err(ApiError::invalid(message).into());
                }
                Ok(frame) => Ok(filter.select(&frame, &mut cursor)),
                Err(FrameError::NotAFrame) => Ok(Vec::new()),
                Err(FrameError::Unknown(_)) => filter.select_later(&bytes, &mut cursor),
                Err(error) => Err(error),
            };
            let items = items
                .map_err(|error| ClientError::Transport(format!("cannot read frame {sequence}: {error}")))?;
            Ok::<_, ClientError>(stream::iter(items).map(Ok))
        });
        Ok(frames.try_flatten().boxed())
    }

    async fn request<T: DeserializeOwned>(
        &self,
        verb: &str,
        body: &impl Serialize,
        wait: Duration,
    ) -> Result<T, ClientError> {
        let payload = Encoding::MessagePack.encode(body).into();
        let request = Request::new().payload(payload).timeout(Some(wait.saturating_add(ANSWER_TIMEOUT)));
        let answer = self.bus.nats.send_request(self.bus.subjects.api(&self.tenant, verb), request).await;
        let answer = answer.map_err(|error| match error.kind() {
            RequestErrorKind::NoResponders => ApiError::no_leader(format!(
                "no server leads region {}: start one, or try again",
                self.bus.subjects.0
            ))
            .into(),
            RequestErrorKind::MaxPayloadExceeded => {
                ApiError::new(ErrorCode::TooLarge, "the request is over 1 MiB: send less").into()
            }
            _ => ClientError::Transport(format!("no answer to {verb}: {error}")),
        })?;
        tolerantly(|| Encoding::MessagePack.decode(&answer.payload)).map_err(|unreadable| {
            match Encoding::MessagePack.decode::<ErrorBody>(&answer.payload) {
                Ok(body) => body.error.into(),
                Err(_) => {
                    ClientError::Transport(format!("the answer to {verb} cannot be read: {unreadable}"))
                }
            }
        })
    }
}

/// A refusal for load, or of a sandbox that is out of reach, is the caller's to handle unless the command may have run.
fn is_worth_repeating(code: ErrorCode, may_have_run: bool) -> bool {
    match code {
        ErrorCode::Overloaded | ErrorCode::SandboxUnreachable => may_have_run,
        other => other.http_status() == 503,
    }
}
