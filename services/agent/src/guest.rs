//! Requests to a guest, each on a connection of its own. It runs beside the user's code, so callers limit the time.

use anyhow::{anyhow, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{HOST, HeaderValue};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use sandfleet_events::{MAX_MESSAGE_BYTES, excerpt};
use tokio::net::UnixStream;

/// For a request with no body, whose answer is small.
pub(crate) async fn ask(guest: UnixStream, method: Method, path: &str) -> anyhow::Result<Bytes> {
    let request = Request::builder().method(method).uri(path).body(Empty::new())?;
    read_small(send(guest, request).await?).await
}

/// The body of the guest's answer, unless that is a refusal.
pub(crate) async fn send<B>(guest: UnixStream, mut request: Request<B>) -> anyhow::Result<Incoming>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    request.headers_mut().insert(HOST, HeaderValue::from_static("guest"));
    let (mut guest, connection) = hyper::client::conn::http1::handshake(TokioIo::new(guest)).await?;
    tokio::spawn(connection);
    let (head, body) = guest.send_request(request).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let said: serde_json::Value = serde_json::from_slice(&read_small(body).await?).unwrap_or_default();
    bail!("its guest answered {}: {}", head.status, excerpt(said["message"].as_str().unwrap_or_default()))
}

async fn read_small(body: Incoming) -> anyhow::Result<Bytes> {
    Ok(Limited::new(body, MAX_MESSAGE_BYTES).collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}
