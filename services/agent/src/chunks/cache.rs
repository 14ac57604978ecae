//! Chunks on this worker's disk, encrypted as they are stored. The part that has been unused the longest goes first.
//!
//! ```text
//! parts/PART/NAME   a chunk. The folder's time is that of the part's last use.
//! scratch/          folders that are being filled or removed
//! ```
//!
//! Every chunk is verified when it is read, so one that a power cut has torn is only a miss. All calls block.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use rustix::fs::{Advice, fadvise};
use sandfleet_checkpoints::{ChunkId, MAX_CHUNK_BYTES};
use sandfleet_events::{PartId, Uid};

use super::scratch::remove;
use crate::data_folder::create_private;
use crate::space::Space;

/// More than its folder takes, so that the limit in bytes also bounds the number of parts.
const PART_OVERHEAD_BYTES: u64 = 64 << 10;
/// The pages of a smaller checkpoint are not worth a sync, and are left to the kernel.
pub(super) const MIN_RECYCLED_CHUNKS: usize = 16;
const BLOCK_BYTES: u64 = 4096;

pub(super) struct Cache {
    parts: PathBuf,
    scratch: PathBuf,
    most_bytes: u64,
    space: Arc<Space>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    parts: HashMap<PartId, Usage>,
    bytes: u64,
}

struct Usage {
    bytes: u64,
    used_at: SystemTime,
    holds: usize,
    /// Since the last save that uses the part.
    restores: u32,
}

/// Its parts are not evicted while this lasts.
pub(super) struct Hold {
    cache: Arc<Cache>,
    parts: Vec<PartId>,
    /// Otherwise the parts are the first to be evicted.
    pub is_wanted: bool,
}

fn on_disk(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

impl State {
    fn usage(&mut self, part: PartId) -> &mut Usage {
        self.parts.entry(part).or_insert_with(|| {
            self.bytes += PART_OVERHEAD_BYTES;
            Usage { bytes: PART_OVERHEAD_BYTES, used_at: SystemTime::now(), holds: 0, restores: 0 }
        })
    }

    fn add(&mut self, part: PartId, bytes: u64) {
        self.usage(part).bytes += bytes;
        self.bytes += bytes;
    }

    fn subtract(&mut self, part: PartId, bytes: u64) {
        let usage = self.usage(part);
        let bytes = bytes.min(usage.bytes);
        usage.bytes -= bytes;
        self.bytes -= bytes;
    }
}

impl Cache {
    pub fn open(folder: &Path, most_bytes: u64, space: Arc<Space>) -> io::Result<Self> {
        let cache = Self {
            parts: folder.join("parts"),
            scratch: folder.join("scratch"),
            most_bytes,
            space,
            state: Mutex::default(),
        };
        [folder, &cache.parts, &cache.scratch].into_iter().try_for_each(create_private)?;
        // The folder itself stays, since a full disk could not make it again.
        for left in cache.scratch.read_dir()? {
            remove(&left?.path());
        }
        for home in cache.parts.read_dir()? {
            let home = home?;
            let Some(part) = home.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            let Ok(chunks) = home.path().read_dir() else { continue };
            let sizes = chunks.filter_map(|chunk| Some(on_disk(chunk.ok()?.metadata().ok()?.len())));
            let mut state = cache.state();
            state.add(part, sizes.sum());
            state.usage(part).used_at = home.metadata()?.modified()?;
        }
        let excess = cache.state().bytes.saturating_sub(most_bytes);
        cache.evict(excess);
        Ok(cache)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    pub fn scratch_name(&self) -> PathBuf {
        self.scratch.join(Uid(rand::random()).to_string())
    }

    fn home_of(&self, part: PartId) -> PathBuf {
        self.parts.join(part.to_string())
    }

    fn path_of(&self, chunk: ChunkId) -> PathBuf {
        self.home_of(chunk.part).join(chunk.name.to_string())
    }

    /// Does not block.
    pub fn hold(self: &Arc<Self>, parts: Vec<PartId>) -> Hold {
        let mut state = self.state();
        parts.iter().for_each(|&part| state.usage(part).holds += 1);
        Hold { cache: Arc::clone(self), parts, is_wanted: true }
    }

    /// Says whether this is the first restore from `part` since a save. A later one is of a checkpoint with copies.
    pub fn note_restore(&self, part: PartId) -> bool {
        let _ = File::open(self.home_of(part)).and_then(|home| home.set_modified(SystemTime::now()));
        let mut state = self.state();
        let usage = state.usage(part);
        usage.restores = usage.restores.saturating_add(1);
        usage.restores == 1
    }

    pub fn has(&self, chunk: ChunkId) -> bool {
        self.path_of(chunk).exists()
    }

    /// After a last read, the kernel is told to drop its copy. The plain bytes then take those very pages, which in a
    /// virtual machine is several times as fast as taking new ones.
    pub fn read(&self, chunk: ChunkId, is_last_read: bool) -> Option<Vec<u8>> {
        let file = File::open(self.path_of(chunk)).ok()?;
        let mut stored = vec![0; file.metadata().ok()?.len().min(MAX_CHUNK_BYTES as u64) as usize];
        (&file).read_exact(&mut stored).ok()?;
        if is_last_read {
            let _ = fadvise(&file, 0, None, Advice::DontNeed);
        }
        Some(stored)
    }

    /// Gets the chunks of a new checkpoint ready for its restore: in memory, and clean, so that they can be dropped.
    pub fn prepare(&self, chunks: &[ChunkId]) {
        if chunks.len() < MIN_RECYCLED_CHUNKS {
            return;
        }
        for &chunk in chunks {
            let Ok(mut file) = File::open(self.path_of(chunk)) else { continue };
            self.state().usage(chunk.part).restores = 0;
            let _ = io::copy(&mut file, &mut io::sink()).and_then(|_| file.sync_data());
        }
    }

    /// Does nothing if there is no room, since a cache may miss.
    pub fn write(&self, chunk: ChunkId, stored: &[u8]) {
        let bytes = on_disk(stored.len() as u64);
        let is_full = || self.state().bytes + bytes > self.most_bytes;
        if is_full() {
            // With some to spare, so that not every chunk takes a look at all parts.
            self.evict(bytes + self.most_bytes / 16);
        }
        if is_full() || self.space.shortfall_bytes() > 0 {
            return;
        }
        let path = self.path_of(chunk);
        let Ok(mut file) = create_private(&self.home_of(chunk.part)).and_then(|()| File::create_new(&path))
        else {
            return;
        };
        match file.write_all(stored) {
            Ok(()) => self.state().add(chunk.part, bytes),
            Err(_) => drop(fs::remove_file(path)),
        }
    }

    /// For a chunk that has turned out to be damaged.
    pub fn forget(&self, chunk: ChunkId) {
        let path = self.path_of(chunk);
        if let Ok(metadata) = path.metadata()
            && fs::remove_file(path).is_ok()
        {
            self.state().subtract(chunk.part, on_disk(metadata.len()));
        }
    }

    /// Until `bytes` have gone, or all that is left is held.
    pub fn evict(&self, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let mut state = self.state();
        let unused = state.parts.iter().filter(|(_, usage)| usage.holds == 0);
        let mut unused: Vec<_> = unused.map(|(&part, usage)| (usage.used_at, part)).collect();
        unused.sort_unstable();
        let goal = state.bytes.saturating_sub(bytes);
        let mut garbage = Vec::new();
        for (_, part) in unused {
            if state.bytes <= goal {
                break;
            }
            let bin = self.scratch_name();
            match fs::rename(self.home_of(part), &bin) {
                Ok(()) => garbage.push(bin),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    tracing::warn!("cannot evict part {part} of a checkpoint: {error}");
                    continue;
                }
            }
            state.subtract(part, u64::MAX);
            state.parts.remove(&part);
        }
        drop(state);
        garbage.iter().for_each(|bin| remove(bin));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.cache.state();
        for &part in &self.parts {
            let usage = state.usage(part);
            usage.holds -= 1;
            usage.used_at = if self.is_wanted { SystemTime::now() } else { SystemTime::UNIX_EPOCH };
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Digest;

    use super::*;

    const CHUNK: &[u8] = &[7; 500_000];

    fn open(folder: &Path, parts: u64) -> Arc<Cache> {
        let most_bytes = parts * (on_disk(CHUNK.len() as u64) + PART_OVERHEAD_BYTES) + PART_OVERHEAD_BYTES;
        Arc::new(Cache::open(folder, most_bytes, Space::open(folder, None).unwrap()).unwrap())
    }

    fn chunk(part: u64) -> ChunkId {
        ChunkId { part: PartId::new(part), name: Digest::default() }
    }

    fn write(cache: &Arc<Cache>, part: u64) -> Hold {
        let hold = cache.hold(vec![PartId::new(part)]);
        cache.write(chunk(part), CHUNK);
        hold
    }

    fn cached(cache: &Cache) -> Vec<u64> {
        (0..10).filter(|&part| cache.read(chunk(part), true).is_some_and(|bytes| bytes == CHUNK)).collect()
    }

    #[test]
    fn a_full_cache_evicts_what_is_unwanted_or_old_and_never_what_is_held() {
        let folder = tempfile::tempdir().unwrap();
        let cache = open(folder.path(), 3);
        let held = write(&cache, 1);
        drop(write(&cache, 2));
        write(&cache, 3).is_wanted = false;
        cache.evict(1);
        assert_eq!(cached(&cache), [1, 2]);
        let others = [4, 5, 6].map(|part| write(&cache, part));
        assert_eq!(cached(&cache), [1, 4, 5]);
        drop((held, others));
        cache.evict(u64::MAX);
        assert_eq!((cache.state().bytes, cache.parts.read_dir().unwrap().count()), (0, 0));
    }

    #[test]
    fn a_restart_keeps_the_chunks_within_the_new_limit_and_no_plain_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let cache = open(folder.path(), 3);
        drop([1, 2, 3].map(|part| write(&cache, part)));
        let plain = cache.scratch_name();
        fs::create_dir(&plain).unwrap();
        fs::write(plain.join("pages"), "memory").unwrap();
        assert_eq!(cached(&open(folder.path(), 3)), [1, 2, 3]);
        assert!(!plain.exists());
        assert_eq!(cached(&open(folder.path(), 1)).len(), 1);
    }
}
