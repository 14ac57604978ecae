//! Calls to the fleet's HTTP API, with one credential and for one tenant or all.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue, Method};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use reqwest::redirect::Policy;
use reqwest::{Body, Response, Url};
use rustls::ClientConfig;
use sandfleet_events::{ApiError, Digest, ErrorBody, ErrorCode, FeedItem, RegionId, TenantId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::namespaces::Namespaces;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Well under the server's own, so that it seldom closes a connection just as a request is sent on it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// A quiet feed has a comment every 15 s.
const FEED_TIMEOUT: Duration = Duration::from_secs(40);

/// The fleet's servers, and the connections that all callers share.
pub struct Servers {
    pool: reqwest::Client,
    /// Each ends in `/v1/`, and there is at least one.
    urls: Vec<Url>,
    /// Picks the server.
    failures: AtomicUsize,
    region: Option<RegionId>,
    pub(crate) namespaces: Namespaces,
}

#[derive(Clone)]
pub struct Credential {
    authorization: HeaderValue,
    pub(crate) digest: Digest,
    /// It is the adapter's, so its refusal is no fault of the caller's.
    is_own: bool,
}

#[derive(Clone)]
pub struct Fleet {
    servers: Arc<Servers>,
    credential: Credential,
    tenant: Option<TenantId>,
    lists_bare: bool,
}

impl Servers {
    /// Each URL ends in `/v1/`.
    pub fn new(
        urls: Vec<Url>,
        tls: &ClientConfig,
        region: Option<RegionId>,
        namespaces: Namespaces,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(!urls.is_empty(), "no server is named: set SANDFLEET_URL");
        // Every request has a token, so none follows a redirect or goes to a proxy that the environment names.
        let pool = reqwest::Client::builder()
            .tls_backend_preconfigured(tls.clone())
            .redirect(Policy::none())
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .build()?;
        Ok(Self { pool, urls, failures: AtomicUsize::new(0), region, namespaces })
    }
}

impl Credential {
    /// None if no header can carry it.
    pub(crate) fn of_caller(token: &str) -> Option<Self> {
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim())).ok()?;
        authorization.set_sensitive(true);
        Some(Self { authorization, digest: Digest::of_token(token), is_own: false })
    }

    pub(crate) fn of_adapter(token: &str) -> Option<Self> {
        Self::of_caller(token).map(|credential| Self { is_own: true, ..credential })
    }
}

impl Fleet {
    pub(crate) fn new(servers: &Arc<Servers>, credential: Credential, tenant: Option<TenantId>) -> Self {
        Self { servers: Arc::clone(servers), credential, tenant, lists_bare: true }
    }

    /// None stands for all namespaces.
    pub fn tenant(&self) -> Option<&TenantId> {
        self.tenant.as_ref()
    }

    pub fn in_tenant(&self, tenant: TenantId) -> Self {
        Self { tenant: Some(tenant), ..self.clone() }
    }

    pub(crate) fn without_bare(self) -> Self {
        Self { lists_bare: false, ..self }
    }

    /// Whether its lists also have the sandboxes that were claimed by other means.
    pub fn lists_bare(&self) -> bool {
        self.lists_bare
    }

    /// Whether that tenant is a namespace.
    pub fn shows(&self, tenant: &TenantId) -> bool {
        self.shows_namespace(tenant.as_str())
    }

    pub(crate) fn shows_namespace(&self, namespace: &str) -> bool {
        self.servers.namespaces.tenant_of(namespace).is_ok()
    }

    pub(crate) fn credential(&self) -> &Credential {
        &self.credential
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<T, ApiError> {
        self.call(Method::GET, path, query, &()).await
    }

    /// `&()` sends no body.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: &impl Serialize,
    ) -> Result<T, ApiError> {
        let mut body = serde_json::to_vec(body).map_err(unreadable)?;
        if body == b"null" {
            body.clear();
        }
        let answer = self.send(method, path, query, HeaderMap::new(), body.into()).await?;
        serde_json::from_slice(&answer.bytes().await.map_err(out_of_reach)?).map_err(unreadable)
    }

    /// `path` is what follows `/v1/`. A refusal is an error. A body that streams is offered to only one server.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        headers: HeaderMap,
        body: Body,
    ) -> Result<Response, ApiError> {
        let answer = self.send_raw(method, path, query, headers, body).await?;
        if answer.status().as_u16() < 300 { Ok(answer) } else { Err(self.refusal_in(answer).await) }
    }

    /// As [`Self::send`], and gives a refusal as it came.
    pub async fn send_raw(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        mut headers: HeaderMap,
        body: Body,
    ) -> Result<Response, ApiError> {
        let Servers { pool, urls, failures, .. } = &*self.servers;
        headers.insert(AUTHORIZATION, self.credential.authorization.clone());
        let mut request = reqwest::Request::new(method, urls[0].clone());
        *request.headers_mut() = headers;
        *request.body_mut() = Some(body);
        let mut untried = urls.len();
        loop {
            let failed = failures.load(Relaxed);
            *request.url_mut() = self.url(&urls[failed % urls.len()], path, query)?;
            untried -= 1;
            let spare = (untried > 0).then(|| request.try_clone()).flatten();
            let error = match pool.execute(request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            // Calls that fail together move on by only one server.
            let _ = failures.compare_exchange(failed, failed.wrapping_add(1), Relaxed, Relaxed);
            match spare {
                Some(spare) if error.is_connect() => request = spare,
                _ => return Err(out_of_reach(error)),
            }
        }
    }

    fn url(&self, server: &Url, path: &str, query: &[(&str, &str)]) -> Result<Url, ApiError> {
        let wanted = format!("{}{path}", server.path());
        let mut url = server.clone();
        url.set_path(&wanted);
        // A `..` would lead to another route, with the adapter's own token.
        if url.path() != wanted {
            return Err(ApiError::invalid(
                "a name has a dot segment or a character that a path cannot: use another",
            ));
        }
        let tenant = self.tenant.as_ref().map(|tenant| ("tenant", tenant.as_str()));
        let region = self.servers.region.as_ref().map(|region| ("region", region.as_str()));
        url.query_pairs_mut().extend_pairs(query).extend_pairs(tenant).extend_pairs(region);
        Ok(url)
    }

    async fn refusal_in(&self, answer: Response) -> ApiError {
        let status = answer.status();
        match answer.json::<ErrorBody>().await {
            Ok(ErrorBody { error, .. })
                if error.code == ErrorCode::Unauthenticated && self.credential.is_own =>
            {
                ApiError::unavailable(format!(
                    "the fleet refuses the token of `sandfleet kubernetes`: {error}"
                ))
            }
            Ok(ErrorBody { error, .. }) => error,
            Err(_) => ApiError::unavailable(format!("the fleet, or a proxy before it, answered {status}")),
        }
    }

    /// The events, in batches as they arrive.
    pub async fn feed(
        &self,
        query: &[(&str, &str)],
    ) -> Result<BoxStream<'static, Result<Vec<FeedItem>, ApiError>>, ApiError> {
        let answer = self.send(Method::GET, "events", query, HeaderMap::new(), Vec::new().into()).await?;
        let batches = stream::try_unfold((answer, Vec::new()), |(mut answer, mut unread)| async move {
            loop {
                let chunk = timeout(FEED_TIMEOUT, answer.chunk()).await;
                let chunk = chunk.map_err(|_| ApiError::unavailable("the fleet's feed has fallen silent"))?;
                let Some(chunk) = chunk.map_err(out_of_reach)? else { return Ok::<_, ApiError>(None) };
                unread.extend_from_slice(&chunk);
                let items = if chunk.contains(&b'\n') { take_items(&mut unread)? } else { Vec::new() };
                if !items.is_empty() {
                    return Ok(Some((items, (answer, unread))));
                }
            }
        });
        Ok(batches.boxed())
    }
}

/// Takes the whole lines of server-sent events off `unread`.
fn take_items(unread: &mut Vec<u8>) -> Result<Vec<FeedItem>, ApiError> {
    let end = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
    let data = unread[..end].split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
    let items = data.map(serde_json::from_slice).collect::<Result<_, _>>().map_err(unreadable);
    unread.drain(..end);
    items
}

/// The library's own message names only the URL.
fn out_of_reach(error: reqwest::Error) -> ApiError {
    let error = anyhow::Error::from(error.without_url());
    ApiError::unavailable(format!("the fleet's server cannot be reached ({}): try again", error.root_cause()))
}

fn unreadable(error: serde_json::Error) -> ApiError {
    ApiError::new(ErrorCode::Internal, format!("a message of the fleet's cannot be read: {error}"))
}
