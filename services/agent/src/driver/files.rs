//! Reads a sandbox's own files from outside, while nothing in the sandbox runs.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use tokio::task::spawn_blocking;

use super::enclosure::{Pidfd, is_alive};
use super::freezer::Purpose;
use super::monitor::Stopped;
use super::sandbox::Shared;
use crate::host_users::become_user_of;

#[derive(Clone, Copy)]
pub(crate) enum Files<'a> {
    /// The upper folder of the overlay on its image.
    Upper(&'a Path),
    /// The root of a sandbox without an image, where the host's folders may be mounted.
    Bare(&'a Path),
}

pub(super) async fn read_still<T: Send + 'static>(
    sandbox: &Shared,
    read: impl FnOnce(Files<'_>) -> T + Send + 'static,
) -> anyhow::Result<T> {
    let guest = sandbox.guest.clone().context("it no longer runs")?;
    let (layer, has_image) = (sandbox.layer.clone(), sandbox.blank.needs_image());
    ensure!(layer.is_some() || !sandbox.folder.has_disk(), "the agent cannot reach its disk");
    let (pid, own_guest) = (sandbox.folder.read_pid().context("it no longer runs")?, guest.clone());
    let read = move || match layer {
        Some(layer) if has_image => Ok(read(Files::Upper(&layer.upper()))),
        Some(layer) => Ok(read(Files::Bare(&layer.upper()))),
        None => read_root(pid, &own_guest, read),
    };
    // The thread goes on even if this future is dropped, so the hold is the thread's.
    if let Some(freezer) = &sandbox.freezer {
        let hold = freezer.hold(Purpose::ReadFiles)?;
        freezer.until_still().await?;
        return spawn_blocking(move || (read(), drop(hold)).0).await?;
    }
    // The end of one hold would let the sandbox run during another.
    let _turn = sandbox.stopping.lock().await;
    let stopped = Stopped::begin(&sandbox.folder, &guest).await?;
    let (outcome, stopped) = spawn_blocking(move || (read(), stopped)).await?;
    stopped.end().await.and(outcome)
}

/// It reads on a thread of its own, which may have to become the sandbox's user for good.
fn read_root<T: Send>(
    pid: i32,
    guest: &Pidfd,
    read: impl FnOnce(Files<'_>) -> T + Send,
) -> anyhow::Result<T> {
    let reading = || {
        let open = || File::open(format!("/proc/{pid}/root"));
        let root = match open() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                become_user_of(pid).and_then(|()| open())
            }
            opened => opened,
        };
        // If the guest still lives, the pid was its own.
        ensure!(is_alive(guest), "it no longer runs");
        let root = root.context("the agent cannot reach its files")?;
        Ok(read(Files::Bare(Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())))))
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, reading)?;
        thread.join().map_err(|_| anyhow!("the thread that reads them has panicked"))?
    })
}
