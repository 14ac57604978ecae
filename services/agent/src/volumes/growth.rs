//! How much the whole shared file system has grown. That takes one cheap call, and says when a volume may have filled.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::statvfs;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::tree::cost_of;

/// All the volumes of a worker share a reading for this long.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Growth {
    folder: PathBuf,
    last: Mutex<Option<Sample>>,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    used_bytes: u64,
    grown_bytes: u64,
}

impl Growth {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, last: Mutex::default() }
    }

    /// The sum of every rise so far.
    pub async fn bytes(&self) -> io::Result<u64> {
        let mut last = self.last.lock().await;
        if let Some(sample) = last.filter(|sample| sample.at.elapsed() < SAMPLE_INTERVAL) {
            return Ok(sample.grown_bytes);
        }
        let folder = self.folder.clone();
        let figures = spawn_blocking(move || statvfs(folder)).await??;
        let blocks = figures.f_blocks.saturating_sub(figures.f_bfree).saturating_mul(figures.f_frsize);
        let files = figures.f_files.saturating_sub(figures.f_ffree).saturating_mul(cost_of(0));
        let used_bytes = blocks.saturating_add(files);
        let grown_bytes =
            last.map_or(0, |last| last.grown_bytes.wrapping_add(used_bytes.saturating_sub(last.used_bytes)));
        *last = Some(Sample { at: Instant::now(), used_bytes, grown_bytes });
        Ok(grown_bytes)
    }
}
