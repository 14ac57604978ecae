//! Pieces as messages of the region's stream of blobs.

use std::ops::Range;
use std::time::Duration;

use backon::Retryable;
use bytes::Bytes;
use sandfleet_bus::internal::{Bus, PIECE_BYTES, Upload, retry_policy};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::errors::nats_failed;
use crate::store::{Call, Store};

/// NATS stores the log on the same disk, so a server sends it few pieces at a time.
const MAX_PUTS: usize = 4;
/// Long enough for the election that follows the loss of a NATS node.
const PUT_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct JetStreamStore {
    bus: Bus,
    puts: Semaphore,
}

impl JetStreamStore {
    pub fn new(bus: Bus) -> Self {
        Self { bus, puts: Semaphore::new(MAX_PUTS) }
    }
}

impl Store for JetStreamStore {
    fn name(&self) -> &str {
        "JetStream"
    }

    fn piece_bytes(&self) -> u64 {
        PIECE_BYTES as u64
    }

    fn put(&self, upload: Upload, number: u64, piece: Bytes) -> Call<'_, ()> {
        Box::pin(async move {
            let _turn = self.puts.acquire().await;
            let deadline = Instant::now() + PUT_TIMEOUT;
            let attempt = || self.bus.add_piece(upload, number, piece.clone());
            let retrying = attempt.retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY));
            retrying.when(move |_| Instant::now() < deadline).await.map_err(nats_failed)
        })
    }

    fn get(&self, upload: Upload, number: u64, range: Range<u64>) -> Call<'_, Option<Bytes>> {
        Box::pin(async move {
            let piece = self.bus.read_piece(upload, number).await.map_err(nats_failed)?;
            Ok(piece.map(|piece| {
                let within = |offset: u64| offset.min(piece.len() as u64) as usize;
                piece.slice(within(range.start)..within(range.end))
            }))
        })
    }

    fn uploads(&self) -> Call<'_, Vec<Upload>> {
        Box::pin(async move { self.bus.uploads().await.map_err(nats_failed) })
    }

    fn delete(&self, upload: Upload) -> Call<'_, ()> {
        Box::pin(async move { self.bus.delete_upload(upload).await.map_err(nats_failed) })
    }
}
