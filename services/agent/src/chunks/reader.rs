//! Reads the chunks of one checkpoint, verified, from the cache or else from the store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_bus::internal::ChunkReader;
use sandfleet_checkpoints::{ChunkId, FormatError, Keys, Root};
use sandfleet_events::{Checkpoint, Digest, PartId};
use tokio::task::spawn_blocking;

use super::cache::{Cache, Hold};
use super::remote::{Lookup, Remote};

const TABLE_CHUNKS_AT_ONCE: usize = 4;

pub(super) struct Reader {
    cache: Arc<Cache>,
    remote: Arc<Remote>,
    keys: Arc<Keys>,
    right: ChunkReader,
    own_part: PartId,
    root: Digest,
    /// The server's place that had the last chunk, and so is asked first.
    place: AtomicUsize,
    /// Until the direct way has failed once.
    tries_direct: AtomicBool,
    _hold: Hold,
}

impl Reader {
    pub fn new(
        cache: &Arc<Cache>,
        remote: Arc<Remote>,
        keys: Arc<Keys>,
        right: ChunkReader,
        checkpoint: &Checkpoint,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache: Arc::clone(cache),
            remote,
            keys,
            right,
            own_part: checkpoint.id,
            root: checkpoint.manifest,
            place: AtomicUsize::new(0),
            tries_direct: AtomicBool::new(true),
            _hold: cache.hold(checkpoint.parts.iter().map(|part| part.id).collect()),
        })
    }

    pub async fn root(self: &Arc<Self>) -> anyhow::Result<Root> {
        Ok(Root::decode(&self.table(vec![self.root]).await?)?)
    }

    pub async fn table(self: &Arc<Self>, names: Vec<Digest>) -> anyhow::Result<Vec<u8>> {
        let read = |name| Arc::clone(self).read(ChunkId { part: self.own_part, name }, false, Ok);
        let pieces: Vec<Bytes> =
            stream::iter(names).map(read).buffered(TABLE_CHUNKS_AT_ONCE).try_collect().await?;
        Ok(pieces.concat())
    }

    /// `consume` may block. It runs on the thread that has decrypted the bytes, which are then still in its core's cache.
    pub async fn read<T: Send + 'static>(
        self: Arc<Self>,
        chunk: ChunkId,
        is_last_read: bool,
        consume: impl Fn(Bytes) -> anyhow::Result<T> + Clone + Send + Sync + 'static,
    ) -> anyhow::Result<T> {
        let reader = Arc::clone(&self);
        let consume_cached = consume.clone();
        if let Some(outcome) =
            spawn_blocking(move || reader.cached(chunk, is_last_read).map(consume_cached)).await?
        {
            return outcome;
        }
        let open = |stored: Bytes| {
            let reader = Arc::clone(&self);
            let consume = consume.clone();
            spawn_blocking(move || reader.open_and_keep(chunk, &stored).map(consume))
        };
        if self.tries_direct.load(Relaxed) {
            if let Some(stored) = self.remote.get_direct(self.right, chunk).await?
                && let Ok(outcome) = open(stored).await?
            {
                return outcome;
            }
            self.tries_direct.store(false, Relaxed);
        }
        let likeliest = self.place.load(Relaxed);
        let mut damage = None;
        for place in [likeliest].into_iter().chain((0..).filter(move |&place| place != likeliest)) {
            let stored = match self.remote.get(self.right, chunk, place).await? {
                Lookup::Found(stored) => stored,
                Lookup::NoSuchPlace if place != likeliest => break,
                Lookup::NotHere | Lookup::NoSuchPlace => continue,
            };
            match open(stored).await? {
                Ok(outcome) => {
                    self.place.store(place, Relaxed);
                    return outcome;
                }
                Err(error) => damage = Some(error),
            }
        }
        let ChunkId { part, name } = chunk;
        let why = match damage {
            Some(FormatError::Damaged) => {
                anyhow!("it is damaged in the blob store: restore a backup that has it")
            }
            Some(error) => error.into(),
            None => {
                anyhow!("no blob store has it: check the servers' [blobs], or restore a backup that has it")
            }
        };
        Err(why).with_context(|| format!("cannot read chunk {name:.12} of part {part}"))
    }

    fn cached(&self, chunk: ChunkId, is_last_read: bool) -> Option<Bytes> {
        let opened = self.keys.open(chunk, self.cache.read(chunk, is_last_read)?);
        opened.inspect_err(|_| self.cache.forget(chunk)).ok()
    }

    fn open_and_keep(&self, chunk: ChunkId, stored: &[u8]) -> Result<Bytes, FormatError> {
        self.keys.open(chunk, stored.to_vec()).inspect(|_| self.cache.write(chunk, stored))
    }
}
