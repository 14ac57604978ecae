//! Makes a checkpoint's folder again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_bus::internal::ChunkReader;
use sandfleet_checkpoints::{ChunkId, Keys, Layout, Unpacker};
use sandfleet_events::{Checkpoint, CheckpointKey, SandboxUid, Saved};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::cache::MIN_RECYCLED_CHUNKS;
use super::reader::Reader;
use super::scratch::Scratch;
use super::unpacked::{Fetched, Key, Promise};
use super::{CHUNKS_AT_ONCE, Chunks};

/// A folder is removed just after its promise has ended.
const REMOVAL_DELAY: Duration = Duration::from_millis(500);

impl Chunks {
    /// `sandbox` is bound to this worker, and starts from `checkpoint`. Safe to cancel.
    pub async fn fetch(
        self: &Arc<Self>,
        sandbox: SandboxUid,
        checkpoint: &Arc<Checkpoint>,
        key: &CheckpointKey,
        keeps: Saved,
    ) -> anyhow::Result<Arc<Fetched>> {
        let remote = self.remote()?;
        let slot = self.unpacked.slot(Key { checkpoint: checkpoint.id, has_memory: keeps == Saved::Memory });
        let mut shared = remote.unless_outage(slot.lock()).await?;
        if let Some(fetched) = shared.upgrade() {
            return Ok(fetched);
        }
        let right = ChunkReader::Sandbox(sandbox);
        let reader = Reader::new(&self.cache, remote, Arc::new(Keys::new(key)), right, checkpoint);
        let table = reader.table(reader.root().await?.layout).await?;
        let mut layout = spawn_blocking(move || Layout::decode(&table)).await??;
        let metadata = std::mem::take(&mut layout.metadata);
        let unpacker = Unpacker::new(layout, keeps);
        let (folder, promise) = self.room_for(unpacker.bytes()).await?;
        let fetched = Arc::new(Fetched { folder, metadata, _promise: promise, _slot: Arc::clone(&slot) });
        self.unpack(reader, Arc::new(unpacker), Arc::clone(&fetched)).await?;
        *shared = Arc::downgrade(&fetched);
        Ok(fetched)
    }

    /// Waits while the room is promised to other restores, whose folders go soon.
    async fn room_for(self: &Arc<Self>, bytes: u64) -> anyhow::Result<(Scratch, Promise)> {
        let mut promised = self.unpacked.promised_bytes();
        loop {
            let others = *promised.borrow_and_update();
            let folder = self.scratch(bytes.saturating_add(others)).await?;
            if let Some(promise) = self.unpacked.promise(bytes, folder.room_bytes()) {
                return Ok((folder, promise));
            }
            ensure!(
                others > 0 || bytes <= folder.room_bytes(),
                "its checkpoint needs {} MiB, and the worker's disk has {} MiB to spare",
                bytes.div_ceil(1 << 20),
                folder.room_bytes() >> 20
            );
            promised.changed().await?;
            sleep(REMOVAL_DELAY).await;
        }
    }

    /// Each thread holds `fetched`, so the folder is removed only after the last write.
    async fn unpack(
        &self,
        reader: Arc<Reader>,
        unpacker: Arc<Unpacker>,
        fetched: Arc<Fetched>,
    ) -> anyhow::Result<()> {
        const FAILURE: &str = "cannot write the checkpoint to the worker's disk";
        let chunks: Vec<_> = unpacker.chunks().collect();
        let mut read_once: HashSet<_> = chunks.iter().map(|chunk| chunk.part).collect();
        let is_large = chunks.len() >= MIN_RECYCLED_CHUNKS;
        let creating = spawn_blocking({
            let cache = Arc::clone(&self.cache);
            let unpacker = Arc::clone(&unpacker);
            let fetched = Arc::clone(&fetched);
            move || {
                read_once.retain(|&part| cache.note_restore(part) && is_large);
                unpacker.create(fetched.path()).map(|()| read_once)
            }
        });
        let read_once = creating.await?.context(FAILURE)?;
        let write = move |(number, chunk): (usize, ChunkId)| {
            let unpacker = Arc::clone(&unpacker);
            let fetched = Arc::clone(&fetched);
            let write = move |plain: Bytes| unpacker.write(fetched.path(), number, &plain).context(FAILURE);
            Arc::clone(&reader).read(chunk, read_once.contains(&chunk.part), write)
        };
        stream::iter(chunks)
            .enumerate()
            .map(write)
            .buffer_unordered(CHUNKS_AT_ONCE)
            .boxed()
            .try_collect()
            .await
    }
}
