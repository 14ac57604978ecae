//! Calls to the HTTP API, with failover between servers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::{Context, ensure};
use backon::Retryable;
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response};
use reqwest::Body;
use rustls::ClientConfig;
use sandfleet_bus::Security;
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{ApiError, ErrorCode, Page, RegionId, TenantId};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::answer::{accepted, decode, is_passing, read};
use super::body::{RequestBody, SharedBody};
use super::call::Call;
use super::transport::{Endpoint, Reuse, Untrusted, connection_pool, tls_config};
use crate::output;
use crate::scope::Scope;

const FAILOVER_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_FAILOVER_DELAY: Duration = Duration::from_millis(100);
const MAX_FAILOVER_DELAY: Duration = Duration::from_millis(400);
/// What is polled for outlives a restart of the server, so a poll is retried for this long.
const POLL_RETRY_TIMEOUT: Duration = Duration::from_mins(1);
const ANSWER_TIMEOUT: Duration = Duration::from_mins(2);

/// Clones share their connections, and their choice of a server.
#[derive(Clone)]
pub struct Client {
    pool: reqwest::Client,
    /// With several servers, for a request that is sent only once. A new connection finds a vanished machine while
    /// the next server can still be tried, and an idle connection would not.
    single_use: Option<reqwest::Client>,
    tls: Arc<ClientConfig>,
    servers: Arc<[Endpoint]>,
    /// Picks the server.
    failures: Arc<AtomicUsize>,
    /// Whether any server has ever taken a connection.
    pub(super) has_connected: Arc<AtomicBool>,
    authorization: HeaderValue,
    shared_query: Vec<(&'static str, String)>,
}

impl Client {
    /// `urls` are joined by commas.
    pub fn new(urls: &str, token: &SecretString, security: &Security) -> anyhow::Result<Self> {
        let servers: Arc<[_]> =
            urls.split(',').map(|url| Endpoint::new(url, security)).collect::<Result<_, _>>()?;
        let tls = tls_config(security, servers.iter().any(|server| server.is_tls))?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.expose_secret().trim()))
            .context("the token holds a control character: copy it again")?;
        authorization.set_sensitive(true);
        Ok(Self {
            pool: connection_pool(&tls, Reuse::IdleConnections)?,
            single_use: (servers.len() > 1).then(|| connection_pool(&tls, Reuse::Nothing)).transpose()?,
            tls,
            servers,
            failures: Arc::default(),
            has_connected: Arc::default(),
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

    /// Such as ` in region eu`, or nothing if the client names no region.
    pub fn region_clause(&self) -> String {
        let region = self.shared_query.iter().find(|(name, _)| *name == "region");
        output::or_empty(region.map(|(_, region)| format!(" in region {region}")))
    }

    /// Reads are then answered even with no leader.
    pub fn stale(mut self, is_stale: bool) -> Self {
        self.shared_query.extend(is_stale.then(|| ("stale", true.to_string())));
        self
    }

    /// The server that the next request goes to.
    pub fn server(&self) -> &Endpoint {
        &self.servers[self.failures.load(Relaxed) % self.servers.len()]
    }

    pub fn tls(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.tls)
    }

    /// The next request goes to the next server.
    pub fn move_on(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// The request's URI is a path, and names no server yet.
    pub fn request(&self, call: &Call) -> anyhow::Result<Request<Full<Bytes>>> {
        let query = serde_urlencoded::to_string([&call.query[..], &self.shared_query].concat())?;
        let request = Request::builder()
            .method(&call.method)
            .uri(format!("/v1/{}?{query}", call.path))
            .header(AUTHORIZATION, &self.authorization)
            .header(CONTENT_TYPE, "application/json");
        Ok(request.body(Full::new(call.body.clone()))?)
    }

    /// Sends to the first server that can be reached, waits for as long as that takes, and gives a refusal as it
    /// came. `adapt` may change the headers and the body.
    pub async fn send<B: RequestBody>(
        &self,
        call: &Call,
        adapt: impl FnOnce(Request<Full<Bytes>>) -> Request<B>,
    ) -> anyhow::Result<Response<Body>> {
        self.send_through(self.single_use.as_ref().unwrap_or(&self.pool), adapt(self.request(call)?)).await
    }

    async fn send_through<B: RequestBody>(
        &self,
        pool: &reqwest::Client,
        request: Request<B>,
    ) -> anyhow::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = SharedBody::new(body);
        let mut untried = self.servers.len();
        loop {
            let server = self.server();
            let request = pool.request(head.method.clone(), server.url(&head.uri)?);
            untried -= 1;
            match request.headers(head.headers.clone()).body(body.lend()).send().await {
                Ok(answer) => {
                    self.has_connected.store(true, Relaxed);
                    return Ok(answer.into());
                }
                Err(error) if error.is_connect() && untried > 0 => self.move_on(),
                Err(error) => return Err(server.explain(error)),
            }
        }
    }

    /// As [`Self::send`], but a refusal is an error that holds an `ApiError`.
    pub async fn open(&self, call: &Call) -> anyhow::Result<Body> {
        accepted(self.send(call, |request| request).await?).await
    }

    /// With several servers, a call that is safe to repeat outlasts the loss of one, and an election.
    pub async fn call<T: DeserializeOwned>(&self, call: &Call) -> anyhow::Result<T> {
        let may_repeat = call.is_repeatable && self.servers.len() > 1;
        let attempt_timeout = if may_repeat { FAILOVER_TIMEOUT / 2 } else { ANSWER_TIMEOUT };
        let give_up_at = Instant::now() + FAILOVER_TIMEOUT;
        let mut is_announced = false;
        let pool = self.single_use.as_ref().filter(|_| !may_repeat).unwrap_or(&self.pool);
        let attempt = || async {
            let asking =
                async { read(accepted(self.send_through(pool, self.request(call)?).await?).await?).await };
            let answer = timeout(attempt_timeout, asking).await;
            answer.with_context(|| format!("the server at {} did not answer", self.server()))?
        };
        let answer = attempt
            .retry(retry_policy(FIRST_FAILOVER_DELAY, MAX_FAILOVER_DELAY))
            .when(|error| may_repeat && another_server_may_answer(error) && Instant::now() < give_up_at)
            .notify(|error, _| {
                if !std::mem::replace(&mut is_announced, true) {
                    output::note(format_args!("{error:#}. Trying the other servers"));
                }
                self.move_on();
            });
        decode(&answer.await?)
    }

    /// Asks after `interval`, and again after each failure that may pass.
    pub async fn poll<T: DeserializeOwned>(&self, call: &Call, interval: Duration) -> anyhow::Result<T> {
        tokio::time::sleep(interval).await;
        let policy = retry_policy(interval, interval * 4).with_total_delay(Some(POLL_RETRY_TIMEOUT));
        (|| self.call(call)).retry(policy).when(is_passing).await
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

fn another_server_may_answer(error: &anyhow::Error) -> bool {
    let is_servers_fault =
        |error: &ApiError| matches!(error.code, ErrorCode::NoLeader | ErrorCode::Unavailable);
    !error.is::<Untrusted>() && error.downcast_ref().is_none_or(is_servers_fault)
}
