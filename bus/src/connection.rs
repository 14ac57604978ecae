//! A connection to NATS that comes back by itself.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::response::Response;
use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event};
use backon::{BackoffBuilder, Retryable};
use sandfleet_events::{ApiError, Encoding, ErrorBody, MAX_MESSAGE_BYTES, RegionId, TokenId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::drops::Drops;
use crate::error::BusError;
use crate::reminder::Reminder;
use crate::retry::retry_policy;
use crate::subjects::{HUB, SHARED_API, Subjects};
use crate::url::NatsUrl;
use crate::version::{MAINTAINED_NATS_VERSION, is_supported_version};

pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(5);
/// A stream that has no leader does not answer at all.
const API_TIMEOUT: Duration = Duration::from_secs(4);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// A program that starts together with NATS should not be much later than NATS.
const MAX_CONNECT_DELAY: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub struct Bus {
    pub nats: async_nats::Client,
    pub subjects: Subjects,
    pub drops: Arc<Drops>,
    /// Set if the connection logged in with a sandfleet token, and so has only that role's subjects.
    pub token: Option<TokenId>,
    /// Changes whenever the connection is lost or regained.
    pub is_connected: watch::Receiver<bool>,
    /// The threads that read and write the connection.
    pub runtime: Handle,
    /// Whether calls about streams go to the hub.
    pub(crate) is_at_hub: bool,
    pub(crate) url: Arc<NatsUrl>,
    pub(crate) name: Arc<str>,
}

impl Bus {
    /// `name` shows in NATS's list of connections.
    pub async fn connect(url: &NatsUrl, region: RegionId, name: &str) -> Result<Self, BusError> {
        Self::connect_with(url.options()?, url, region, name, Arc::default()).await
    }

    /// Another connection, so that bulk or a flood on one is never ahead of what the other carries. It starts
    /// on the same NATS node, so that the loss of another node breaks neither.
    pub async fn sibling(&self, purpose: &str) -> Result<Self, BusError> {
        let url = self.url.starting_at(&self.nats.server_info());
        let options = url.options()?.retain_servers_order();
        let name = format!("{} {purpose}", self.name);
        let sibling =
            Self::connect_with(options, &url, self.subjects.0.clone(), &name, Arc::clone(&self.drops));
        Ok(Self { is_at_hub: self.is_at_hub, ..sibling.await? })
    }

    pub async fn sibling_with_retries(&self, purpose: &str) -> Result<Self, BusError> {
        with_retries(|| self.sibling(purpose)).await
    }

    async fn connect_with(
        options: ConnectOptions,
        url: &NatsUrl,
        region: RegionId,
        name: &str,
        drops: Arc<Drops>,
    ) -> Result<Self, BusError> {
        let (connection, is_connected) = watch::channel(true);
        let drops_seen = Arc::clone(&drops);
        let options = options
            .name(name)
            .ping_interval(PING_INTERVAL)
            .reconnect_delay_callback(reconnect_delay)
            .event_callback(move |event| {
                note_event(&event, &connection, &drops_seen);
                std::future::ready(())
            });
        let nats = options.connect(url.addresses()).await.map_err(|error| why_not_connected(url, &error))?;

        let info = nats.server_info();
        if !is_supported_version(&info.version) {
            return Err(BusError::Unusable(format!(
                "NATS at {url} is version {}: use {MAINTAINED_NATS_VERSION} or later",
                info.version
            )));
        }
        if info.max_payload < MAX_MESSAGE_BYTES {
            return Err(BusError::Unusable(format!(
                "NATS at {url} has max_payload {}: set it to 1MB or more",
                info.max_payload
            )));
        }
        Ok(Self {
            nats,
            subjects: Subjects(region),
            drops,
            token: url.token(),
            is_connected,
            runtime: Handle::current(),
            is_at_hub: false,
            url: Arc::new(url.clone()),
            name: name.into(),
        })
    }

    /// Waits for NATS to come up. Only a fault that needs an operator is an error.
    pub async fn connect_with_retries(
        url: &NatsUrl,
        region: &RegionId,
        name: &str,
    ) -> Result<Self, BusError> {
        with_retries(|| Self::connect(url, region.clone(), name)).await
    }

    /// What the subjects of JetStream's API start with.
    pub(crate) fn api_prefix(&self) -> String {
        match self.token {
            Some(_) => SHARED_API.to_owned(),
            None if self.is_at_hub => format!("$JS.{HUB}.API"),
            None => "$JS.API".to_owned(),
        }
    }

    pub fn jetstream(&self) -> async_nats::jetstream::Context {
        let mut jetstream = async_nats::jetstream::with_prefix(self.nats.clone(), &self.api_prefix());
        jetstream.set_timeout(API_TIMEOUT);
        jetstream
    }

    /// Asks the leader. The inner error is its refusal.
    pub async fn request<T: DeserializeOwned>(
        &self,
        subject: String,
        body: &impl Serialize,
    ) -> Result<Result<T, ApiError>, BusError> {
        let answer = self.nats.request(subject, Encoding::MessagePack.encode(body).into()).await;
        let answer = answer.map_err(BusError::while_doing("reach the leading server"))?.payload;
        Ok(match Encoding::MessagePack.decode(&answer) {
            Ok(ErrorBody { error, .. }) => Err(error),
            Err(_) => Encoding::MessagePack.decode(&answer),
        })
    }

    /// Calls JetStream's API. A refusal is in the answer.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        what: &str,
        subject: String,
        body: Value,
    ) -> Result<Response<T>, BusError> {
        self.jetstream().request(subject, &body).await.map_err(BusError::while_doing(what))
    }

    /// As [`Self::call`], where a refusal is an error.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        what: &str,
        subject: String,
        body: Value,
    ) -> Result<T, BusError> {
        match self.call(what, subject, body).await? {
            Response::Ok(answer) => Ok(answer),
            Response::Err { error } => Err(BusError::while_doing(what)(error)),
        }
    }
}

async fn with_retries<Connecting: Future<Output = Result<Bus, BusError>>>(
    connect: impl FnMut() -> Connecting,
) -> Result<Bus, BusError> {
    let mut reminder = Reminder::default();
    let warn = move |error: &BusError, _| {
        if reminder.is_due(&error.to_string()) {
            tracing::warn!("{error}. Still trying");
        }
    };
    connect
        .retry(retry_policy(FIRST_RETRY_DELAY, MAX_CONNECT_DELAY))
        .when(BusError::is_transient)
        .notify(warn)
        .await
}

/// The client counts its attempts from 1, and the first is made at once.
fn reconnect_delay(attempt: usize) -> Duration {
    let Some(retry) = attempt.checked_sub(2) else { return Duration::ZERO };
    // The delays have stopped growing long before the 16th.
    retry_policy(FIRST_RETRY_DELAY, MAX_RECONNECT_DELAY).build().nth(retry.min(16)).unwrap_or_default()
}

fn why_not_connected(url: &NatsUrl, error: &ConnectError) -> BusError {
    match error.kind() {
        // NATS says the same whether a server refused the token or none answered.
        ConnectErrorKind::AuthorizationViolation if url.token().is_some() => BusError::Unavailable(format!(
            "NATS at {url} refused the token: it has expired, was revoked or is of the wrong role, \
             its tenant is at its max_connections, or no server runs"
        )),
        ConnectErrorKind::AuthorizationViolation if !url.has_credentials() => BusError::Unusable(format!(
            "NATS at {url} needs credentials: give an agent SANDFLEET_JOIN_TOKEN, and `audit` or an \
             executor a --token of that role. A server's URL needs its user and password"
        )),
        ConnectErrorKind::Tls => BusError::Unavailable(format!(
            "cannot use TLS with NATS at {url} ({error}): check its certificate, and --ca-file"
        )),
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => BusError::Unusable(
            format!("NATS at {url} refused the credentials: put the right user and password in the URL"),
        ),
        _ => BusError::Unavailable(format!("cannot reach NATS at {url} ({error}): check that it runs")),
    }
}

fn note_event(event: &Event, connection: &watch::Sender<bool>, drops: &Drops) {
    let set = |is_up: bool| connection.send_if_modified(|was_up| std::mem::replace(was_up, is_up) != is_up);
    match event {
        Event::Connected if set(true) => tracing::info!("connected to NATS again"),
        Event::Disconnected if set(false) => tracing::warn!("lost the connection to NATS"),
        Event::ClientError(error) if error.to_string().contains("authorization") => drops.warn(
            "logins",
            "NATS refused the credentials: no server runs, or they were revoked and new ones are needed",
        ),
        Event::SlowConsumer(_) => drops.note("subscriptions", "messages came faster than they were read"),
        Event::ServerError(error) => drops.note("publishes", &format!("NATS refused it: {error}")),
        _ => {}
    }
}
