//! What the agent asks of whatever isolates a sandbox, be that namespaces, a kernel of its own or a virtual machine.
//!
//! A [`Runtime`] starts a guest. The guest is then [`Prepared`]: it may wait in a warm pool, and may have a checkpoint
//! restored into it. Once it is activated for a claim it is an [`Instance`], which can be frozen, measured, saved and
//! ended. Nothing here names a process, a cgroup or a descriptor.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use futures::future::BoxFuture;
use sandfleet_events::agent::{Cause, Origin};
use sandfleet_events::{
    Epoch, LogId, OnDeadline, Pin, Resources, SandboxId, SandboxSpec, SandboxUid, SandboxUsage,
};
use sandfleet_guest_protocol::tail::Tail;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::lease::Lease;

/// A runtime that cannot isolate must fail. Nothing falls back to a bare process.
pub trait Runtime: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Boots a guest that runs nothing yet. The guest needs no lease, because it dies with the agent until it is activated.
    /// An error leaves nothing behind. Not safe to cancel.
    fn start(&self, spec: BootSpec, purpose: Purpose) -> BoxFuture<'_, anyhow::Result<Box<dyn Prepared>>>;
}

/// Activate or discard each. One that is only dropped leaves traces until the agent next starts.
pub trait Prepared: Send + Sync {
    fn is_alive(&self) -> bool;

    /// Does ahead of time what only some claims need, for a guest that is to wait in a warm pool.
    fn warm_up(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Puts back what [`Instance::save`] kept, within the claim's limits. A restore can take minutes. If it fails or is
    /// cancelled, discard the sandbox. Files that are layers of the sandbox's image need no restore.
    ///
    /// With memory, the saved guest takes the place of the booted one, in the folder, limits, disk and network that
    /// the start has made. Its command runs already, so `activate` then only gives it its lease and lets it go on.
    fn restore<'a>(
        &'a mut self,
        _: Checkpoint,
        _: &'a Allocation,
        _: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        unsupported("restore a checkpoint")
    }

    /// Gives the sandbox its identity, its lease and its network, and runs its command. From here on it outlives the
    /// agent. An error promises that the command has not run, and that nothing is left behind.
    fn activate<'a>(
        self: Box<Self>,
        allocation: &'a Allocation,
        lease: Lease,
        spec: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Arc<dyn Instance>>>;

    fn discard(self: Box<Self>) -> BoxFuture<'static, ()>;
}

/// One task calls `run`, `freeze`, `ended`, `limit_message` and `end`. Any task may call the rest, at any time.
pub trait Instance: Send + Sync {
    /// Thaws the sandbox if it is frozen. Once this returns, `lease` holds even if the agent dies.
    fn run(&self, lease: Lease) -> BoxFuture<'_, io::Result<()>>;

    /// Once this returns, the sandbox stands still, and is ended when `lease` says, even if the agent dies.
    fn freeze(&self, lease: Lease) -> BoxFuture<'_, io::Result<()>>;

    /// Writes the sandbox as it is at one instant. The sandbox then runs or is frozen as before, also if the save fails.
    fn save(&self, _: Checkpoint, _: SaveLimits) -> BoxFuture<'_, anyhow::Result<()>> {
        unsupported("save a sandbox")
    }

    fn usage(&self) -> BoxFuture<'_, anyhow::Result<SandboxUsage>> {
        unsupported("measure a sandbox")
    }

    /// Which limit the sandbox has hit within the last minute, in words. Ask every few seconds.
    fn limit_message(&self) -> Option<String> {
        None
    }

    /// A new HTTP connection to the guest.
    fn connect(&self) -> BoxFuture<'_, anyhow::Result<Box<dyn Io>>> {
        unsupported("reach a guest")
    }

    /// Lets the guest of a frozen sandbox answer until the guard is dropped. Its other processes stay stopped.
    fn wake_guest(&self) -> BoxFuture<'_, anyhow::Result<Box<dyn Send>>> {
        unsupported("reach a guest")
    }

    /// The end of the main command's output, which can be read while the sandbox is frozen, and after its end.
    fn output(&self) -> io::Result<Tail> {
        Ok(Tail::default())
    }

    /// The main command waits rather than overwrite its output from `offset` on.
    fn keep_output_from(&self, _offset: Option<u64>) {}

    /// Returns when the sandbox has ended by itself. Safe to cancel.
    fn ended(&self) -> BoxFuture<'_, ()>;

    /// Ends the sandbox if it still runs, and removes every trace of it.
    fn end(&self) -> BoxFuture<'_, Exit>;
}

/// The answer of a runtime whose [`Capabilities`] rule the call out.
fn unsupported<T: Send + 'static>(what: &'static str) -> BoxFuture<'static, anyhow::Result<T>> {
    Box::pin(async move { Err(anyhow!("its driver cannot {what}")) })
}

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// What a runtime can do on this machine, beyond starting, freezing and ending a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub runs_images: bool,
    /// Each sandbox takes a part of the worker's disk. Otherwise its files are in memory.
    pub has_disk: bool,
    /// Nothing in a frozen sandbox can make it run. Otherwise its processes are only asked to stop.
    pub enforces_freeze: bool,
    pub measures_usage: bool,
    /// The runtime can save and restore [`Checkpoint::files`].
    pub saves_files: bool,
    /// Likewise [`Checkpoint::memory`].
    pub saves_memory: bool,
}

impl Capabilities {
    /// Refuses a checkpoint with a part that the runtime can neither save nor restore.
    pub fn check(self, checkpoint: &Checkpoint) -> anyhow::Result<()> {
        ensure!(self.saves_files, "its driver keeps no files");
        ensure!(self.saves_memory || checkpoint.memory.is_none(), "its driver keeps files, and no memory");
        Ok(())
    }
}

/// Where on this worker a save puts a sandbox, or a restore finds it.
pub struct Checkpoint {
    /// The sandbox's own files, as a tar. A save writes it plain, and a restore reads it with gzip, as it is stored.
    pub files: File,
    /// A folder with its memory and processes, in the runtime's own format. The guest then finds its channel broken,
    /// and the agent takes that up again.
    pub memory: Option<PathBuf>,
}

/// A save that would pass either fails.
#[derive(Clone, Copy, Debug)]
pub struct SaveLimits {
    /// What the sandbox's files may come to.
    pub files_bytes: u64,
    /// What the worker's disk has room for.
    pub room_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Claim,
    /// The sandbox only shows that the runtime works here, so it needs no space to grow.
    SelfTest,
}

/// All that must be known to boot a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BootSpec {
    pub pin: Option<Pin>,
    pub limits: Resources,
}

impl BootSpec {
    pub fn of(allocation: &Allocation, spec: &SandboxSpec) -> Self {
        Self { pin: spec.pin.as_deref().copied(), limits: allocation.limits() }
    }

    /// Whether a guest that was booted as this can be activated as `wanted`. The CPU limit is set only then, but
    /// the memory limit has sized its file systems.
    pub fn fits(&self, wanted: &Self) -> bool {
        self.pin == wanted.pin && self.limits.memory_mib == wanted.limits.memory_mib
    }

    pub(crate) fn needs_image(&self) -> bool {
        self.pin.is_some_and(|pin| !pin.is_on_host)
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        u64::from(self.limits.memory_mib) << 20
    }

    /// Files in memory count as memory, so `/dev/shm` gets an eighth.
    pub(crate) fn shared_memory_bytes(&self) -> u64 {
        self.memory_bytes() / 8
    }

    /// For a root in memory. With an eighth left over, a full disk is an error and not a kill.
    pub(crate) fn memory_disk_bytes(&self) -> u64 {
        6 * self.shared_memory_bytes()
    }
}

/// A sandbox's place on this worker: what stays the same for as long as it is here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub id: SandboxId,
    pub uid: SandboxUid,
    pub epoch: Epoch,
    /// The log whose order started the sandbox.
    pub log: LogId,
    /// For a region that is restored from a backup which lacks this sandbox.
    #[serde(default)]
    pub origin: Option<Origin>,
    pub size: Resources,
    /// Set where memory is oversubscribed.
    #[serde(default)]
    pub memory_max_mib: Option<u32>,
    pub on_deadline: OnDeadline,
}

impl Allocation {
    /// Stands for the log of a self-test, which has none.
    pub(crate) const NO_LOG: LogId = LogId::MIN;

    /// What the sandbox may use, which can be more than the room that it takes.
    pub fn limits(&self) -> Resources {
        Resources::new(
            self.size.cpu_millis,
            self.memory_max_mib.unwrap_or(self.size.memory_mib),
            self.size.slots,
        )
    }
}

/// How a sandbox ended, as far as its runtime can tell.
#[derive(Debug, Default)]
pub struct Exit {
    pub exit_code: Option<i32>,
    pub message: Option<String>,
    pub cause: Option<Cause>,
    pub output: Tail,
}

impl Exit {
    /// Whether the guest was killed, or the command got SIGHUP, SIGKILL or SIGTERM. Only a signal adds a message.
    pub fn is_as_in_a_shutdown(&self) -> bool {
        let is_signalled = matches!(self.exit_code, Some(129 | 137 | 143)) && self.message.is_some();
        self.cause.map_or(is_signalled, |cause| cause == Cause::Vanished)
    }
}

/// A sandbox of an earlier run of the agent that still lives.
pub struct Adopted {
    pub allocation: Allocation,
    pub lease: Lease,
    pub instance: Arc<dyn Instance>,
}

/// A sandbox of an earlier run of the agent that has ended, and has been removed.
pub struct Ended {
    pub allocation: Allocation,
    pub lease: Lease,
    pub exit: Exit,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_takes_only_the_parts_of_a_checkpoint_that_it_can_keep() {
        let checkpoint = |memory| Checkpoint { files: tempfile::tempfile().unwrap(), memory };
        let checkpoints = [checkpoint(None), checkpoint(Some("memory".into()))];
        let takes = |saves_files, saves_memory| {
            let capabilities = Capabilities { saves_files, saves_memory, ..Capabilities::default() };
            checkpoints.each_ref().map(|checkpoint| capabilities.check(checkpoint).is_ok())
        };
        assert_eq!(
            [takes(false, false), takes(true, false), takes(true, true)],
            [[false, false], [true, false], [true, true]]
        );
    }
}
