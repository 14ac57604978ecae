//! The images that this worker has unpacked.
//!
//! An image is made of parts, which `cache` keeps and images share: its JSON, its OCI layers as one folder, and
//! each snapshot on top of that.

mod cache;
pub(crate) mod fetch;
pub(crate) mod snapshot;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_blobs::UrlClient;
use sandfleet_bus::internal::Bus;
use sandfleet_events::{Digest, Image, Layer, WorkerId};
use sandfleet_images::{Limits, MAX_ENTRIES, MAX_SNAPSHOT_DEPTH, Unpacker};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::space::Space;
use cache::{Cache, Part};
use fetch::Downloader;

pub const DEFAULT_CACHE_MIB: u64 = 20_480;
/// What one part may unpack to.
const MAX_PART_BYTES: u64 = 64 << 30;
/// Each takes a core, and room on the disk.
const SNAPSHOTS_AT_ONCE: usize = 2;
const SHORTFALL_INTERVAL: Duration = Duration::from_secs(1);
/// Images are evicted to leave the disk this many times a download, which is about what it unpacks to.
const EXPANSION: u64 = 4;

pub(crate) struct Images {
    cache: Arc<Cache>,
    space: Arc<Space>,
    downloader: OnceLock<Arc<Downloader>>,
    s3: Arc<UrlClient>,
    /// One image and one snapshot are unpacked at a time, so that no fork waits for a large image.
    unpacks: [Semaphore; 2],
    snapshots: Semaphore,
}

/// An image that is ready, and is not evicted while this is held.
pub(crate) struct Unpacked {
    pub image: Image,
    /// The lower folders of an overlay, top first. There are none if the image `is_on_host`.
    pub layers: Vec<PathBuf>,
    /// The image's JSON, and then the rest from the bottom up.
    parts: Vec<Arc<Part>>,
}

impl Unpacked {
    /// The folders of its snapshots, top first.
    fn snapshots(&self) -> &[PathBuf] {
        self.layers.split_last().map_or(&[], |(_base, snapshots)| snapshots)
    }

    /// The one layer of an image that `is_on_host`, as it is stored. It is restored into a sandbox, and not mounted.
    pub fn open_archive(&self) -> anyhow::Result<Option<File>> {
        let Some(archive) = self.parts.get(1).filter(|_| self.image.is_on_host) else { return Ok(None) };
        ensure!(self.parts.len() == 2, "a snapshot on the host's /usr has one layer, and this has more");
        Ok(Some(File::open(&archive.content)?))
    }
}

/// How a part is made.
enum Recipe {
    /// As it is stored. The size of an image's JSON is not known beforehand.
    Blob(Digest, Option<u64>),
    Base(Vec<Layer>),
    Snapshot(Layer),
}

impl Recipe {
    fn key(&self) -> Digest {
        let of = |kind: &str, layers: &[Layer]| {
            let digests: String = layers.iter().map(|layer| layer.digest.to_string()).collect();
            Digest::of(&[kind.as_bytes(), digests.as_bytes()])
        };
        match self {
            Self::Blob(digest, _) => Digest::of(&[b"blob", digest.to_string().as_bytes()]),
            Self::Base(layers) => of("base", layers),
            Self::Snapshot(layer) => of("snapshot", &[*layer]),
        }
    }

    fn all_of(image: &Image) -> anyhow::Result<Vec<Self>> {
        if image.is_on_host {
            return Ok(image
                .layers
                .iter()
                .map(|layer| Self::Blob(layer.digest, Some(layer.bytes)))
                .collect());
        }
        let (snapshots, base): (Vec<_>, _) = image.layers.iter().partition(|layer| layer.is_snapshot);
        ensure!(snapshots.len() <= MAX_SNAPSHOT_DEPTH, "it has over {MAX_SNAPSHOT_DEPTH} snapshots in it");
        Ok([Self::Base(base)].into_iter().chain(snapshots.into_iter().map(Self::Snapshot)).collect())
    }
}

/// Evicts unused images while sandboxes are short of space.
async fn evict_when_short(cache: Arc<Cache>, space: Arc<Space>) {
    loop {
        tokio::time::sleep(SHORTFALL_INTERVAL).await;
        match space.shortfall_bytes() {
            0 => {}
            bytes => cache.trim(0, bytes).await,
        }
    }
}

impl Images {
    /// Images that are not in use are evicted once all together take more than `most_bytes`.
    pub fn open(folder: &Path, most_bytes: u64, space: Arc<Space>) -> anyhow::Result<Arc<Self>> {
        let cache = Cache::open(folder, most_bytes)
            .with_context(|| format!("cannot use {} for images", folder.display()))?;
        let unpacks = [1, 1].map(Semaphore::new);
        let snapshots = Semaphore::new(SNAPSHOTS_AT_ONCE);
        Ok(Arc::new(Self {
            cache,
            space,
            downloader: OnceLock::new(),
            s3: Arc::default(),
            unpacks,
            snapshots,
        }))
    }

    /// From now on it fetches and evicts, so the images of adopted sandboxes must be held by now.
    pub fn connect(&self, bus: Bus, worker: WorkerId) {
        if self.downloader.set(Arc::new(Downloader::new(bus, worker, Arc::clone(&self.s3)))).is_ok() {
            tokio::spawn(Arc::clone(&self.cache).keep_trimmed());
            tokio::spawn(evict_when_short(Arc::clone(&self.cache), Arc::clone(&self.space)));
        }
    }

    /// Safe to cancel: the work goes on, for whoever asks next. An image that is on the disk needs no NATS.
    pub async fn get(self: &Arc<Self>, digest: Digest) -> anyhow::Result<Arc<Unpacked>> {
        let getting = async {
            let mut parts = vec![self.part(Recipe::Blob(digest, None)).await?];
            let image: Image = serde_json::from_slice(&std::fs::read(&parts[0].content)?)?;
            let rest = Recipe::all_of(&image)?.into_iter().map(|recipe| self.part(recipe));
            parts.extend(futures::future::try_join_all(rest).await?);
            let mut layers = Vec::new();
            for part in parts[1..].iter().rev().filter(|_| !image.is_on_host) {
                // An overlay refuses the same folder twice, and the lower of two equal layers adds nothing.
                if !layers.contains(&part.content) {
                    layers.push(part.content.clone());
                }
            }
            anyhow::Ok(Arc::new(Unpacked { image, layers, parts }))
        };
        getting.await.with_context(|| format!("cannot get image {digest:.12}"))
    }

    /// As `get`, but only for an image that is on the disk. Call it before `connect`.
    pub fn pin(self: &Arc<Self>, digest: Digest) -> Option<Arc<Unpacked>> {
        futures::FutureExt::now_or_never(self.get(digest))?.ok()
    }

    async fn part(self: &Arc<Self>, recipe: Recipe) -> anyhow::Result<Arc<Part>> {
        let images = Arc::clone(self);
        self.cache.get(recipe.key(), |content| async move { images.make(recipe, content).await }).await
    }

    /// Gives the size of what it has made at `content`.
    async fn make(&self, recipe: Recipe, content: PathBuf) -> anyhow::Result<u64> {
        let downloader =
            self.downloader.get().context("it is not on this disk, and NATS has not answered yet")?;
        let (layers, is_snapshot) = match recipe {
            Recipe::Blob(digest, bytes) => {
                self.make_room(bytes.unwrap_or(0)).await?;
                return Ok(downloader
                    .download(digest, bytes, File::create_new(content)?)
                    .await?
                    .metadata()?
                    .len());
            }
            Recipe::Base(layers) => (layers, false),
            Recipe::Snapshot(layer) => (vec![layer], true),
        };
        let _turn = self.unpacks[usize::from(is_snapshot)].acquire().await?;
        let room =
            self.make_room(layers.iter().fold(0, |sum, layer| layer.bytes.saturating_add(sum))).await?;
        let mut unpacker = Unpacker::create(&content, Limits { bytes: room, entries: MAX_ENTRIES })?;
        for Layer { digest, bytes, .. } in layers {
            // Nothing is unpacked before all of it has been verified.
            let file = downloader.download(digest, Some(bytes), self.cache.spool()?).await?;
            let unpacking = spawn_blocking(move || {
                if is_snapshot { unpacker.add_snapshot(file) } else { unpacker.add_layer(file) }
                    .map(|()| unpacker)
            });
            unpacker = unpacking.await?.with_context(|| format!("layer {digest:.12}"))?;
        }
        Ok(unpacker.bytes())
    }

    /// Evicts for a download of `bytes`, and gives how much may be written besides: half of what the disk can spare,
    /// since others are written meanwhile.
    async fn make_room(&self, bytes: u64) -> anyhow::Result<u64> {
        let wanted = bytes.saturating_mul(2 * EXPANSION).saturating_sub(self.space.spare_bytes());
        self.cache.trim(bytes, wanted.max(self.space.shortfall_bytes())).await;
        let spare = self.space.spare_bytes();
        let room = spare.checked_sub(bytes).filter(|room| *room > 0).with_context(|| {
            format!(
                "it needs over {} MiB, and the worker's disk has {} MiB to spare",
                bytes >> 20,
                spare >> 20
            )
        })?;
        Ok((room / 2).min(MAX_PART_BYTES))
    }
}
