//! All that one sandbox has on the host, from before its boot until its removal.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use futures::future::OptionFuture;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_send_signal, waitid};
use sandfleet_bus::internal::retry_policy;
use tokio::process::Child;
use tokio::time::timeout;

use super::checkpointer::DUMP_TIMEOUT;
use super::disk::Disk;
use super::folder::{Folder, Record};
use super::freezer::Freezer;
use super::launcher::Profile;
use super::pidfd::{self, Pidfd, is_alive};
use super::virtual_machine::VirtualMachine;
use super::{headroom, monitor, tracer};
use crate::cgroups::Cgroup;
use crate::images::Unpacked;
use crate::space::{Account, Space};

/// How long a launcher gets to write its guest's pid, or to exit after its guest.
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(2);
const PID_RETRY_DELAY: Duration = Duration::from_millis(10);

pub(super) struct HostResources {
    pub folder: Folder,
    pub record: Record,
    pub virtual_machine: Option<&'static VirtualMachine>,
    pub guest: Option<Pidfd>,
    /// The launcher's process. None if an earlier run of the agent started it.
    pub launcher: Option<Child>,
    /// Set once the sandbox is activated, if its cgroup can freeze.
    pub freezer: Option<Arc<Freezer>>,
    pub disk: Option<Arc<Disk>>,
    /// Held so that the image is not evicted.
    pub image: Option<Arc<Unpacked>>,
    /// The sandbox's part of the worker's disk.
    pub account: Option<Arc<Account>>,
}

/// A pid can be reused, so each member is looked for again once its pidfd is open.
fn kill_members(cgroup: &Cgroup) {
    let opened: Vec<_> =
        cgroup.members().into_iter().filter_map(|pid| Some((pid, pidfd::open(pid).ok()?))).collect();
    let members = cgroup.members();
    for (_, pidfd) in opened.iter().filter(|(pid, _)| members.contains(pid)) {
        let _ = pidfd_send_signal(pidfd, Signal::KILL);
    }
}

impl HostResources {
    pub fn new(profile: &'static Profile, folder: Folder, record: Record) -> Self {
        Self {
            folder,
            record,
            virtual_machine: profile.virtual_machine.as_ref(),
            guest: None,
            launcher: None,
            freezer: None,
            disk: None,
            image: None,
            account: None,
        }
    }

    /// What an earlier run of the agent left.
    pub async fn find(profile: &'static Profile, folder: Folder, record: Record) -> io::Result<Self> {
        // The last run may have died so lately that the launcher is still at work.
        let has_settled =
            || async { (!folder.has_living_guest() || folder.read_pid().is_some()).then_some(()).ok_or(()) };
        let policy = retry_policy(PID_RETRY_DELAY, PID_RETRY_DELAY).with_total_delay(Some(LAUNCHER_TIMEOUT));
        let _ = has_settled.retry(policy).await;
        // A dump that the last run began ends by itself, and would then undo what this run does to the freezer.
        let is_left_alone = || async {
            if !folder.is_being_dumped() {
                return Ok(());
            }
            record.cgroup.iter().for_each(tracer::unblock_any);
            Err(())
        };
        let _ = is_left_alone.retry(policy.with_total_delay(Some(DUMP_TIMEOUT))).await;
        let mut resources = Self::new(profile, folder, record);
        resources.watch_guest()?;
        resources.find_freezer(profile);
        // An agent that has lost the right to mount can still supervise the sandbox.
        let disk = Disk::find(&resources.folder, || resources.is_alive()).inspect_err(|error| {
            tracing::warn!("cannot reach a sandbox's disk, so it can have no snapshot: {error}")
        });
        resources.disk = disk.unwrap_or_default().map(Arc::new);
        Ok(resources)
    }

    /// `guest` stays None if the guest is gone.
    pub fn watch_guest(&mut self) -> io::Result<()> {
        // The lock is checked after the pidfd is open, which proves that the pid was still the guest's.
        self.guest = match self.folder.read_pid().map(pidfd::watch).filter(|_| self.folder.has_living_guest())
        {
            // The launcher may hold the lock for a moment longer than the guest.
            Some(Err(error)) if error.raw_os_error() == Some(libc::ESRCH) => None,
            watched => watched.transpose()?,
        };
        Ok(())
    }

    pub fn is_alive(&self) -> bool {
        self.guest.as_ref().is_some_and(is_alive)
    }

    pub fn find_freezer(&mut self, profile: &Profile) {
        let parts = self.record.cgroup.clone().zip(self.guest.clone());
        let is_always_kept = profile.has_own_kernel || self.record.is_restored;
        self.freezer = parts.and_then(|(cgroup, guest)| {
            Freezer::new(profile, self.folder.clone(), cgroup, guest, is_always_kept)
        });
    }

    pub fn cgroup_join_files(&self) -> Vec<PathBuf> {
        self.record.cgroup.as_ref().map(Cgroup::join_files).unwrap_or_default()
    }

    /// The limit of the sandbox's cgroup.
    pub fn host_memory_mib(&self) -> u32 {
        let memory_mib = self.record.spec.limits.memory_mib;
        self.virtual_machine.map_or(memory_mib, |machine| (machine.host_memory_mib)(memory_mib))
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let inside = self.virtual_machine.map(|machine| (machine.look_inside)(&self.folder));
        match &self.record.cgroup {
            Some(cgroup) => cgroup.kills_for_memory() > 0 || inside.is_some_and(|it| it.kills_for_memory > 0),
            None => monitor::Readings::of(&self.folder).kills_for_memory > 0,
        }
    }

    /// Has the host allocate what the sandbox can write, and keeps it so.
    pub fn secure_disk(&self) -> impl Future<Output = io::Result<()>> + use<> {
        let parts = self.disk.clone().zip(self.account.clone());
        async {
            let Some((disk, account)) = parts else { return Ok(()) };
            tokio::task::spawn_blocking(move || headroom::start(&disk, &account)).await?
        }
    }

    /// Returns once a sandbox that has no cgroup is held to its limits by a monitor.
    pub fn ensure_monitor(&self) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let guest = self.guest.as_ref().filter(|guest| self.record.cgroup.is_none() && is_alive(guest));
        let memory_mib = self.record.spec.limits.memory_mib;
        let starting = guest.map(|guest| monitor::ensure_running(&self.folder, guest, memory_mib));
        async { OptionFuture::from(starting).await.unwrap_or(Ok(())) }
    }

    /// Starts another monitor if the last has died. It does not wait, and the next call retries a failure.
    pub fn revive_monitor(&self) {
        drop(self.ensure_monitor());
    }

    /// Makes a sandbox of an earlier run as safe as a new one, also if that run was of an earlier release.
    pub async fn take_over(&mut self, space: &Arc<Space>) {
        self.account = Some(Arc::new(space.enter(self.disk.is_some(), true)));
        let _ = self.folder.allocate_results();
        if let Some((cgroup, allocation)) = self.record.cgroup.as_ref().zip(self.record.allocation.as_ref())
            && let Err(error) = cgroup.promise_cpu(allocation.size.cpu_millis)
        {
            tracing::warn!("a sandbox that runs already may lose its CPU to one that bursts: {error}");
        }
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
            // The signal fails only if the guest is gone already.
            let _ = pidfd_send_signal(guest, Signal::KILL);
        }
        if let Some(cgroup) = &self.record.cgroup {
            // The others would run until the guest has died, though the sandbox may be running elsewhere by now.
            if cgroup.is_frozen() {
                kill_members(cgroup);
            }
            // A process must run in order to die.
            let _ = cgroup.set_frozen(false);
            let _ = cgroup.limit_cpu(None);
        }
        pidfd::until_gone(self.guest.as_ref()).await;
        if let Some(guest) = &self.guest {
            // An agent that is the first process of a container inherits the guests of runc.
            let _ = waitid(WaitId::PidFd(guest.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        }
        if let Some(launcher) = &mut self.launcher
            && timeout(LAUNCHER_TIMEOUT, launcher.wait()).await.is_err()
            && let Some(group) = launcher.id().and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            // The launcher is stuck in its set-up, and any child that it has is still in its group.
            let _ = kill_process_group(group, Signal::KILL);
            let _ = launcher.wait().await;
        }
        // Helpers beside the sandbox, and whatever a launcher that was cut short has left.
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
        let Self { folder, disk, account, .. } = self;
        let clearing = tokio::task::spawn_blocking(move || {
            drop(disk);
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
