//! Drivers make sandboxes. One that cannot isolate refuses: nothing falls back to a bare process.
//!
//! `real` starts each sandbox on one of its runtimes. A start has two steps: `prepared` boots a guest in an
//! `enclosure`, and then makes a `sandbox` of it.

mod attempts;
mod balloon;
mod bubblewrap;
mod cgroups;
mod child;
mod enclosure;
mod files;
mod folder;
mod freezer;
mod gauges;
mod headroom;
mod layer;
mod monitor;
mod oci;
mod pipes;
mod prepared;
pub(crate) mod probe;
mod program;
pub(crate) mod real;
pub(crate) mod remains;
mod runtime;
mod sandbox;
mod seccomp;
pub(crate) mod simulated;

use std::io;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use sandfleet_events::agent::{Cause, Origin, Report};
use sandfleet_events::{
    Epoch, OnDeadline, Pin, Resources, SandboxId, SandboxSpec, SandboxUsage, Timestamp, Uid,
};
use sandfleet_guest::tail::Tail;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::images::Images;
use crate::lease::Lease;
pub use cgroups::Cgroups;
pub(crate) use files::Files;
pub(crate) use freezer::Hold;
pub use monitor::run_monitor;
pub(crate) use program::OWN_PROGRAM;

pub trait Driver: Send + Sync + 'static {
    type Prepared: Prepared;
    type Sandbox: Sandbox;

    /// Whether its sandboxes have a guest, which runs commands.
    const HAS_GUEST: bool;

    /// The clock that leases go by.
    fn uptime(&self) -> Duration {
        sandfleet_guest::lease::uptime()
    }

    /// It may be wrong, and may jump.
    fn wall_clock(&self) -> Timestamp {
        Timestamp::MIN + UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    /// How many sandboxes the worker's disk has room for, with those that it holds.
    fn slots_on_disk(&self) -> watch::Receiver<u32> {
        watch::channel(u32::MAX).1
    }

    /// Gets the blank's image, which is the only long part of `prepare`. Unlike that, it is safe to cancel.
    fn fetch(&self, _: &Blank) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }

    /// Boots a guest that waits to be activated. Until then it needs no lease, because it dies with the agent.
    fn prepare(&self, blank: &Blank) -> impl Future<Output = anyhow::Result<Self::Prepared>> + Send;

    /// Does ahead of time what only some claims need, for one that is to wait in a warm pool.
    fn warm_up(&self, _: &mut Self::Prepared) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Gives the sandbox a snapshot's files, if they are not an image. It must come before `activate`, which tells
    /// of any failure. It can take minutes, and if it is cancelled the sandbox is to be discarded.
    fn unpack(&self, _: &mut Self::Prepared, _: &Tag, _: &SandboxSpec) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Comes before a sandbox is activated, or reported as failed. The agent's next run finds it in `Survivors`.
    fn note_attempt(&self, _: Uid) -> anyhow::Result<()> {
        Ok(())
    }

    /// Keeps an exit for the agent's next run, since the server may not have heard of it by then.
    fn note_exit(&self, _: &Report) {}

    /// An error promises that the command has not run, and that nothing is left behind.
    fn activate(
        &self,
        prepared: Self::Prepared,
        tag: &Tag,
        lease: Lease,
        spec: Arc<SandboxSpec>,
    ) -> impl Future<Output = anyhow::Result<Self::Sandbox>> + Send;
}

/// What a driver offers, and the ways into its guests.
pub(crate) trait Guests: Driver {
    /// What selectors should know of this worker.
    fn labels(&self) -> Vec<(String, String)>;

    fn images(&self) -> Option<&Arc<Images>>;

    /// Lets the guest of a paused sandbox answer until the hold is dropped. Its other processes stay stopped.
    fn wake_guest(&self, sandbox: Uid) -> impl Future<Output = anyhow::Result<Option<Hold>>> + Send;

    fn usage(&self, sandbox: Uid) -> impl Future<Output = anyhow::Result<SandboxUsage>> + Send;

    /// Gives `read` the sandbox's own files, on a thread that may block. The sandbox stands still meanwhile.
    fn with_files<T: Send + 'static>(
        &self,
        sandbox: Uid,
        read: impl FnOnce(Files<'_>) -> T + Send + 'static,
    ) -> impl Future<Output = anyhow::Result<T>> + Send;

    fn connect(&self, sandbox: Uid) -> impl Future<Output = io::Result<UnixStream>> + Send;

    /// The main command's output so far.
    fn output(&self, sandbox: Uid) -> io::Result<Tail>;

    /// The main command waits rather than overwrite its output from `offset` on.
    fn keep_output_from(&self, _: Uid, _offset: Option<u64>) -> io::Result<()> {
        Ok(())
    }
}

/// Activate or discard each. One that is only dropped leaves its folder until the agent next starts.
pub trait Prepared: Send + Sync + 'static {
    fn is_alive(&self) -> bool;

    fn discard(self) -> impl Future<Output = ()> + Send;
}

pub trait Sandbox: Send + 'static {
    /// Once this returns, the sandbox is frozen or not as the lease says, and the lease holds even if the agent dies.
    fn set_lease(&mut self, lease: Lease) -> impl Future<Output = io::Result<()>> + Send;

    /// Returns when the sandbox has ended by itself. Safe to cancel.
    fn ended(&mut self) -> impl Future<Output = ()> + Send;

    /// Which limit it has hit within the last minute, in words. Ask every few seconds.
    fn strain(&mut self) -> Option<String>;

    /// Ends it if it still runs, and removes every trace of it.
    fn remove(self) -> impl Future<Output = Exit> + Send;
}

/// All that must be known to boot a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blank {
    pub pin: Option<Pin>,
    pub limits: Resources,
}

impl Blank {
    pub fn of(tag: &Tag, spec: &SandboxSpec) -> Self {
        Self { pin: spec.pin.as_deref().copied(), limits: tag.limits() }
    }

    /// Whether one that was prepared as this can be activated as `wanted`. The CPU limit is set only then, but
    /// the memory limit has sized its file systems.
    pub fn fits(&self, wanted: &Self) -> bool {
        self.pin == wanted.pin && self.limits.memory_mib == wanted.limits.memory_mib
    }

    fn needs_image(&self) -> bool {
        self.pin.is_some_and(|pin| !pin.is_on_host)
    }

    /// Files in memory count as memory, so `/dev/shm` gets an eighth.
    fn shared_memory_bytes(&self) -> u64 {
        (u64::from(self.limits.memory_mib) << 20) / 8
    }

    /// For a root in memory. With an eighth left over, a full disk is an error and not a kill.
    fn memory_disk_bytes(&self) -> u64 {
        6 * self.shared_memory_bytes()
    }
}

/// What stays the same through a sandbox's life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub id: SandboxId,
    pub uid: Uid,
    pub epoch: Epoch,
    /// The log whose order started it.
    pub log: Uid,
    /// For a region that is restored from a backup which lacks this sandbox.
    #[serde(default)]
    pub origin: Option<Origin>,
    pub size: Resources,
    /// Set where memory is oversubscribed.
    #[serde(default)]
    pub memory_max_mib: Option<u32>,
    pub on_deadline: OnDeadline,
}

impl Tag {
    /// What it may use, which can be more than the room that it takes.
    pub fn limits(&self) -> Resources {
        Resources::new(
            self.size.cpu_millis,
            self.memory_max_mib.unwrap_or(self.size.memory_mib),
            self.size.slots,
        )
    }
}

/// How a sandbox ended, as far as its driver can tell.
#[derive(Debug, Default)]
pub struct Exit {
    pub exit_code: Option<i32>,
    pub message: Option<String>,
    pub cause: Option<Cause>,
    pub output: Tail,
}

impl Exit {
    /// Whether its guest was killed, or its command got SIGHUP, SIGKILL or SIGTERM. Only a signal adds a message.
    pub fn is_as_in_a_shutdown(&self) -> bool {
        let is_signalled = matches!(self.exit_code, Some(129 | 137 | 143)) && self.message.is_some();
        self.cause.map_or(is_signalled, |cause| cause == Cause::Vanished)
    }
}

/// What an earlier run of the agent left.
pub struct Survivors<S> {
    pub living: Vec<(Tag, Lease, S)>,
    /// These have been removed already.
    pub ended: Vec<(Tag, Lease, Exit)>,
    /// The latest that it tried to start, whatever became of them.
    pub attempted: Vec<Uid>,
    /// The first epoch of which `attempted` misses none.
    pub attempted_since: Option<Epoch>,
    /// The latest exits that it reported, oldest first.
    pub exits: Vec<Report>,
}

impl<S> Survivors<S> {
    /// The epoch that an agent starts in. It rises only if no sandbox has lived through the restart.
    pub fn epoch_after(&self, last: Epoch) -> Epoch {
        if self.living.is_empty() { last.next() } else { last }
    }
}

impl<S> Default for Survivors<S> {
    fn default() -> Self {
        Self {
            living: Vec::new(),
            ended: Vec::new(),
            attempted: Vec::new(),
            attempted_since: None,
            exits: Vec::new(),
        }
    }
}
