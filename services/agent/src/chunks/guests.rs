//! The guest's program that runs in saved memory. The region keeps each as an ordinary blob.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_bus::internal::ChunkCall;
use sandfleet_events::{Digest, PartId, SandboxUid};
use tokio::io::BufReader;
use tokio::time::{Instant, sleep};

use super::Chunks;
use crate::images::fetch::Downloader;
use crate::runtime::Io;

const UPLOAD_TIMEOUT: Duration = Duration::from_mins(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct GuestProgram {
    pub digest: Digest,
    pub path: PathBuf,
}

impl Chunks {
    fn offered_guests(&self) -> MutexGuard<'_, HashMap<Digest, PathBuf>> {
        self.guests.lock().expect("nothing panics under this lock")
    }

    /// Returns once the region has the program.
    pub(super) async fn store_guest(&self, part: PartId, guest: Option<GuestProgram>) -> anyhow::Result<()> {
        let Some(GuestProgram { digest, path }) = guest else { return Ok(()) };
        let bytes = path.metadata().context("cannot find the guest's program")?.len();
        self.offered_guests().insert(digest, path);
        let remote = self.remote()?;
        let deadline = Instant::now() + UPLOAD_TIMEOUT;
        while !remote.ask::<bool>(ChunkCall::OfferGuest { part, digest, bytes }).await? {
            ensure!(Instant::now() < deadline, "the guest's program was not stored in {UPLOAD_TIMEOUT:?}");
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Answers `Service::GuestProgram`.
    pub fn serve_guest(&self, digest: Digest) -> anyhow::Result<impl Io + use<>> {
        let path = self.offered_guests().get(&digest).cloned().context("it has offered no such program")?;
        let program = BufReader::with_capacity(BUFFER_BYTES, tokio::fs::File::from_std(File::open(path)?));
        Ok(tokio::io::join(program, tokio::io::sink()))
    }

    /// The program that the checkpoint of `sandbox` needs, verified, in a file with no name.
    pub async fn fetch_guest(&self, sandbox: SandboxUid, digest: Digest) -> anyhow::Result<File> {
        let remote = self.remote()?;
        let fetching = async {
            let bytes = remote.ask::<u64>(ChunkCall::GuestSize { sandbox, digest }).await?;
            let path = self.cache.scratch_name();
            let file = File::create_new(&path)?;
            fs::remove_file(path)?;
            let downloader =
                Downloader::new(remote.bus.clone(), remote.worker.clone(), Arc::clone(&remote.s3));
            Arc::new(downloader).download(digest, Some(bytes), file).await
        };
        fetching.await.with_context(|| format!("cannot get the guest's program {digest:.12}"))
    }
}
