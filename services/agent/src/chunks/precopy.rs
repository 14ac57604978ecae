//! Gets most of a moving sandbox to its new worker while it still runs.
//!
//! Pages are found by their content, so a torn copy of a running sandbox is as good a base as any checkpoint. The save
//! that follows the freeze then stores, and the new worker fetches, only the pages that have changed since.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use backon::Retryable;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_bus::internal::{ChunkCall, ChunkReader, MAX_FORWARDED_CHUNKS, retry_policy};
use sandfleet_checkpoints::{ChunkId, is_intact};
use sandfleet_events::PartId;
use tokio::task::spawn_blocking;

use super::remote::Lookup;
use super::save::{Precopy, Save, SaveError};
use super::{CHUNKS_AT_ONCE, Chunks};

const CALLS_AT_ONCE: usize = 2;
const RETRIES: usize = 2;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

impl Chunks {
    /// Safe to cancel.
    pub async fn precopy(&self, save: Save) -> Result<Precopy, SaveError> {
        let part = save.id;
        let stored = self.store_pages(save, None).await?;
        Ok(Precopy { part, base: stored.plan.to_base(&stored.names), bytes: stored.bytes })
    }

    /// Returns once the worker that the sandbox moves to has all the chunks in use. Safe to cancel.
    pub async fn forward(&self, precopy: &Precopy) -> anyhow::Result<()> {
        let remote = self.remote()?;
        let part = precopy.part;
        let chunks: Vec<_> = precopy.base.layout.chunks().collect();
        let calls: Vec<_> = chunks
            .chunks(MAX_FORWARDED_CHUNKS)
            .map(|chunks| ChunkCall::Forward { part, chunks: chunks.to_vec() })
            .collect();
        let ask = move |call: ChunkCall| {
            let remote = Arc::clone(&remote);
            async move {
                let policy = retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY).with_max_times(RETRIES);
                (|| remote.ask_once::<()>(&call, &[])).retry(policy).await.map(drop)
            }
        };
        Ok(stream::iter(calls).map(ask).buffer_unordered(CALLS_AT_ONCE).boxed().try_collect().await?)
    }

    /// Answers `Service::Prefetch`. This worker has no key yet, so the chunks are verified when they are read.
    pub async fn prefetch(self: &Arc<Self>, save: PartId, chunks: Vec<ChunkId>) -> anyhow::Result<()> {
        ensure!(chunks.len() <= MAX_FORWARDED_CHUNKS, "a call names at most {MAX_FORWARDED_CHUNKS} chunks");
        let _hold = self.cache.hold(chunks.iter().map(|chunk| chunk.part).collect());
        let own = Arc::clone(self);
        let fetch = move |chunk| Arc::clone(&own).prefetch_one(save, chunk);
        let fetching = stream::iter(chunks.clone()).map(fetch).buffer_unordered(CHUNKS_AT_ONCE);
        fetching.boxed().try_collect::<()>().await?;
        let cache = Arc::clone(&self.cache);
        Ok(spawn_blocking(move || cache.prepare(&chunks)).await?)
    }

    /// Looks only in the store that takes new parts. The restore looks further.
    async fn prefetch_one(self: Arc<Self>, save: PartId, chunk: ChunkId) -> anyhow::Result<()> {
        let cache = Arc::clone(&self.cache);
        if spawn_blocking(move || cache.has(chunk)).await? {
            return Ok(());
        }
        if let Lookup::Found(stored) = self.remote()?.get(ChunkReader::Move(save), chunk, 0).await? {
            spawn_blocking(move || is_intact(&stored).then(|| self.cache.write(chunk, &stored))).await?;
        }
        Ok(())
    }
}
