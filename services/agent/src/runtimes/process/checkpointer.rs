//! What differs between the runtimes that can save memory.

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use backon::BlockingRetryable;
use sandfleet_bus::internal::retry_policy;

use super::folder::Folder;
use crate::cgroups::Cgroup;
use crate::child;
use crate::runtime::{BootSpec, SaveError};

/// For a dump or a restore, of any size.
pub(crate) const DUMP_TIMEOUT: Duration = Duration::from_mins(10);
const LOCK_FD: RawFd = 9;
const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_micros(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A checkpointer has no state, since a sandbox outlives the launcher that started it. Its calls block.
pub(crate) trait Checkpointer: Sync {
    /// An error says what the machine lacks. This is asked at each save, so remember the answer.
    fn format(&self) -> anyhow::Result<Format>;

    /// Writes the memory and processes of a sandbox whose cgroup is frozen, and leaves them alive. The freezer is the
    /// checkpointer's meanwhile. None of the sandbox's processes may run, also if the dump fails.
    fn dump(&self, dump: &Dump) -> Result<(), SaveError>;

    /// Tells by its name in `/proc/PID/maps` whether a dump has the pages of a mapping of the sandbox's processes.
    fn dumped_mappings(&self) -> fn(&str) -> bool;

    /// Follows the words "It needs".
    fn requirements(&self) -> &'static str {
        "a later version"
    }

    /// For a runtime whose dump must thaw the sandbox: stops its processes just before a pause freezes it, since they
    /// would otherwise run until the thawed kernel has heard of the dump. If this fails, the dump stops them.
    fn halt(&self, _: &Folder) {}

    /// Lets the processes go on, if [`Self::halt`] or a dump has left them stopped. It is called just before a thaw,
    /// and must not wait.
    fn release(&self, _: &Folder) {}
}

/// A runtime restores what it, or an earlier version, has dumped under the same name.
#[derive(Clone)]
pub(crate) struct Format {
    pub name: String,
    pub version: u32,
}

pub(crate) struct Dump {
    pub folder: Folder,
    pub spec: BootSpec,
    /// The guest's, on the host.
    pub pid: i32,
    pub cgroup: Cgroup,
    /// An empty folder.
    pub into: PathBuf,
    /// What its disk can spare.
    pub room_bytes: u64,
    /// From [`Folder::lock_for_dump`].
    pub(super) lock: File,
}

/// For a dump of so many `bytes`.
pub(crate) fn check_room(bytes: u64, room_bytes: u64) -> anyhow::Result<()> {
    let (mib, room_mib) = (bytes >> 20, room_bytes >> 20);
    ensure!(
        bytes <= room_bytes,
        "its memory takes {mib} MiB, and the worker's disk has {room_mib} MiB to spare"
    );
    Ok(())
}

/// For a checkpointer that had to thaw its sandbox. It blocks until the last process has halted.
pub(crate) fn freeze(cgroup: &Cgroup) -> io::Result<()> {
    let attempt = || {
        // Under v1 a process that was passed over is tried again only on request.
        cgroup.set_frozen(true)?;
        let is_late = || io::Error::new(io::ErrorKind::TimedOut, "a process in it will not freeze");
        cgroup.is_frozen().then_some(()).ok_or_else(is_late)
    };
    attempt
        .retry(retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY).with_total_delay(Some(FREEZE_TIMEOUT)))
        .when(|error| error.kind() == io::ErrorKind::TimedOut)
        .call()
}

impl Dump {
    /// Prepares a command that goes on if the agent dies, and that the agent's next run then waits for. It gets
    /// `own_files` under their numbers, which are below 9.
    pub fn prepare(
        &self,
        command: &mut Command,
        own_files: impl IntoIterator<Item = (RawFd, OwnedFd)>,
    ) -> io::Result<()> {
        let lock = (LOCK_FD, self.lock.try_clone()?.into());
        child::detach(command, Vec::new(), own_files.into_iter().chain([lock]))
    }
}

/// A restore that stops halfway for the sandbox's network device. Its calls block. Dropping it ends the restore.
pub(crate) trait Restorer: Send {
    /// Gives the guest's pid, once its network namespace is there.
    fn until_network(&mut self) -> anyhow::Result<i32>;

    /// Leaves the sandbox frozen, before any of its processes has run.
    fn finish(self: Box<Self>) -> anyhow::Result<()>;
}
