//! Reads and writes objects by signed URLs, as an agent does. A URL is a credential, so no message has one.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use sandfleet_bus::internal::crypto_provider;
use sandfleet_events::{ApiError, Digest, ErrorCode, text};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use url::Url;

use crate::errors::{root_cause, without_xml};

/// S3 refuses a write whose bytes have another digest than this header says.
pub(crate) const CHECKSUM_HEADER: HeaderName = HeaderName::from_static("x-amz-checksum-sha256");
/// For S3 to begin an answer, or to go on with one.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The caller retries a read, so a connection that hangs is given up sooner.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_BYTES_PER_SECOND: u64 = 100 << 10;

/// How long one request that carries `bytes` may take.
pub(crate) fn transfer_timeout(bytes: u64) -> Duration {
    ANSWER_TIMEOUT + Duration::from_secs(bytes / MIN_BYTES_PER_SECOND)
}

pub(crate) fn checksum(content: Digest) -> HeaderValue {
    let bytes = <[u8; 32]>::from(content);
    HeaderValue::try_from(BASE64_STANDARD.encode(bytes)).expect("base64 is ASCII")
}

/// reqwest takes its TLS from the process's default. It is no fault if that has been set already.
pub(crate) fn install_tls() {
    let _ = Arc::unwrap_or_clone(crypto_provider()).install_default();
}

/// Each call tries once. A failure is for the caller to retry, with a new URL.
#[derive(Default)]
pub struct UrlClient {
    https: OnceCell<Client>,
    /// This client needs no certificates on the machine.
    http: OnceCell<Client>,
}

/// The service that a URL leads to.
struct Service(String);

impl Service {
    fn failure(&self, code: ErrorCode, why: impl std::fmt::Display) -> ApiError {
        ApiError::new(code, format!("S3 at {} {why}", self.0))
    }

    fn broke(&self, error: reqwest::Error) -> ApiError {
        let cause = root_cause(&error.without_url());
        self.failure(ErrorCode::Unavailable, format_args!("cannot be reached from the worker: {cause}"))
    }

    async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, ApiError> {
        timeout(limit, work).await.map_err(|_| {
            self.failure(ErrorCode::Unavailable, format_args!("timed out after {} s", limit.as_secs()))
        })
    }

    async fn send(&self, request: RequestBuilder, limit: Duration) -> Result<Response, ApiError> {
        let mut answer = self.within(limit, request.send()).await?.map_err(|error| self.broke(error))?;
        let status = answer.status();
        if status.is_success() {
            return Ok(answer);
        }
        let body = self.within(ANSWER_TIMEOUT, answer.chunk()).await?.ok().flatten().unwrap_or_default();
        let refusal = without_xml(&format!("{status}: {}", text::decode_lossy(&body)));
        let code = if status == StatusCode::NOT_FOUND { ErrorCode::Internal } else { ErrorCode::Unavailable };
        Err(self.failure(code, format_args!("answered {refusal}")))
    }

    /// Stops once it has more than `bytes`.
    async fn read_up_to(&self, mut answer: Response, bytes: u64) -> Result<Bytes, ApiError> {
        let mut object = BytesMut::with_capacity(bytes as usize);
        while object.len() as u64 <= bytes
            && let Some(chunk) = self.within(ANSWER_TIMEOUT, answer.chunk()).await?.map_err(|error| {
                let cause = root_cause(&error.without_url());
                self.failure(ErrorCode::Unavailable, format_args!("cut an object short: {cause}"))
            })?
        {
            object.extend_from_slice(&chunk);
        }
        Ok(object.freeze())
    }

    async fn read(&self, answer: Response, bytes: u64) -> Result<Bytes, ApiError> {
        let object = self.read_up_to(answer, bytes).await?;
        let why = match object.len() as u64 {
            length if length < bytes => format!("returned a short object, with {length} of {bytes} bytes"),
            length if length > bytes => format!("returned a wrong object, with over {bytes} bytes"),
            _ => return Ok(object),
        };
        Err(self.failure(ErrorCode::Internal, why))
    }
}

impl UrlClient {
    async fn client_for(&self, url: &str) -> Result<(&Client, Service), ApiError> {
        let url = Url::parse(url)
            .map_err(|error| ApiError::invalid(format!("a signed URL is malformed: {error}")))?;
        let service = Service(url.origin().ascii_serialization());
        let builder = Client::builder().redirect(Policy::none());
        let (client, builder) = match url.scheme() {
            "http" => (&self.http, builder.tls_certs_only([])),
            _ => (&self.https, builder),
        };
        let build = || async move {
            install_tls();
            builder.build()
        };
        let client = client.get_or_try_init(build).await.map_err(|error| service.broke(error))?;
        Ok((client, service))
    }

    /// The object must have exactly `bytes`, which are held in memory.
    pub async fn get(&self, url: &str, bytes: u64) -> Result<Bytes, ApiError> {
        let (client, service) = self.client_for(url).await?;
        let answer = service.send(client.get(url), FIRST_BYTE_TIMEOUT).await?;
        service.within(transfer_timeout(bytes), service.read(answer, bytes)).await?
    }

    /// For an object that may not be there, of about `max_bytes` at most. The caller must verify it.
    pub async fn find(&self, url: &str, max_bytes: u64) -> Result<Option<Bytes>, ApiError> {
        let (client, service) = self.client_for(url).await?;
        let answer = match service.send(client.get(url), FIRST_BYTE_TIMEOUT).await {
            Err(error) if error.code == ErrorCode::Internal && !error.message.contains("NoSuchBucket") => {
                return Ok(None);
            }
            answer => answer?,
        };
        service.within(transfer_timeout(max_bytes), service.read_up_to(answer, max_bytes)).await?.map(Some)
    }

    /// `content` is the digest of `object`, for which the URL was signed.
    pub async fn put(&self, url: &str, object: Bytes, content: Digest) -> Result<(), ApiError> {
        let (client, service) = self.client_for(url).await?;
        let limit = transfer_timeout(object.len() as u64);
        let request = client.put(url).header(CHECKSUM_HEADER, checksum(content)).body(object);
        service.send(request, limit).await.map(drop)
    }
}
