//! All that one sandbox has on the host, from before its boot until its removal.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures::future::OptionFuture;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, pidfd_send_signal, waitid,
};
use std::os::fd::AsFd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::cgroups::Cgroup;
use super::folder::{Folder, Record};
use super::freezer::Freezer;
use super::layer::Layer;
use super::{headroom, monitor};
use crate::images::Unpacked;
use crate::space::{Account, Space};

/// How long a runtime gets to explain a failure or to exit after its guest, and the guest to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const SETTLE_PAUSE: Duration = Duration::from_millis(10);

/// It turns readable once the guest, and with it every process in the sandbox, is gone.
pub(super) type Pidfd = Arc<AsyncFd<OwnedFd>>;

pub(super) struct Enclosure {
    pub folder: Folder,
    pub record: Record,
    pub guest: Option<Pidfd>,
    /// The runtime's own process. None if an earlier run of the agent started it.
    pub launcher: Option<Child>,
    /// Set once it is activated, if its cgroup can freeze.
    pub freezer: Option<Arc<Freezer>>,
    pub layer: Option<Arc<Layer>>,
    /// It keeps the image from eviction.
    pub image: Option<Arc<Unpacked>>,
    /// Its part of the worker's disk.
    pub account: Option<Arc<Account>>,
}

fn open_pidfd(pid: i32) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid).filter(|_| pid > 1).ok_or(io::ErrorKind::InvalidData)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

#[expect(unsafe_code, reason = "tokio has no safe way to wait on a pidfd")]
fn watch(pid: i32) -> io::Result<Pidfd> {
    let pidfd = open_pidfd(pid)?;
    // SAFETY: an `OwnedFd` stays open, under one number, for as long as its owner lives.
    Ok(Arc::new(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?))
}

pub(super) fn is_alive(guest: &Pidfd) -> bool {
    poll(&mut [PollFd::new(guest, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
}

/// A pid can be reused, so each is looked for again once its pidfd is open.
fn kill_members(cgroup: &Cgroup) {
    let opened: Vec<_> =
        cgroup.members().into_iter().filter_map(|pid| Some((pid, open_pidfd(pid).ok()?))).collect();
    let members = cgroup.members();
    for (_, pidfd) in opened.iter().filter(|(pid, _)| members.contains(pid)) {
        let _ = pidfd_send_signal(pidfd, Signal::KILL);
    }
}

impl Enclosure {
    pub fn new(folder: Folder, record: Record) -> Self {
        Self {
            folder,
            record,
            guest: None,
            launcher: None,
            freezer: None,
            layer: None,
            image: None,
            account: None,
        }
    }

    /// What an earlier run of the agent left.
    pub async fn find(folder: Folder, record: Record) -> io::Result<Self> {
        // The last run may have died so lately that the runtime is still starting.
        let settling = async {
            while folder.has_living_guest() && folder.read_pid().is_none() {
                sleep(SETTLE_PAUSE).await;
            }
        };
        let _ = timeout(PATIENCE, settling).await;
        let mut enclosure = Self::new(folder, record);
        enclosure.watch_guest()?;
        enclosure.freezer = Freezer::of(&enclosure);
        // An agent that has lost the right to mount can still tend the sandbox.
        let layer = Layer::find(&enclosure.folder, || enclosure.is_alive()).inspect_err(|error| {
            tracing::warn!("cannot reach a sandbox's disk, so it can have no snapshot: {error}")
        });
        enclosure.layer = layer.unwrap_or_default().map(Arc::new);
        Ok(enclosure)
    }

    /// `guest` stays None if it is gone.
    pub fn watch_guest(&mut self) -> io::Result<()> {
        // The lock is checked after the pidfd is open, which proves that the pid was still the guest's.
        self.guest = match self.folder.read_pid().map(watch).filter(|_| self.folder.has_living_guest()) {
            // The runtime may hold the lock for a moment longer than the guest.
            Some(Err(error)) if error.raw_os_error() == Some(libc::ESRCH) => None,
            watched => watched.transpose()?,
        };
        Ok(())
    }

    pub fn is_alive(&self) -> bool {
        self.guest.as_ref().is_some_and(is_alive)
    }

    pub async fn ended(&self) {
        if let Some(guest) = &self.guest {
            let _ = guest.readable().await;
        }
    }

    pub fn ran_out_of_memory(&self) -> bool {
        match &self.record.cgroup {
            Some(cgroup) => cgroup.kills_for_memory() > 0,
            None => monitor::Readings::of(&self.folder).kills_for_memory > 0,
        }
    }

    /// Has the host allocate what the sandbox can write, and keeps it so.
    pub fn secure_disk(&self) -> impl Future<Output = io::Result<()>> + use<> {
        let disk = self.layer.clone().zip(self.account.clone());
        async {
            let Some((layer, account)) = disk else { return Ok(()) };
            tokio::task::spawn_blocking(move || headroom::start(&layer, &account)).await?
        }
    }

    /// Returns once a sandbox that has no cgroup is held to its limits by a monitor.
    pub fn ensure_monitor(&self) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let guest = self.guest.as_ref().filter(|guest| self.record.cgroup.is_none() && is_alive(guest));
        let memory_mib = self.record.blank.limits.memory_mib;
        let starting = guest.map(|guest| monitor::ensure_running(&self.folder, guest, memory_mib));
        async { OptionFuture::from(starting).await.unwrap_or(Ok(())) }
    }

    /// Starts another if its monitor has died. That goes on by itself, and a failure is mended at the next call.
    pub fn revive_monitor(&self) {
        drop(self.ensure_monitor());
    }

    /// Makes a sandbox of an earlier run as safe as a new one, also if that run was of an earlier release.
    pub async fn take_over(&mut self, space: &Arc<Space>) {
        self.account = Some(Arc::new(space.enter(self.layer.is_some(), true)));
        let _ = self.folder.allocate_results();
        if let Err(error) = self.secure_disk().await {
            tracing::warn!("cannot set space aside for a sandbox that runs already: {error}");
        }
        if let Err(error) = self.ensure_monitor().await {
            tracing::warn!("a sandbox that runs already: {error:#}");
        }
    }

    pub async fn kill(&mut self) {
        self.freezer.iter().for_each(|freezer| freezer.give_up());
        if self.guest.is_none() {
            let _ = self.watch_guest();
        }
        if let Some(guest) = &self.guest {
            // It fails only if the guest is gone already.
            let _ = pidfd_send_signal(guest, Signal::KILL);
        }
        if let Some(cgroup) = &self.record.cgroup {
            // A process must run in order to die.
            let _ = cgroup.switch().map(|switch| fs::write(switch.path, switch.thaw));
            let _ = cgroup.limit_cpu(None);
        }
        self.ended().await;
        if let Some(guest) = &self.guest {
            // An agent that is the first process of a container inherits the guests of runc.
            let _ = waitid(WaitId::PidFd(guest.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        }
        if let Some(launcher) = &mut self.launcher
            && timeout(PATIENCE, launcher.wait()).await.is_err()
            && let Some(group) = launcher.id().and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            // It is stuck in its set-up, and any child that it has is still in its group.
            let _ = kill_process_group(group, Signal::KILL);
            let _ = launcher.wait().await;
        }
        // Helpers beside the sandbox, and whatever a runtime that was cut short has left.
        self.record.cgroup.iter().for_each(kill_members);
    }

    /// Call `kill` first.
    pub async fn clear(self) {
        if let Some(cgroup) = &self.record.cgroup
            && let Err(error) = cgroup.remove().await
        {
            // The folder is the only record of the cgroup, and lets the next run try again.
            return tracing::warn!("cannot remove the cgroup {cgroup:?}: {error}");
        }
        // Unmounting and freeing a large disk take a while.
        let Self { folder, layer, account, .. } = self;
        let clearing = tokio::task::spawn_blocking(move || {
            drop(layer);
            folder.remove();
            drop(account);
        });
        let _ = clearing.await;
    }

    pub async fn remove(mut self) {
        self.kill().await;
        self.clear().await;
    }
}
