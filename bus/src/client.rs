//! Request and reply, the work queue, and the event feed, with types.

use std::fmt;
use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sandfleet_events::frame::FrameError;
use sandfleet_events::{
    ApiError, Claim, Encoding, ErrorBody, ErrorCode, Exec, ExecResult, FeedFilter, FeedItem, Logs, Page,
    RegionId, Renewal, Sandbox, SandboxId, SandboxQuery, TenantId, tolerantly,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connection::{Bus, BusError};
use crate::log::{EventLog, LogEntry};
use crate::url::{NatsUrl, Security};
use crate::verbs::{DEFAULT_CLAIM_TIMEOUT, DEFAULT_RENEW_TIMEOUT, ExecRequest, Named, RenewRequest};

/// How long an answer may take, beyond the time that the request asks the server to wait.
const PATIENCE: Duration = Duration::from_secs(10);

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
        self.grant("renew", id, renewal).await
    }

    /// It is in force only if the answer's `status.confirmed` is true.
    pub async fn pause(&self, id: &SandboxId) -> Result<Sandbox, ClientError> {
        self.request("pause", &Named { id: id.clone() }, DEFAULT_RENEW_TIMEOUT).await
    }

    /// With the default `renewal`, it gets the ttl that it was claimed with.
    pub async fn resume(&self, id: &SandboxId, renewal: Renewal) -> Result<Sandbox, ClientError> {
        self.grant("resume", id, renewal).await
    }

    async fn grant(&self, verb: &str, id: &SandboxId, renewal: Renewal) -> Result<Sandbox, ClientError> {
        let Renewal { ttl_seconds, shutdown_time, .. } = renewal;
        let request = RenewRequest { id: id.clone(), ttl_seconds, shutdown_time, timeout: None };
        self.request(verb, &request, DEFAULT_RENEW_TIMEOUT).await
    }

    /// Safe to repeat.
    pub async fn release(&self, id: &SandboxId) -> Result<Sandbox, ClientError> {
        self.request("release", &Named { id: id.clone() }, Duration::ZERO).await
    }

    pub async fn exec(&self, id: &SandboxId, exec: Exec) -> Result<ExecResult, ClientError> {
        let timeout = exec.validate()?;
        let Exec { command, stdin, timeout_seconds, .. } = exec;
        self.request("exec", &ExecRequest { id: id.clone(), command, stdin, timeout_seconds }, timeout).await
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
        let request = Request::new().payload(payload).timeout(Some(wait.saturating_add(PATIENCE)));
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
