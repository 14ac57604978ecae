//! The HTTP API, from the outside.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use sandfleet_events::{ApiError, Encoding, ErrorBody, Page, RegionId, TenantId};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_mins(2);
/// A full page of the largest sandboxes fits.
const MAX_ANSWER_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub struct Client {
    /// Host and port.
    address: String,
    base_path: String,
    authorization: HeaderValue,
    shared_query: Vec<(&'static str, String)>,
}

/// A refusal that is not in the API's own form, such as a guest's or a proxy's.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {0}")]
pub struct OtherStatus(pub hyper::StatusCode);

/// A request, before it is addressed to a server.
#[derive(Clone)]
pub struct Call {
    method: Method,
    path: String,
    query: Vec<(&'static str, String)>,
    body: Bytes,
}

impl Call {
    /// `path` is what follows `/v1/`.
    pub fn new(method: Method, path: impl Display) -> Self {
        Self { method, path: path.to_string(), query: Vec::new(), body: Bytes::new() }
    }

    pub fn get(path: impl Display) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn post(path: impl Display, body: &impl Serialize) -> Self {
        Self::new(Method::POST, path).json(body)
    }

    pub fn delete(path: impl Display) -> Self {
        Self::new(Method::DELETE, path)
    }

    /// Adds the parameter once for each of `values`, which may be an `Option`.
    pub fn with(mut self, name: &'static str, values: impl IntoIterator<Item = impl Display>) -> Self {
        self.query.extend(values.into_iter().map(|value| (name, value.to_string())));
        self
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        self.bytes(Encoding::Json.encode(body).into())
    }

    pub fn bytes(self, body: Bytes) -> Self {
        Self { body, ..self }
    }
}

impl Client {
    pub fn new(url: &str, token: &SecretString) -> anyhow::Result<Self> {
        let uri = url.trim().parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("http"));
        let uri = uri.context("the server's URL is not usable: write http://HOST:PORT")?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.expose_secret().trim()))
            .context("the token holds a control character: copy it again")?;
        authorization.set_sensitive(true);
        Ok(Self {
            address: format!("{}:{}", uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80)),
            base_path: uri.path().trim_end_matches('/').to_owned(),
            authorization,
            shared_query: Vec::new(),
        })
    }

    pub fn within(mut self, region: Option<&RegionId>, tenant: Option<&TenantId>) -> Self {
        self.shared_query.extend(region.map(|region| ("region", region.to_string())));
        self.shared_query.extend(tenant.map(|tenant| ("tenant", tenant.to_string())));
        self
    }

    /// Reads are then answered even with no leader.
    pub fn stale(mut self, is_stale: bool) -> Self {
        self.shared_query.extend(is_stale.then(|| ("stale", true.to_string())));
        self
    }

    pub async fn connect(&self) -> anyhow::Result<SendRequest<Full<Bytes>>> {
        let connecting =
            async { anyhow::Ok(timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.address)).await??) };
        let socket = connecting.await.map_err(|error| {
            anyhow!(
                "cannot reach the server at {} ({error}): check that it runs, or start `sandfleet dev`",
                self.address
            )
        })?;
        socket.set_nodelay(true)?;
        let (connection, io) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(io);
        Ok(connection)
    }

    pub fn request(&self, call: &Call) -> anyhow::Result<Request<Full<Bytes>>> {
        let query = serde_urlencoded::to_string([&call.query[..], &self.shared_query].concat())?;
        let request = Request::builder()
            .method(&call.method)
            .uri(format!("{}/v1/{}?{query}", self.base_path, call.path));
        let request = request.header(HOST, &self.address).header(AUTHORIZATION, &self.authorization);
        Ok(request.header(CONTENT_TYPE, "application/json").body(Full::new(call.body.clone()))?)
    }

    /// Waits for as long as the server takes. A refusal is an error that holds an `ApiError`.
    pub async fn open(&self, call: &Call) -> anyhow::Result<Incoming> {
        let answer = self.connect().await?.send_request(self.request(call)?).await;
        accepted(answer.map_err(|error| anyhow!("the server at {} hung up: {error}", self.address))?).await
    }

    pub async fn call<T: DeserializeOwned>(&self, call: &Call) -> anyhow::Result<T> {
        let answer = timeout(ANSWER_TIMEOUT, async { read(self.open(call).await?).await }).await;
        let answer = answer.with_context(|| format!("the server at {} did not answer", self.address))??;
        serde_json::from_slice(&answer).context("the server's answer cannot be read: check the URL")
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
