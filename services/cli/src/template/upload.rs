//! Reads an image here, so that no server fetches a URL or holds a registry's login, and uploads its layers.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use futures::StreamExt;
use http_body_util::StreamBody;
use hyper::Method;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use sandfleet_bus::internal::{crypto_provider, retry_policy};
use sandfleet_events::{ErrorCode, Layer, StoredBlob};
use sandfleet_images::{Platform, Source};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::client::{Call, Client, accepted, has_code, is_passing};
use crate::output;

pub const CHUNK_BYTES: usize = 256 << 10;
const MAX_RETRIES: usize = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);

pub fn upload_retries() -> ExponentialBuilder {
    retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY).with_max_times(MAX_RETRIES)
}

pub fn is_worth_retrying(error: &anyhow::Error) -> bool {
    let is_damaged = |error: &io::Error| error.kind() == io::ErrorKind::InvalidData;
    is_passing(error) && !has_code(error, ErrorCode::Quota) && !error.downcast_ref().is_some_and(is_damaged)
}

async fn is_stored(client: &Client, layer: Layer) -> anyhow::Result<bool> {
    match client.call::<StoredBlob>(&Call::get(format!("blobs/{}", layer.digest))).await {
        Err(error) if has_code(&error, ErrorCode::NotFound) => Ok(false),
        stored => Ok(stored?.bytes == layer.bytes),
    }
}

pub async fn upload(
    client: &Client,
    image: String,
    platform: Platform,
    upload_all: bool,
) -> anyhow::Result<Arc<Source>> {
    // A wrong URL or token shows before the minutes that an image can take.
    is_stored(client, Layer::new(Default::default(), 0)).await?;
    let spinner = output::progress(format!("reading {}", output::escaped(&image, &[])), None);
    let source = spawn_blocking(move || Source::open(&image, &platform, crypto_provider())).await?;
    spinner.finish_and_clear();
    let source = Arc::new(source?);
    if source.lacks_programs {
        output::note(
            "it has no /bin or /usr at its top, so few commands will run: is it a root file system?",
        );
    }
    let layers = &source.image.layers;
    let mut sent = Vec::new();
    for (number, &layer) in (1..).zip(layers) {
        if !upload_all && is_stored(client, layer).await? {
            continue;
        }
        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes} {bytes_per_sec}")?;
        let bar = output::progress(format!("layer {number} of {}", layers.len()), Some(layer.bytes))
            .with_style(style);
        let outcome = send_with_retries(client, &source, layer, &bar).await;
        bar.finish_and_clear();
        sent.push(outcome.map(|()| layer.bytes)?);
    }
    let count = sent.len();
    let bytes = HumanBytes(sent.iter().sum());
    output::note(format_args!("uploaded {count} of {} layers, {bytes}", layers.len()));
    Ok(source)
}

async fn send_with_retries(
    client: &Client,
    source: &Arc<Source>,
    layer: Layer,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    (|| send(client, source, layer, bar))
        .retry(upload_retries())
        .when(is_worth_retrying)
        .notify(|error, _| {
            bar.suspend(|| output::note(format_args!("{error:#}. Trying again")));
            client.move_on();
            bar.reset();
        })
        .await
}

async fn send(client: &Client, source: &Arc<Source>, layer: Layer, bar: &ProgressBar) -> anyhow::Result<()> {
    let (chunks, mut unsent) = mpsc::channel::<Bytes>(2);
    let source = Arc::clone(source);
    let bar = bar.clone();
    let reading = spawn_blocking(move || {
        let mut content = bar.wrap_read(source.read(layer)?);
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            content
                .by_ref()
                .take(CHUNK_BYTES as u64)
                .read_to_end(&mut chunk)
                .context("cannot read the image")?;
            if chunk.is_empty() || chunks.blocking_send(chunk.into()).is_err() {
                return anyhow::Ok(());
            }
        }
    });
    let frames = futures::stream::poll_fn(move |context| unsent.poll_recv(context));
    let frames = frames.map(|chunk| io::Result::Ok(Frame::data(chunk)));
    let call = Call::new(Method::PUT, format!("blobs/{}", layer.digest));
    let sending = client.send(&call, |mut request| {
        request.headers_mut().insert(CONTENT_LENGTH, layer.bytes.into());
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        request.map(|_| StreamBody::new(frames))
    });
    match sending.await {
        Ok(answer) => accepted(answer).await.map(drop),
        // A source that fails also breaks the request, and is the better reason.
        Err(broken) => reading.await?.and(Err(broken)),
    }
}
