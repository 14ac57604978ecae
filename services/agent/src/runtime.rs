//! What the agent asks of whatever isolates a sandbox, be that namespaces, a kernel of its own or a virtual machine.
//!
//! A [`Runtime`] starts a guest, or restores one from a checkpoint. The guest is then [`Prepared`], and a new one may
//! wait in a warm pool. Once it is activated for a claim it is an [`Instance`], which can be frozen, measured, saved
//! and ended. Nothing here names a process, a cgroup or a descriptor.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::anyhow;
use futures::future::BoxFuture;
use sandfleet_events::Refusal;
use sandfleet_events::agent::{Cause, EgressOrder, EgressPolicy, Origin};
use sandfleet_events::{
    Digest, Epoch, LogId, Network, OnDeadline, Pin, Platform, Resources, SandboxId, SandboxSpec, SandboxUid,
    SandboxUsage, Saves,
};
use sandfleet_guest_protocol::Disk;
use sandfleet_guest_protocol::tail::Tail;
use sandfleet_guest_protocol::usage_history::Figures;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::lease::Lease;

/// A runtime that cannot isolate must fail. Nothing falls back to a bare process.
pub trait Runtime: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Boots a guest that runs nothing yet. The guest needs no lease, because it dies with the agent until it is activated.
    /// An error leaves nothing behind. Not safe to cancel.
    fn start(&self, spec: BootSpec, purpose: Purpose) -> BoxFuture<'_, anyhow::Result<Box<dyn Prepared>>>;

    /// Makes a sandbox from what [`Instance::save`] has written. Its `spec` has the values of `env`. Nothing that the
    /// sandbox does can be seen before it is activated with a lease that lets it run, or is thawed. The checkpoint's
    /// files may be removed once this returns. An error leaves nothing behind. Not safe to cancel.
    fn restore<'a>(
        &'a self,
        _: Restore,
        _: &'a Allocation,
        _: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Box<dyn Prepared>>> {
        unsupported("restore a checkpoint")
    }

    /// Whether `start` can take many seconds though it has no image to wait for.
    fn may_start_slowly(&self) -> bool {
        false
    }

    /// Proves by a real save and restore that the runtime can keep memory on this machine. An error says why not.
    fn probe_memory(&self) -> BoxFuture<'_, anyhow::Result<Platform>> {
        unsupported("save memory")
    }
}

/// Activate or discard each. One that is only dropped leaves traces until the agent next starts.
pub trait Prepared: Send + Sync {
    fn is_alive(&self) -> bool;

    /// False if the guest has booted with fewer CPUs than such a claim may use.
    fn has_cpus_for(&self, _: &BootSpec) -> bool {
        true
    }

    /// Does ahead of time what only some claims need, for a guest that is to wait in a warm pool.
    fn warm_up(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Unpacks the gzipped tar of a template that has no image, within the claim's limits. That can take minutes. If it
    /// fails or is cancelled, discard the sandbox.
    fn unpack<'a>(
        &'a mut self,
        _: File,
        _: &'a Allocation,
        _: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        unsupported("unpack a snapshot")
    }

    /// Call this before `activate`, which then follows the order in place of the spec's `egress`.
    fn set_egress(&mut self, _: Arc<EgressOrder>) {}

    /// Gives the sandbox its identity, its lease and its network, and runs its command, or lets restored processes go
    /// on. With a frozen lease that waits for the first [`Instance::run`], in any run of the agent. From here on the
    /// sandbox outlives the agent. An error promises that nothing of it was seen to run, and that nothing is left behind.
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

    /// The most that `save` can keep of this sandbox, if its runtime has passed [`Runtime::probe_memory`].
    fn saves(&self) -> Option<Saves> {
        None
    }

    /// Writes the sandbox as it is at one instant, and gives what its memory needs, if that was asked for. The sandbox
    /// then runs or is frozen as before, also if the save fails. Safe to cancel: a dump of memory that has begun goes on
    /// to its end, and `run` waits for that.
    fn save(&self, _: Checkpoint, _: SaveLimits) -> BoxFuture<'_, Result<Option<Platform>, SaveError>> {
        Box::pin(async { Err(SaveError::Other(anyhow!("its driver cannot save a sandbox"))) })
    }

    /// Writes as much as it can of what `save` would write, in any order, and does not hold the sandbox up. The result
    /// is torn, and only its pages are of use, also after an error. Safe to cancel.
    fn precopy(&self, _: Checkpoint, _: SaveLimits) -> BoxFuture<'_, anyhow::Result<()>> {
        unsupported("read a running sandbox")
    }

    /// Returns once what cancelled saves have left under way has ended.
    fn until_saves_have_ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// What new commands get. The guest of an adopted sandbox may have to be woken to tell, so ask before a save.
    fn env(&self) -> BoxFuture<'_, anyhow::Result<BTreeMap<String, String>>> {
        Box::pin(async { Ok(BTreeMap::new()) })
    }

    /// The CPU that the sandbox has used on this worker, less most of what its runtime takes even when it is idle.
    /// Cheap enough to ask every second.
    fn cpu_time(&self) -> Option<Duration> {
        None
    }

    /// Likewise for its network `outbound`.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Puts the order in force unless a later one is, and gives the policy that then holds. Once this returns, no
    /// packet passes under an earlier one, even if the sandbox is frozen now and the agent dies.
    fn set_egress<'a>(&'a self, order: &'a EgressOrder) -> BoxFuture<'a, anyhow::Result<EgressPolicy>> {
        Box::pin(async { Ok(order.policy.clone()) })
    }

    /// What the sandbox's network has refused it, the latest first. It can be read while the sandbox is frozen.
    fn refusals(&self) -> io::Result<Vec<Refusal>> {
        Ok(Vec::new())
    }

    fn usage(&self) -> BoxFuture<'_, anyhow::Result<SandboxUsage>> {
        unsupported("measure a sandbox")
    }

    /// With none, the sandbox has no history of metrics.
    fn meter(&self) -> Option<&dyn Meter> {
        None
    }

    /// The part of [`Self::usage`] that takes no time to measure.
    fn disk(&self) -> BoxFuture<'_, Disk> {
        Box::pin(async { Disk::default() })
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

/// Measures a sandbox every few seconds, so it never waits, and asks nothing of the guest.
pub trait Meter {
    /// On this worker, with its runtime's own.
    fn total_cpu_time(&self) -> Duration;

    /// All but the CPU.
    fn levels(&self) -> Figures;

    /// For a file that outlasts the agent, and goes with the sandbox.
    fn history_path(&self) -> PathBuf;
}

/// The answer of a runtime that lacks the ability.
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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// So far, in both directions.
    pub bytes: u64,
    /// Those that are open now.
    pub connections: u32,
}

/// Where on this worker a save puts a sandbox.
pub struct Checkpoint {
    /// Gets the sandbox's own files, as a plain tar.
    pub files: File,
    /// An empty folder, which gets its memory and processes as plain files in the runtime's own format.
    pub memory: Option<PathBuf>,
}

/// Where on this worker a restore finds a sandbox.
pub struct Restore {
    /// As in [`Checkpoint`]. It is read from its start.
    pub files: File,
    /// With none, the sandbox starts afresh over its files, which any runtime may have saved.
    pub memory: Option<SavedMemory>,
    /// The checkpoint is of another sandbox.
    pub is_copy: bool,
}

pub struct SavedMemory {
    /// As in [`Checkpoint`]. The runtime changes no byte in it.
    pub folder: PathBuf,
    /// [`Platform::guest`], which this worker must have by now.
    pub guest: Option<Digest>,
}

#[derive(Debug)]
pub enum SaveError {
    /// The runtime cannot dump these processes. The sandbox's files can still be saved.
    Memory(anyhow::Error),
    Other(anyhow::Error),
}

impl fmt::Display for SaveError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Memory(error) | Self::Other(error)) = self;
        write!(f, "{error:#}")
    }
}

impl std::error::Error for SaveError {}

impl From<anyhow::Error> for SaveError {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl From<io::Error> for SaveError {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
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
    /// The sandbox is known not to get the network `outbound`, so it needs no device.
    #[serde(default)]
    pub is_offline: bool,
    /// The sandbox is to own the same files as others. One with an image always can.
    #[serde(default)]
    pub has_volumes: bool,
}

impl BootSpec {
    /// For a claim with any network.
    pub fn new(pin: Option<Pin>, limits: Resources) -> Self {
        Self { pin, limits, is_offline: false, has_volumes: false }
    }

    pub fn of(allocation: &Allocation, spec: &SandboxSpec) -> Self {
        let is_offline = spec.network != Network::Outbound;
        let has_volumes = !spec.volumes.is_empty();
        Self { pin: spec.pin.as_deref().copied(), limits: allocation.limits(), is_offline, has_volumes }
    }

    /// Whether a guest that was booted as this can be activated as `wanted`. The CPU limit is set only then, but
    /// the memory limit has sized its file systems.
    pub fn fits(&self, wanted: &Self) -> bool {
        self.pin == wanted.pin
            && self.limits.memory_mib == wanted.limits.memory_mib
            && (wanted.is_offline || !self.is_offline)
            && (wanted.has_volumes == self.has_volumes || self.needs_image())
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
    /// The version at which a restore bound the sandbox to this worker. 0 for one that was started here.
    #[serde(default)]
    pub binding: u64,
}

impl Allocation {
    /// Stands for the log of a self-test, which has none.
    pub(crate) const NO_LOG: LogId = LogId::MIN;

    /// For a sandbox that only shows that a runtime works here.
    pub(crate) fn for_self_test(spec: &SandboxSpec) -> Self {
        let uid = SandboxUid::new(rand::random());
        Self {
            id: uid.plain().into(),
            uid,
            epoch: Epoch::default(),
            log: Self::NO_LOG,
            origin: None,
            binding: 0,
            size: spec.size(),
            memory_max_mib: None,
            on_deadline: spec.on_deadline,
        }
    }

    /// What the sandbox may use, which can be more than the room that it takes.
    pub fn limits(&self) -> Resources {
        Resources::new(
            self.origin
                .as_ref()
                .and_then(|origin| origin.spec.cpu_max_millis)
                .unwrap_or(self.size.cpu_millis),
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
    /// The sandbox was activated frozen, and never thawed.
    pub never_ran: bool,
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
