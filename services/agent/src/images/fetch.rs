//! Downloads a blob. A server sends each piece, or for a blob in S3 the signed URL of each object.

use std::fs::File;
use std::io::{Seek, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use backon::Retryable;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandfleet_blobs::{OBJECT_BYTES, UrlClient};
use sandfleet_bus::internal::{Bus, PIECE_BYTES, Piece, PieceRequest, retry_policy};
use sandfleet_events::{ApiError, Digest, WorkerId};
use sandfleet_images::Hashing;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

/// A span is the pieces that one object of S3 has.
const PIECES_PER_SPAN: u64 = OBJECT_BYTES / PIECE_BYTES as u64;
/// A download has so many in memory.
const SPANS_AT_ONCE: usize = 3;
/// Of blobs that are larger than a piece. The rest wait.
const MAX_DOWNLOADS: usize = 6;
/// Long enough for the loss of a server or of a NATS node.
const SERVER_RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter, since a claim has several starts, and its caller should soon learn the cause.
const S3_RETRY_TIMEOUT: Duration = Duration::from_secs(4);
/// Any other refusal may come from a blob that has just moved to the other store.
const REFUSAL_RETRY_TIMEOUT: Duration = Duration::from_millis(500);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Downloader {
    bus: Bus,
    worker: WorkerId,
    s3: Arc<UrlClient>,
    downloads: Semaphore,
}

#[derive(Default)]
struct Span {
    chunks: Vec<Bytes>,
    is_from_s3: bool,
}

struct Failure {
    error: ApiError,
    /// For how long such failures are retried.
    retry_timeout: Duration,
}

impl Failure {
    fn new(error: ApiError, outage_timeout: Duration) -> Self {
        let retry_timeout = if error.code.is_transient() { outage_timeout } else { REFUSAL_RETRY_TIMEOUT };
        Self { error, retry_timeout }
    }
}

impl Downloader {
    pub fn new(bus: Bus, worker: WorkerId, s3: Arc<UrlClient>) -> Self {
        Self { bus, worker, s3, downloads: Semaphore::new(MAX_DOWNLOADS) }
    }

    /// Gives `file` back verified and rewound. A blob of unknown size must fit one piece.
    pub async fn download(
        self: &Arc<Self>,
        digest: Digest,
        bytes: Option<u64>,
        file: File,
    ) -> anyhow::Result<File> {
        let pieces = bytes.map_or(1, |bytes| bytes.div_ceil(PIECE_BYTES as u64));
        let _turn = if pieces > 1 { Some(self.downloads.acquire().await?) } else { None };
        // The connection's threads carry the bytes, so that no heartbeat waits for them.
        let fetch = |span: u64| {
            let downloader = Arc::clone(self);
            let numbers = span * PIECES_PER_SPAN..pieces.min((span + 1) * PIECES_PER_SPAN);
            self.bus.runtime.spawn(async move { downloader.span(digest, numbers).await })
        };
        let spans = futures::stream::iter(0..pieces.div_ceil(PIECES_PER_SPAN));
        let mut spans = spans.map(fetch).buffered(SPANS_AT_ONCE);
        let mut written = Hashing::new(file);
        let mut store = "the store";
        while let Some(span) = spans.try_next().await? {
            let Span { chunks, is_from_s3 } = span?;
            if is_from_s3 {
                store = "S3";
            }
            let write =
                move || chunks.iter().try_for_each(|chunk| written.write_all(chunk)).map(|()| written);
            written = spawn_blocking(write).await??;
        }
        ensure!(
            written.digest() == digest,
            "blob {digest:.12} is damaged in {store}, since its bytes have the wrong digest: \
             add its template again with --upload-all"
        );
        let mut file = written.into_inner();
        file.rewind()?;
        Ok(file)
    }

    async fn span(&self, digest: Digest, numbers: Range<u64>) -> Result<Span, ApiError> {
        let mut span = Span::default();
        for number in numbers {
            let request = PieceRequest { digest, number, takes_url: span.chunks.is_empty() };
            let next = self.fetch_with_retries(request).await?;
            if next.is_from_s3 {
                return Ok(next);
            }
            span.chunks.extend(next.chunks);
        }
        Ok(span)
    }

    async fn fetch_with_retries(&self, request: PieceRequest) -> Result<Span, ApiError> {
        let mut first_failure = None;
        let is_worth_retrying = move |failure: &Failure| {
            first_failure.get_or_insert_with(Instant::now).elapsed() < failure.retry_timeout
        };
        let policy = retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        (|| self.fetch(request)).retry(policy).when(is_worth_retrying).await.map_err(|failure| failure.error)
    }

    /// One piece, or a whole span.
    async fn fetch(&self, request: PieceRequest) -> Result<Span, Failure> {
        let answer = self.bus.ask_for_piece(&self.worker, request).await;
        let object = match answer.map_err(|error| Failure::new(error, SERVER_RETRY_TIMEOUT))? {
            Piece::Bytes(piece) => return Ok(Span { chunks: vec![piece], is_from_s3: false }),
            Piece::Object(object) => object,
        };
        let bytes = self.s3.get(&object.url, object.bytes.min(OBJECT_BYTES)).await;
        Ok(Span {
            chunks: vec![bytes.map_err(|error| Failure::new(error, S3_RETRY_TIMEOUT))?],
            is_from_s3: true,
        })
    }
}
