//! The parts of images on the disk. Each is made once, appears whole or not at all, and goes when unused the longest.
//!
//! ```text
//! parts/KEY/content   a file or a folder
//! parts/KEY/bytes     its size. The file's time is that of the part's last use.
//! parts/KEY/unsynced  until the content is safe from a power cut: the id of the boot that wrote it
//! scratch/            parts that are being made or removed
//! ```

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use anyhow::anyhow;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use sandfleet_events::{Digest, Uid};
use tokio::task::spawn_blocking;

use crate::create_private;

const TRIM_INTERVAL: Duration = Duration::from_secs(30);
/// The folders and files around a part's content.
const OVERHEAD_BYTES: u64 = 12 << 10;
const CONTENT: &str = "content";
const BYTES: &str = "bytes";
const UNSYNCED: &str = "unsynced";

pub(super) struct Part {
    pub content: PathBuf,
    bytes: u64,
}

enum Slot {
    Making(Shared<BoxFuture<'static, Result<Arc<Part>, String>>>),
    /// The part is in use while anyone else holds it.
    Ready {
        part: Arc<Part>,
        used_at: SystemTime,
    },
}

pub(super) struct Cache {
    parts: PathBuf,
    scratch: PathBuf,
    most_bytes: u64,
    boot: String,
    slots: Mutex<HashMap<Digest, Slot>>,
}

/// Dropping it removes the folder, which blocks.
pub(super) struct ScratchFolder(PathBuf);

impl ScratchFolder {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        remove(vec![std::mem::take(&mut self.0)]);
    }
}

impl Cache {
    pub fn open(folder: &Path, most_bytes: u64) -> anyhow::Result<Arc<Self>> {
        // Images have setuid programs, which no user of the host may reach.
        create_private(folder)?;
        let [parts, scratch] = ["parts", "scratch"].map(|name| folder.join(name));
        [&parts, &scratch].into_iter().try_for_each(fs::create_dir_all)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let cache = Self { parts, scratch, most_bytes, boot, slots: Mutex::default() };
        for entry in cache.parts.read_dir()? {
            let home = entry?.path();
            match cache.read_part(&home) {
                Some((key, slot)) => drop(cache.slots().insert(key, slot)),
                None => fs::rename(home, cache.scratch_name())?,
            }
        }
        let garbage: Vec<_> = cache.scratch.read_dir()?.flatten().map(|entry| entry.path()).collect();
        if !garbage.is_empty() {
            std::thread::spawn(move || remove(garbage));
        }
        Ok(Arc::new(cache))
    }

    fn read_part(&self, home: &Path) -> Option<(Digest, Slot)> {
        match fs::read_to_string(home.join(UNSYNCED)) {
            Ok(boot) if boot == self.boot => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            _ => return None,
        }
        let part = Part {
            content: home.join(CONTENT),
            bytes: fs::read_to_string(home.join(BYTES)).ok()?.parse().ok()?,
        };
        let used_at = home.join(BYTES).metadata().ok()?.modified().ok()?;
        Some((home.file_name()?.to_str()?.parse().ok()?, Slot::Ready { part: Arc::new(part), used_at }))
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<Digest, Slot>> {
        self.slots.lock().expect("nothing panics under this lock")
    }

    fn scratch_name(&self) -> PathBuf {
        self.scratch.join(Uid(rand::random()).to_string())
    }

    /// A file on this disk that has no name.
    pub fn spool(&self) -> io::Result<File> {
        let path = self.scratch_name();
        let file = File::create_new(&path)?;
        fs::remove_file(path).map(|()| file)
    }

    /// A name for a folder, which is not made yet.
    pub fn scratch_folder(&self) -> ScratchFolder {
        ScratchFolder(self.scratch_name())
    }

    /// If the part is missing, `make` creates its content at the path given, and says how large it is.
    pub async fn get<Making>(
        self: &Arc<Self>,
        key: Digest,
        make: impl FnOnce(PathBuf) -> Making,
    ) -> anyhow::Result<Arc<Part>>
    where
        Making: Future<Output = anyhow::Result<u64>> + Send + 'static,
    {
        let making = match self.slots().entry(key).or_insert_with(|| self.begin(key, make)) {
            Slot::Ready { part, used_at } => {
                *used_at = SystemTime::now();
                return Ok(Arc::clone(part));
            }
            Slot::Making(making) => making.clone(),
        };
        making.await.map_err(|why| anyhow!(why))
    }

    fn begin<Making>(self: &Arc<Self>, key: Digest, make: impl FnOnce(PathBuf) -> Making) -> Slot
    where
        Making: Future<Output = anyhow::Result<u64>> + Send + 'static,
    {
        let cache = Arc::clone(self);
        let draft = self.scratch_name();
        let making = make(draft.join(CONTENT));
        let task = tokio::spawn(async move {
            let made = async {
                fs::create_dir(&draft)?;
                cache.keep(key, &draft, making.await?).await
            };
            match made.await {
                Ok(part) => {
                    cache
                        .slots()
                        .insert(key, Slot::Ready { part: Arc::clone(&part), used_at: SystemTime::now() });
                    cache.trim(0, 0).await;
                    Ok(part)
                }
                Err(error) => {
                    let _ = spawn_blocking(|| remove(vec![draft])).await;
                    cache.slots().remove(&key);
                    Err(format!("{error:#}"))
                }
            }
        });
        Slot::Making(
            task.map(|outcome| outcome.unwrap_or_else(|error| Err(error.to_string()))).boxed().shared(),
        )
    }

    async fn keep(&self, key: Digest, draft: &Path, bytes: u64) -> anyhow::Result<Arc<Part>> {
        let home = self.parts.join(key.to_string());
        let bytes = bytes + OVERHEAD_BYTES;
        fs::write(draft.join(UNSYNCED), &self.boot)?;
        fs::write(draft.join(BYTES), bytes.to_string())?;
        // The mark must reach the disk before the name does. The content need not, so no start waits for that.
        let folder = File::open(draft)?;
        spawn_blocking(move || folder.sync_all()).await??;
        fs::rename(draft, &home)?;
        Ok(Arc::new(Part { content: home.join(CONTENT), bytes }))
    }

    /// Evicts until `wanted_bytes` more would fit and `lacking_bytes` have gone, or all that is left is in use.
    pub async fn trim(&self, wanted_bytes: u64, lacking_bytes: u64) {
        let garbage = self.evict(self.most_bytes.saturating_sub(wanted_bytes), lacking_bytes);
        if !garbage.is_empty() {
            let _ = spawn_blocking(|| remove(garbage)).await;
        }
    }

    fn evict(&self, most_bytes: u64, lacking_bytes: u64) -> Vec<PathBuf> {
        let mut slots = self.slots();
        let mut total = 0u64;
        let mut unused = Vec::new();
        for (key, slot) in slots.iter_mut() {
            let Slot::Ready { part, used_at } = slot else { continue };
            total += part.bytes;
            match Arc::strong_count(part) {
                1 => unused.push((*used_at, *key, part.bytes)),
                _ => *used_at = SystemTime::now(),
            }
        }
        unused.sort_unstable();
        let most_bytes = most_bytes.min(total.saturating_sub(lacking_bytes));
        let mut garbage = Vec::new();
        for (_, key, bytes) in unused {
            if total <= most_bytes {
                break;
            }
            let bin = self.scratch_name();
            match fs::rename(self.parts.join(key.to_string()), &bin) {
                Ok(()) => garbage.push(bin),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    tracing::warn!("cannot evict part {key} of an image: {error}");
                    continue;
                }
            }
            total -= bytes;
            slots.remove(&key);
        }
        garbage
    }

    /// Parts fall out of use with no word to the cache. It also saves what the agent's next run needs.
    pub async fn keep_trimmed(self: Arc<Self>) {
        // Parts from before may not be synced yet.
        let mut since = SystemTime::UNIX_EPOCH;
        loop {
            tokio::time::sleep(TRIM_INTERVAL).await;
            let since = std::mem::replace(&mut since, SystemTime::now());
            self.trim(0, 0).await;
            let lately_used = |slot: &Slot| match slot {
                Slot::Ready { part, used_at } if *used_at >= since => Some((Arc::clone(part), *used_at)),
                _ => None,
            };
            let parts: Vec<_> = self.slots().values().filter_map(lately_used).collect();
            if let Ok(Err(error)) = spawn_blocking(move || save(&parts)).await {
                tracing::warn!("cannot write images to the disk: {error}");
            }
        }
    }
}

/// One sync serves all the new parts.
fn save(parts: &[(Arc<Part>, SystemTime)]) -> io::Result<()> {
    let marks = parts.iter().map(|(part, _)| part.content.with_file_name(UNSYNCED));
    let marks: Vec<_> = marks.filter(|mark| mark.exists()).collect();
    if let Some(mark) = marks.first() {
        rustix::fs::syncfs(File::open(mark)?)?;
    }
    marks.iter().try_for_each(fs::remove_file)?;
    parts.iter().try_for_each(|(part, used_at)| {
        File::open(part.content.with_file_name(BYTES))?.set_modified(*used_at)
    })
}

fn remove(garbage: Vec<PathBuf>) {
    for path in garbage {
        let removed = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        if let Some(error) = removed.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    const MIB: u64 = 1 << 20;

    async fn get(cache: &Arc<Cache>, name: &'static str, makes: &'static AtomicU32) -> Arc<Part> {
        let make = |content| async move {
            makes.fetch_add(1, Relaxed);
            fs::write(content, name)?;
            Ok(MIB)
        };
        cache.get(Digest::of(&[name.as_bytes()]), make).await.unwrap()
    }

    #[tokio::test]
    async fn a_part_is_made_once_and_the_one_unused_the_longest_goes_first() {
        static MAKES: AtomicU32 = AtomicU32::new(0);
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(&folder.path().join("images"), 7 * MIB / 2).unwrap();
        let (held, _) = tokio::join!(get(&cache, "held", &MAKES), get(&cache, "held", &MAKES));
        assert_eq!(MAKES.load(Relaxed), 1);
        let mut paths = Vec::new();
        for name in ["a", "b", "a", "c"] {
            paths.push(get(&cache, name, &MAKES).await.content.clone());
        }
        assert_eq!(paths.iter().map(|path| path.exists()).collect::<Vec<_>>(), [true, false, true, true]);
        cache.trim(0, u64::MAX).await;
        assert_eq!((cache.slots().len(), held.content.exists(), MAKES.load(Relaxed)), (1, true, 4));
    }

    #[tokio::test]
    async fn a_part_outlasts_a_restart_but_not_a_failure_or_a_power_cut_before_it_was_synced() {
        static MAKES: AtomicU32 = AtomicU32::new(0);
        let folder = tempfile::tempdir().unwrap();
        let open = || Cache::open(&folder.path().join("images"), u64::MAX).unwrap();
        let cache = open();
        let failed = cache.get(Digest::of(&[b"a"]), |_| async { anyhow::bail!("no luck") }).await;
        assert_eq!(failed.err().unwrap().to_string(), "no luck");
        get(&cache, "a", &MAKES).await;
        let torn = cache.parts.join(Digest::of(&[b"b"]).to_string());
        fs::create_dir(&torn).unwrap();
        for (name, text) in [(CONTENT, "torn"), (BYTES, "4"), (UNSYNCED, "an earlier boot")] {
            fs::write(torn.join(name), text).unwrap();
        }
        let cache = open();
        for name in ["a", "b"] {
            assert_eq!(fs::read_to_string(&get(&cache, name, &MAKES).await.content).unwrap(), name);
        }
        assert_eq!(MAKES.load(Relaxed), 2);
    }
}
