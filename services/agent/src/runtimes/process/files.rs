//! Saves a sandbox's own files from outside.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use futures::future::OptionFuture;
use sandfleet_images::{pack_bare, pack_upper};
use tokio::sync::OwnedMutexGuard;
use tokio::task::spawn_blocking;

use super::cancellable::Interest;
use super::freezer::{Override, OverrideGuard};
use super::handles::{GONE, Handles};
use super::monitor::Stopped;
use super::pidfd::{Pidfd, is_alive};
use crate::host_users::become_user_of;
use crate::runtime::SaveLimits;

/// Keeps a sandbox from running until it is dropped. A thread goes on even if its future is dropped, so the thread
/// that reads the sandbox owns this.
pub(super) struct Standstill {
    _frozen: Option<OverrideGuard>,
    stopped: Option<Stopped>,
    /// The end of one save would let the sandbox run during another.
    _turn: OwnedMutexGuard<()>,
}

impl Standstill {
    pub async fn begin(sandbox: &Handles) -> anyhow::Result<Self> {
        let turn = Arc::clone(&sandbox.saving).lock_owned().await;
        let Some(freezer) = &sandbox.freezer else {
            let stopped = Stopped::begin(&sandbox.folder, sandbox.guest.as_ref().context(GONE)?).await?;
            return Ok(Self { _frozen: None, stopped: Some(stopped), _turn: turn });
        };
        let frozen = freezer.apply(Override::Freeze)?;
        freezer.until_still().await?;
        Ok(Self { _frozen: Some(frozen), stopped: None, _turn: turn })
    }

    /// Fails if any process has run meanwhile.
    async fn end(mut self) -> anyhow::Result<()> {
        OptionFuture::from(self.stopped.take().map(Stopped::end)).await.unwrap_or(Ok(()))
    }
}

pub(super) async fn save(
    sandbox: &Handles,
    standstill: Standstill,
    tar: File,
    limits: SaveLimits,
) -> anyhow::Result<()> {
    let interest = Interest::default();
    let pack = packer(sandbox, interest.in_writes_to(tar), limits)?;
    let (outcome, standstill) = spawn_blocking(move || (pack(), standstill)).await?;
    standstill.end().await.and(outcome)
}

/// Of a sandbox that runs. It stops at a file that vanishes or shrinks.
pub(super) async fn precopy(sandbox: &Handles, tar: File, limits: SaveLimits) -> anyhow::Result<()> {
    let interest = Interest::default();
    spawn_blocking(packer(sandbox, interest.in_writes_to(tar), limits)?).await?
}

/// What it gives blocks.
fn packer<Out: Write + Send>(
    sandbox: &Handles,
    out: Out,
    limits: SaveLimits,
) -> anyhow::Result<impl FnOnce() -> anyhow::Result<()> + use<Out>> {
    let guest = sandbox.guest.clone().context(GONE)?;
    let (disk, has_image) = (sandbox.disk(), sandbox.spec.needs_image());
    ensure!(disk.is_some() || !sandbox.folder.has_disk(), "the agent cannot reach its disk");
    let pid = sandbox.folder.read_pid().context(GONE)?;
    // Without an image the limit is the sandbox's memory, and files with holes can be larger.
    let max_bytes = limits.files_bytes.saturating_mul(if has_image { 1 } else { 2 }).min(limits.room_bytes);
    Ok(move || match disk {
        Some(disk) if has_image => pack_upper(&disk.upper(), out, max_bytes),
        Some(disk) => pack_bare(&disk.upper(), out, max_bytes),
        None => with_root_of(pid, &guest, |root| pack_bare(root, out, max_bytes)),
    })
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
