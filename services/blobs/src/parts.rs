//! The parts of checkpoints, in JetStream or at `LOG/parts/PART/NAME` in a bucket.
//!
//! A part has no seal: it is whole once the log names it. Nor does anything say which store has it, so a reader tries
//! each.

use bytes::Bytes;
use sandfleet_bus::internal::Bus;
use sandfleet_events::{ApiError, Digest, LogId, PartId};

use crate::bucket::Bucket;
use crate::errors::nats_failed;
use crate::listing::StoreKind;

/// More than any chunk has, and what a message of NATS may have.
const MAX_READ_BYTES: u64 = 1 << 20;
/// About so many chunks of JetStream are in one [`Listing`].
const CHUNKS_PER_LISTING: u64 = 20_000;
/// Of 1,000 parts each.
const S3_PAGES_PER_LISTING: usize = 10;

/// Every call is safe to repeat, and has a deadline.
#[derive(Clone)]
pub enum PartStore {
    JetStream(Box<Bus>),
    S3 { bucket: Bucket, log: LogId },
}

/// Some of the parts in a store, whole or not.
#[derive(Default)]
pub struct Listing {
    pub parts: Vec<PartId>,
    /// Where the next listing goes on. None at the end.
    pub next: Option<String>,
}

fn folder_of(log: LogId, part: PartId) -> String {
    format!("{log}/parts/{part}")
}

fn key_of(log: LogId, part: PartId, name: Digest) -> String {
    format!("{}/{name}", folder_of(log, part))
}

impl PartStore {
    pub fn kind(&self) -> StoreKind {
        match self {
            Self::JetStream(_) => StoreKind::JetStream,
            Self::S3 { .. } => StoreKind::S3,
        }
    }

    /// What messages call the store.
    pub fn name(&self) -> &str {
        match self {
            Self::JetStream(_) => "JetStream",
            Self::S3 { bucket, .. } => bucket.url(),
        }
    }

    pub async fn put(&self, part: PartId, name: Digest, chunk: Bytes) -> Result<(), ApiError> {
        match self {
            Self::JetStream(bus) => bus.add_chunk(part, name, chunk).await.map_err(nats_failed),
            Self::S3 { bucket, log } => bucket.put(&key_of(*log, part, name), chunk).await,
        }
    }

    /// As [`Self::put`], in place of a chunk that is damaged.
    pub async fn replace(&self, part: PartId, name: Digest, chunk: Bytes) -> Result<(), ApiError> {
        if let Self::JetStream(bus) = self {
            bus.delete_chunks(part, Some(name)).await.map_err(nats_failed)?;
        }
        self.put(part, name, chunk).await
    }

    /// The chunk is not verified.
    pub async fn get(&self, part: PartId, name: Digest) -> Result<Option<Bytes>, ApiError> {
        match self {
            Self::JetStream(bus) => bus.read_chunk(part, name).await.map_err(nats_failed),
            Self::S3 { bucket, log } => bucket.get(&key_of(*log, part, name), MAX_READ_BYTES).await,
        }
    }

    /// None for JetStream.
    pub async fn url_for_get(&self, part: PartId, name: Digest) -> Result<Option<String>, ApiError> {
        let Self::S3 { bucket, log } = self else { return Ok(None) };
        bucket.url_for_get(&key_of(*log, part, name)).await.map(Some)
    }

    /// None for JetStream. The URL is good only for bytes with the digest `content`.
    pub async fn url_for_put(
        &self,
        part: PartId,
        name: Digest,
        content: Digest,
    ) -> Result<Option<String>, ApiError> {
        let Self::S3 { bucket, log } = self else { return Ok(None) };
        bucket.url_for_put(&key_of(*log, part, name), content).await.map(Some)
    }

    pub async fn chunks(&self, part: PartId) -> Result<Vec<Digest>, ApiError> {
        match self {
            Self::JetStream(bus) => bus.chunks_of(part).await.map_err(nats_failed),
            Self::S3 { bucket, log } => {
                let objects = bucket.list(&folder_of(*log, part)).await?;
                Ok(objects.iter().filter_map(|object| object.key.rsplit('/').next()?.parse().ok()).collect())
            }
        }
    }

    pub async fn delete(&self, part: PartId) -> Result<(), ApiError> {
        match self {
            Self::JetStream(bus) => bus.delete_chunks(part, None).await.map_err(nats_failed),
            Self::S3 { bucket, log } => bucket.delete_folder(&folder_of(*log, part)).await,
        }
    }

    /// One call costs about the same however much the store holds. `from` is the last listing's `next`.
    pub async fn list(&self, from: Option<String>) -> Result<Listing, ApiError> {
        match self {
            Self::JetStream(bus) => {
                list_shards(bus, from.and_then(|shard| shard.parse().ok()).unwrap_or(0)).await
            }
            Self::S3 { bucket, log } => {
                let mut listing = Listing { parts: Vec::new(), next: from };
                for _ in 0..S3_PAGES_PER_LISTING {
                    let page = bucket.page_of_folders(&format!("{log}/parts"), listing.next).await?;
                    listing.parts.extend(page.names.iter().filter_map(|name| name.parse::<PartId>().ok()));
                    listing.next = page.next;
                    if listing.next.is_none() {
                        break;
                    }
                }
                Ok(listing)
            }
        }
    }
}

async fn list_shards(bus: &Bus, first: u8) -> Result<Listing, ApiError> {
    let messages = bus.blob_stream_state().await.map_err(nats_failed)?.messages;
    let Ok(shards) = u8::try_from(256 * CHUNKS_PER_LISTING / messages.max(1)) else {
        let parts = bus.stored_parts(None).await.map_err(nats_failed)?;
        return Ok(Listing { parts: parts.into_iter().collect(), next: None });
    };
    let last = first.saturating_add(shards.saturating_sub(1));
    let mut parts = Vec::new();
    for shard in first..=last {
        parts.extend(bus.stored_parts(Some(shard)).await.map_err(nats_failed)?);
    }
    Ok(Listing { parts, next: last.checked_add(1).map(|shard| shard.to_string()) })
}
