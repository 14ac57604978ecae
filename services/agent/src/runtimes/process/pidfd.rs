//! A hold on a process that no reuse of its pid can mislead.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A guest's pidfd turns readable once the guest, and with it every process in the sandbox, is gone.
pub(super) type Pidfd = Arc<AsyncFd<OwnedFd>>;

pub(super) fn open(pid: i32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid).filter(|_| pid > 1).ok_or(io::ErrorKind::InvalidData)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

#[expect(unsafe_code, reason = "tokio has no safe way to wait on a pidfd")]
pub(super) fn watch(pid: i32) -> io::Result<Pidfd> {
    let pidfd = open(pid)?;
    // SAFETY: an `OwnedFd` stays open, under one number, for as long as its owner lives.
    Ok(Arc::new(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?))
}

pub(super) fn is_alive(process: &Pidfd) -> bool {
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
}

/// With no process, this returns at once.
pub(super) async fn until_gone(process: Option<&Pidfd>) {
    if let Some(process) = process {
        let _ = process.readable().await;
    }
}
