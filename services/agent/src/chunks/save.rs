//! Stores a folder as a checkpoint.

use std::sync::Arc;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_bus::internal::{Begun, ChunkCall, ChunkReader};
use sandfleet_checkpoints::{Base, ChunkId, Folder, Keys, Layout, Manifest, PageTable, Plan, Sealed};
use sandfleet_events::{
    ApiError, Checkpoint, CheckpointKey, Digest, ErrorCode, Part, PartId, SaveFailureCause,
};
use tokio::sync::SemaphorePermit;
use tokio::task::spawn_blocking;

use super::cache::Cache;
use super::guests::GuestProgram;
use super::reader::Reader;
use super::remote::Remote;
use super::scratch::Scratch;
use super::{CHUNKS_AT_ONCE, Chunks};

const UNREADABLE: &str = "cannot read what the runtime has saved";

pub(crate) struct Save {
    /// That of the save, or of the snapshot's job.
    pub id: PartId,
    pub key: CheckpointKey,
    /// Its files are cut short as they are stored.
    pub folder: Scratch,
    /// Encrypted like the rest, and never plain on the disk.
    pub metadata: Vec<u8>,
    pub guest: Option<GuestProgram>,
    /// The sandbox is moving, so this worker's cache has no use for its chunks.
    pub is_leaving: bool,
}

/// What a move has stored while its sandbox still ran.
pub struct Precopy {
    pub(super) part: PartId,
    pub(super) base: Base,
    pub(super) bytes: u64,
}

pub(crate) struct Stored {
    pub manifest: Digest,
    pub parts: Vec<Part>,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct SaveError {
    pub cause: SaveFailureCause,
    pub message: String,
}

impl From<anyhow::Error> for SaveError {
    fn from(error: anyhow::Error) -> Self {
        let is_quota = error.downcast_ref::<ApiError>().is_some_and(|error| error.code == ErrorCode::Quota);
        let cause = if is_quota { SaveFailureCause::Quota } else { SaveFailureCause::Other };
        Self { cause, message: format!("{error:#}") }
    }
}

/// Where the new chunks go.
struct Writer {
    part: PartId,
    remote: Arc<Remote>,
    cache: Option<Arc<Cache>>,
    signs_puts: bool,
}

struct Written {
    name: Digest,
    bytes: u64,
}

/// A save's new pages are in the store, and its manifest is not.
pub(super) struct StoredPages<'a> {
    pub plan: Arc<Plan>,
    /// Of the new chunks, in order.
    pub names: Vec<Digest>,
    pub bytes: u64,
    keys: Arc<Keys>,
    writer: Arc<Writer>,
    _turn: SemaphorePermit<'a>,
}

impl Writer {
    async fn write(self: Arc<Self>, chunk: Sealed) -> anyhow::Result<Written> {
        let written = Written { name: chunk.name, bytes: chunk.bytes.len() as u64 };
        let id = ChunkId { part: self.part, name: chunk.name };
        let stored = chunk.bytes.clone();
        let caching = self.cache.clone().map(|cache| spawn_blocking(move || cache.write(id, &stored)));
        self.remote.put(self.part, chunk, self.signs_puts).await?;
        if let Some(caching) = caching {
            caching.await?;
        }
        Ok(written)
    }

    /// From the last chunk to the first, so that the files can be cut off behind. The disk then never has the
    /// checkpoint twice, and the cache takes the pages of memory that the files give up.
    async fn write_pages(self: Arc<Self>, plan: Arc<Plan>, keys: Arc<Keys>) -> anyhow::Result<Vec<Written>> {
        let packer = Arc::clone(&plan);
        let pack = move |number: usize| {
            let plan = Arc::clone(&packer);
            let keys = Arc::clone(&keys);
            async move {
                let chunk = spawn_blocking(move || plan.pack(&keys, number)).await?.context(UNREADABLE)?;
                anyhow::Ok((number, chunk))
            }
        };
        let packed = stream::iter((0..plan.new_chunks()).rev()).map(pack).buffered(CHUNKS_AT_ONCE / 2);
        let write = move |(number, chunk): (usize, Sealed)| {
            let plan = Arc::clone(&plan);
            let writer = Arc::clone(&self);
            async move {
                // If this fails, the files only stay until the end.
                let _ = spawn_blocking(move || plan.discard_from(number)).await?;
                writer.write(chunk).await
            }
        };
        let mut written: Vec<_> =
            packed.map_ok(write).try_buffered(CHUNKS_AT_ONCE).boxed().try_collect().await?;
        written.reverse();
        Ok(written)
    }
}

async fn read_base(reader: &Arc<Reader>, checkpoint: &Checkpoint) -> anyhow::Result<Base> {
    let root = reader.root().await?;
    let (layout, pages) = tokio::try_join!(reader.table(root.layout), reader.table(root.pages))?;
    let parts = checkpoint.parts.clone();
    let decoding = spawn_blocking(move || {
        let layout = Layout::decode(&layout)?;
        anyhow::Ok(Base { parts, pages: PageTable::decode(&pages, &layout)?, layout })
    });
    decoding.await?
}

async fn plan(save: &mut Save, keys: Arc<Keys>, base: Base) -> anyhow::Result<Plan> {
    let path = save.folder.path().to_owned();
    let folder = Arc::new(spawn_blocking(move || Folder::list(&path)).await?.context(UNREADABLE)?);
    let scanned = Arc::clone(&folder);
    let scan = move |span: usize| {
        let folder = Arc::clone(&scanned);
        let keys = Arc::clone(&keys);
        async move { spawn_blocking(move || folder.scan(&keys, span)).await?.context(UNREADABLE) }
    };
    let pages =
        stream::iter(0..folder.spans()).map(scan).buffered(CHUNKS_AT_ONCE).boxed().try_concat().await?;
    let part = save.id;
    let metadata = std::mem::take(&mut save.metadata);
    Ok(spawn_blocking(move || Plan::new(part, folder, &pages, &base, metadata)).await??)
}

impl Chunks {
    /// Returns once every chunk is in the blob store. Safe to cancel, and to repeat with the same id.
    pub async fn store(
        self: &Arc<Self>,
        mut save: Save,
        precopy: Option<Precopy>,
    ) -> Result<Stored, SaveError> {
        let part = save.id;
        let guest = save.guest.take();
        let (stored, ()) = tokio::try_join!(self.store_folder(save, precopy), self.store_guest(part, guest))?;
        Ok(stored)
    }

    async fn store_folder(&self, save: Save, precopy: Option<Precopy>) -> anyhow::Result<Stored> {
        let part = save.id;
        let precopied_bytes = precopy.as_ref().map_or(0, |precopy| precopy.bytes);
        let mut hold = self.cache.hold(vec![part]);
        hold.is_wanted = false;
        let StoredPages { plan, names, bytes, keys, writer, _turn } =
            self.store_pages(save, precopy.map(|precopy| precopy.base)).await?;
        let cache = writer.cache.clone();
        let Manifest { name, chunks, mut kept, used } =
            spawn_blocking(move || plan.manifest(&keys, &names)).await?;
        let writes = stream::iter(chunks).map(move |chunk| Arc::clone(&writer).write(chunk));
        let tables: Vec<_> = writes.buffer_unordered(CHUNKS_AT_ONCE).boxed().try_collect().await?;

        hold.is_wanted = true;
        if let Some(cache) = cache {
            spawn_blocking(move || cache.prepare(&used));
        }
        let table_bytes: u64 = tables.iter().map(|chunk| chunk.bytes).sum();
        kept.push(Part { id: part, bytes: precopied_bytes + bytes + table_bytes });
        Ok(Stored { manifest: name, parts: kept })
    }

    /// Stores the folder's pages, but for those that `precopied` has, or else the last checkpoint.
    pub(super) async fn store_pages(
        &self,
        mut save: Save,
        precopied: Option<Base>,
    ) -> anyhow::Result<StoredPages<'_>> {
        let remote = self.remote()?;
        let part = save.id;
        let Begun { base, signs_puts } = remote.ask(ChunkCall::Begin { part }).await?;
        let turn = remote.unless_outage(self.saves.acquire()).await??;
        let keys = Arc::new(Keys::new(&save.key));

        let base = base.filter(|base| precopied.is_none() && base.key == save.key.source);
        let mut known = precopied.unwrap_or_default();
        if let Some(base) = base {
            let right = ChunkReader::Save(part);
            let reader = Reader::new(&self.cache, Arc::clone(&remote), Arc::clone(&keys), right, &base);
            match read_base(&reader, &base).await {
                Ok(base) => known = base,
                Err(error) if error.is::<ApiError>() => return Err(error),
                Err(error) => {
                    tracing::warn!("the last checkpoint is of no use, so all is stored anew: {error:#}")
                }
            }
        }
        let plan = Arc::new(plan(&mut save, Arc::clone(&keys), known).await?);

        let cache = (!save.is_leaving).then(|| Arc::clone(&self.cache));
        let writer = Arc::new(Writer { part, remote, cache, signs_puts });
        let written = Arc::clone(&writer).write_pages(Arc::clone(&plan), Arc::clone(&keys)).await?;
        Ok(StoredPages {
            plan,
            names: written.iter().map(|chunk| chunk.name).collect(),
            bytes: written.iter().map(|chunk| chunk.bytes).sum(),
            keys,
            writer,
            _turn: turn,
        })
    }
}
