//! The HTTP API, from the outside.

mod call;
mod command;
mod outage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Request, Response};
use sandfleet_bus::Security;
use sandfleet_events::{ApiError, ErrorBody, ErrorCode, Page, RegionId, TenantId, tolerantly};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use crate::everywhere::Scope;
use crate::output;
use crate::transport::{Endpoint, RequestBody, Socket, Untrusted, speak_http};
pub use call::Call;
pub use command::Command;
pub use outage::OutOfReach;

const FAILOVER_PATIENCE: Duration = Duration::from_secs(20);
const FAILOVER_PAUSE: Duration = Duration::from_millis(200);
/// What is waited for outlives a restart of the server, so failures in a row are borne for this long.
const POLL_PATIENCE: Duration = Duration::from_mins(1);
const ANSWER_TIMEOUT: Duration = Duration::from_mins(2);
/// A full page of the largest sandboxes fits.
const MAX_ANSWER_BYTES: usize = 1 << 30;
const UNREADABLE: &str = "the server's answer cannot be read: check the URL";

#[derive(Clone)]
pub struct Client {
    servers: Arc<[Endpoint]>,
    /// Picks the server.
    failures: Arc<AtomicUsize>,
    /// Whether any server has ever taken a connection.
    has_answered: Arc<AtomicBool>,
    authorization: HeaderValue,
    shared_query: Vec<(&'static str, String)>,
}

/// A refusal that is not in the API's own form, such as a guest's or a proxy's.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {0}")]
pub struct OtherStatus(pub hyper::StatusCode);

impl Client {
    /// `urls` are joined by commas.
    pub fn new(urls: &str, token: &SecretString, security: &Security) -> anyhow::Result<Self> {
        let servers = urls.split(',').map(|url| Endpoint::new(url, security)).collect::<Result<_, _>>()?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.expose_secret().trim()))
            .context("the token holds a control character: copy it again")?;
        authorization.set_sensitive(true);
        Ok(Self {
            servers,
            failures: Arc::default(),
            has_answered: Arc::default(),
            authorization,
            shared_query: Vec::new(),
        })
    }

    pub fn within(mut self, region: Option<&Scope>, tenant: Option<&TenantId>) -> Self {
        self.shared_query.extend(region.map(|region| ("region", region.to_string())));
        self.shared_query.extend(tenant.map(|tenant| ("tenant", tenant.to_string())));
        self
    }

    /// With none, the server's own.
    pub fn in_region(&self, region: Option<&RegionId>) -> Self {
        let mut client = self.clone();
        client.shared_query.retain(|(name, _)| *name != "region");
        client.within(region.cloned().map(Scope::One).as_ref(), None)
    }

    /// Such as ` in region eu`, if it names one.
    pub fn region_clause(&self) -> String {
        let region = self.shared_query.iter().find(|(name, _)| *name == "region");
        output::or_empty(region.map(|(_, region)| format!(" in region {region}")))
    }

    /// Reads are then answered even with no leader.
    pub fn stale(mut self, is_stale: bool) -> Self {
        self.shared_query.extend(is_stale.then(|| ("stale", true.to_string())));
        self
    }

    fn server(&self) -> &Endpoint {
        &self.servers[self.failures.load(Relaxed) % self.servers.len()]
    }

    /// The next request goes to the next server.
    pub fn move_on(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// To the first server that can be reached.
    pub async fn socket(&self) -> anyhow::Result<Box<dyn Socket>> {
        for _ in 1..self.servers.len() {
            match self.server().connect().await {
                Ok(socket) => return Ok(socket),
                Err(_) => self.move_on(),
            }
        }
        self.server().connect().await
    }

    pub async fn connect<B: RequestBody>(&self) -> anyhow::Result<SendRequest<B>> {
        let socket = self.socket().await?;
        self.has_answered.store(true, Relaxed);
        speak_http(socket).await
    }

    pub fn request(&self, call: &Call) -> anyhow::Result<Request<Full<Bytes>>> {
        let (server, query) =
            (self.server(), serde_urlencoded::to_string([&call.query[..], &self.shared_query].concat())?);
        let request = Request::builder()
            .method(&call.method)
            .uri(format!("{}/v1/{}?{query}", server.base_path, call.path));
        let request = request.header(HOST, &server.address).header(AUTHORIZATION, &self.authorization);
        Ok(request.header(CONTENT_TYPE, "application/json").body(Full::new(call.body.clone()))?)
    }

    /// Waits for as long as the server takes, and gives a refusal as it came. `adapt` may change the body.
    pub async fn send<B: RequestBody>(
        &self,
        call: &Call,
        adapt: impl FnOnce(Request<Full<Bytes>>) -> Request<B>,
    ) -> anyhow::Result<Response<Incoming>> {
        let answer = self.connect().await?.send_request(adapt(self.request(call)?)).await;
        answer.map_err(|error| {
            anyhow!("the server at {} hung up ({error}). If it uses TLS, write https://", self.server())
        })
    }

    /// Likewise, but a refusal is an error that holds an `ApiError`.
    pub async fn open(&self, call: &Call) -> anyhow::Result<Incoming> {
        accepted(self.send(call, |request| request).await?).await
    }

    /// With several servers, a call that is safe to repeat outlasts the loss of one, and an election.
    pub async fn call<T: DeserializeOwned>(&self, call: &Call) -> anyhow::Result<T> {
        let (may_repeat, mut has_said) = (call.is_repeatable && self.servers.len() > 1, false);
        let (patience, give_up_at) = (
            if may_repeat { FAILOVER_PATIENCE / 2 } else { ANSWER_TIMEOUT },
            Instant::now() + FAILOVER_PATIENCE,
        );
        loop {
            let answer = timeout(patience, async { read(self.open(call).await?).await }).await;
            let answer =
                answer.with_context(|| format!("the server at {} did not answer", self.server())).flatten();
            let is_lost = |error: &anyhow::Error| {
                !error.is::<Untrusted>()
                    && error.downcast_ref::<ApiError>().is_none_or(|error| {
                        matches!(error.code, ErrorCode::NoLeader | ErrorCode::Unavailable)
                    })
            };
            if !(may_repeat && answer.as_ref().is_err_and(is_lost) && Instant::now() < give_up_at) {
                return decode(&answer?);
            }
            if let Some(error) = answer.err().filter(|_| !std::mem::replace(&mut has_said, true)) {
                output::note(format_args!("{error:#}. Trying the other servers"));
            }
            self.move_on();
            tokio::time::sleep(FAILOVER_PAUSE).await;
        }
    }

    /// Asks after `pause`, and again after each failure that may pass.
    pub async fn poll<T: DeserializeOwned>(&self, call: &Call, pause: Duration) -> anyhow::Result<T> {
        let mut paused = Duration::ZERO;
        loop {
            tokio::time::sleep(pause).await;
            match self.call(call).await {
                Err(error) if is_passing(&error) && paused < POLL_PATIENCE => paused += pause,
                outcome => return outcome,
            }
        }
    }

    /// Every page, as one.
    pub async fn all<T: DeserializeOwned>(&self, call: &Call) -> anyhow::Result<Page<T>> {
        let mut all: Page<T> = self.call(call).await?;
        while let Some(token) = all.next_page_token.take() {
            let page: Page<T> = self.call(&call.clone().with("page_token", [&token])).await?;
            ensure!(page.next_page_token != Some(token), "the server repeats a page");
            all.items.extend(page.items);
            all.next_page_token = page.next_page_token;
        }
        Ok(all)
    }
}

/// Whether the same request could succeed later: it is not a refusal, or one that says to try again.
pub fn is_passing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_none_or(|error| error.code.http_status() >= 429)
}

/// Whether the server refused with this code.
pub fn has_code(error: &anyhow::Error, code: ErrorCode) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.code == code)
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> anyhow::Result<T> {
    decode(&read(body).await?)
}

fn decode<T: DeserializeOwned>(answer: &[u8]) -> anyhow::Result<T> {
    tolerantly(|| serde_json::from_slice(answer)).context(UNREADABLE)
}

pub async fn read(body: Incoming) -> anyhow::Result<Bytes> {
    Ok(Limited::new(body, MAX_ANSWER_BYTES)
        .collect()
        .await
        .map_err(|error| anyhow!("the answer broke off: {error}"))?
        .to_bytes())
}

pub async fn accepted(answer: Response<Incoming>) -> anyhow::Result<Incoming> {
    let status = answer.status();
    if status.is_success() {
        return Ok(answer.into_body());
    }
    Err(match serde_json::from_slice::<ErrorBody>(&read(answer.into_body()).await?) {
        Ok(body) => body.error.into(),
        Err(_) => OtherStatus(status).into(),
    })
}
