//! How an agent hands a snapshot over, in lines of JSON through a tunnel. Both ends are here.
//!
//! The agent first writes `{"Ok": SnapshotOffer}`, or `{"Err": why}`. Unless the offer `wants_urls`, the layer's bytes
//! follow. Otherwise the agent writes `{"Ok": [digest, …]}` for the next few objects, gets `{"Ok": [url, …]}`, and
//! stores them in S3 itself. An empty list ends that.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use backon::Retryable;
use bytes::Bytes;
use futures::future::try_join_all;
use sandfleet_bus::internal::{Seal, retry_policy};
use sandfleet_events::{ApiError, Digest, Encoding, ErrorCode, Layer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use crate::s3::{OBJECT_BYTES, S3Store};
use crate::signed::UrlClient;

const MAX_LINE_BYTES: u64 = 64 << 10;
/// The agent has so many in memory.
const OBJECTS_AT_ONCE: usize = 4;
/// Longer than the agent takes to store some objects, or to give up.
const LINE_TIMEOUT: Duration = Duration::from_mins(2);
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct SnapshotOffer {
    #[serde(flatten)]
    pub layer: Layer,
    /// Set only if the server has offered them, and never by an agent of revision 1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wants_urls: bool,
}

pub async fn write_line(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &(impl Serialize + Sync),
) -> io::Result<()> {
    stream.write_all(&[Encoding::Json.encode(value), b"\n".into()].concat()).await
}

/// None if no sound line comes within `limit`.
pub async fn read_line<T: DeserializeOwned>(
    stream: &mut (impl AsyncBufRead + Unpin),
    limit: Duration,
) -> Option<T> {
    let mut line = Vec::new();
    timeout(limit, stream.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)).await.ok()?.ok()?;
    Encoding::Json.decode(&line).ok()
}

struct Object {
    bytes: Bytes,
    digest: Digest,
}

fn next_objects(file: &File) -> io::Result<Vec<Object>> {
    let mut objects = Vec::new();
    while objects.len() < OBJECTS_AT_ONCE {
        let mut bytes = Vec::new();
        if Read::take(file, OBJECT_BYTES).read_to_end(&mut bytes)? == 0 {
            break;
        }
        objects.push(Object { digest: Digest::of(&[&bytes]), bytes: bytes.into() });
    }
    Ok(objects)
}

async fn put(client: &UrlClient, url: &str, object: &Object) -> Result<(), ApiError> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    let attempt = || client.put(url, object.bytes.clone(), object.digest);
    let retrying = attempt.retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY));
    retrying.when(move |error| error.code.is_transient() && Instant::now() < deadline).await
}

/// The agent's end. A failure of S3 is told to the server, which is who has a caller to answer.
pub async fn send_by_urls(
    server: &mut (impl AsyncBufRead + AsyncWrite + Unpin),
    file: File,
    client: &UrlClient,
) -> io::Result<()> {
    loop {
        let file = file.try_clone()?;
        let objects = spawn_blocking(move || next_objects(&file)).await??;
        let digests: Vec<_> = objects.iter().map(|object| object.digest).collect();
        write_line(server, &Ok::<_, String>(digests)).await?;
        if objects.is_empty() {
            return Ok(());
        }
        // A server that has the blob already closes the tunnel.
        let Some(Ok(urls)) = read_line::<Result<Vec<String>, String>>(server, LINE_TIMEOUT).await else {
            return Ok(());
        };
        let puts: Vec<_> = urls.iter().zip(&objects).map(|(url, object)| put(client, url, object)).collect();
        if let Err(error) = try_join_all(puts).await {
            return write_line(server, &Err::<(), _>(error.message)).await;
        }
    }
}

/// The server's end. The agent gets no more URLs than `seal` has objects, and what it has stored is yet to be verified.
pub async fn sign_for_agent(
    agent: &mut (impl AsyncBufRead + AsyncWrite + Unpin),
    store: &S3Store,
    seal: &Seal,
) -> Result<(), ApiError> {
    let broke =
        |why: &str| ApiError::new(ErrorCode::SandboxUnreachable, format!("the sandbox's agent {why}"));
    let mut numbers = 0..seal.bytes.div_ceil(OBJECT_BYTES);
    loop {
        let line = read_line::<Result<Vec<Digest>, String>>(agent, LINE_TIMEOUT).await;
        let digests = line.ok_or_else(|| broke("has stopped storing the snapshot"))?.map_err(|why| {
            ApiError::unavailable(format!("the sandbox's agent could not store the snapshot: {why:.512}"))
        })?;
        if digests.is_empty() {
            return Ok(());
        }
        let mut urls = Vec::new();
        for digest in digests {
            let number = numbers.next().ok_or_else(|| broke("has more objects than it has declared"))?;
            urls.push(store.url_for_put(seal.upload, number, digest).await?);
        }
        write_line(agent, &Ok::<_, String>(urls))
            .await
            .map_err(|_| broke("has stopped storing the snapshot"))?;
    }
}
