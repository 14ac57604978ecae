//! Saves a sandbox's own files from outside, while nothing in the sandbox runs.

use std::fs::File;
use std::io::{self, BufWriter};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use sandfleet_images::{pack_bare, pack_upper};
use tokio::task::spawn_blocking;

use super::freezer::Override;
use super::handles::{GONE, Handles};
use super::monitor::Stopped;
use super::pidfd::{Pidfd, is_alive};
use crate::host_users::become_user_of;
use crate::runtime::SaveLimits;

const BUFFER_BYTES: usize = 128 << 10;

pub(super) async fn save(sandbox: &Handles, tar: File, limits: SaveLimits) -> anyhow::Result<()> {
    let guest = sandbox.guest.clone().context(GONE)?;
    let (disk, has_image) = (sandbox.disk(), sandbox.spec.needs_image());
    ensure!(disk.is_some() || !sandbox.folder.has_disk(), "the agent cannot reach its disk");
    let (pid, own_guest) = (sandbox.folder.read_pid().context(GONE)?, guest.clone());
    let out = BufWriter::with_capacity(BUFFER_BYTES, tar);
    // Without an image the limit is the sandbox's memory, and files with holes can be larger.
    let max_bytes = limits.files_bytes.saturating_mul(if has_image { 1 } else { 2 }).min(limits.room_bytes);
    let pack = move || match disk {
        Some(disk) if has_image => pack_upper(&disk.upper(), out, max_bytes),
        Some(disk) => pack_bare(&disk.upper(), out, max_bytes),
        None => with_root_of(pid, &own_guest, |root| pack_bare(root, out, max_bytes)),
    };
    // The thread goes on even if this future is dropped, so the thread owns what holds the sandbox still.
    if let Some(freezer) = &sandbox.freezer {
        let frozen = freezer.apply(Override::Freeze)?;
        freezer.until_still().await?;
        return spawn_blocking(move || (pack(), drop(frozen)).0).await?;
    }
    // The end of one save would let the sandbox run during another.
    let _turn = sandbox.stopping.lock().await;
    let stopped = Stopped::begin(&sandbox.folder, &guest).await?;
    let (outcome, stopped) = spawn_blocking(move || (pack(), stopped)).await?;
    stopped.end().await.and(outcome)
}

/// `read` runs on a thread of its own, which may have to become the sandbox's user for good.
fn with_root_of(
    pid: i32,
    guest: &Pidfd,
    read: impl FnOnce(&Path) -> anyhow::Result<()> + Send,
) -> anyhow::Result<()> {
    let reading = || {
        let open = || File::open(format!("/proc/{pid}/root"));
        let root = match open() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                become_user_of(pid).and_then(|()| open())
            }
            opened => opened,
        };
        // If the guest still lives, the pid was its own.
        ensure!(is_alive(guest), GONE);
        let root = root.context("the agent cannot reach its files")?;
        read(Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())))
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, reading)?;
        thread.join().map_err(|_| anyhow!("the thread that reads them has panicked"))?
    })
}
