//! A worker's driver: its runtimes, its clocks, and what it remembers from one run of the agent to the next.

mod attempts;
mod checkpoints;
pub(crate) mod probe;
pub(crate) mod real;
pub(crate) mod simulated;

use std::fmt::Display;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use sandfleet_events::agent::{Report, RestoreOrder, SaveOrder};
use sandfleet_events::{
    Checkpoint, Env, Epoch, Platform, SandboxSpec, SaveFailureCause, Saves, Timestamp, WorkerId,
};
use sandfleet_guest_protocol::usage_history::UsageHistory;
use tokio::sync::watch;

use crate::chunks::Precopy;
use crate::resident::Resident;
use crate::runtime::{Adopted, Allocation, BootSpec, Ended, Prepared, Runtime};
use crate::status::Attempt;

/// The label that names a worker's first driver.
pub const DRIVER_LABEL: &str = "sandfleet/driver";

pub trait Driver: Send + Sync + 'static {
    /// Whether its sandboxes have a guest, which runs commands.
    const HAS_GUEST: bool;

    /// A checkpoint that is on this worker.
    type Content: Send;

    /// An error says what this worker lacks for such a sandbox.
    fn runtime_for(&self, spec: &BootSpec) -> anyhow::Result<&dyn Runtime>;

    /// The clock that leases go by.
    fn uptime(&self) -> Duration {
        sandfleet_guest_protocol::lease::uptime()
    }

    /// This clock may be wrong, and may jump.
    fn wall_clock(&self) -> Timestamp {
        Timestamp::MIN + UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    /// How many sandboxes the worker's disk has room for, with those that it holds.
    fn slots_on_disk(&self) -> watch::Receiver<u32> {
        watch::channel(u32::MAX).1
    }

    /// Gets the sandbox's image, which is the only long part of a start. Unlike the start, it is safe to cancel.
    fn fetch(&self, _: &BootSpec) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }

    /// What must be unpacked into such a sandbox before it runs, if anything. Safe to cancel.
    fn archive_for(&self, _: &BootSpec) -> impl Future<Output = anyhow::Result<Option<File>>> + Send {
        async { Ok(None) }
    }

    /// The memory that it can restore. With none, the worker gets no order to save or to restore.
    fn platforms(&self) -> Option<Arc<[Platform]>>;

    /// What `save` can keep of this sandbox.
    fn saves(&self, sandbox: &Resident) -> Option<Saves> {
        sandbox.instance.saves()
    }

    /// Stores what a sandbox that is to move has now, while it runs on. None if the driver gains nothing by it. Safe to
    /// cancel.
    fn precopy(
        &self,
        _: &Resident,
        _: &SaveOrder,
    ) -> impl Future<Output = Result<Option<Precopy>, SaveError>> + Send {
        async { Ok(None) }
    }

    /// Has the sandbox's new worker fetch that, as far as it can. Safe to cancel.
    fn forward(&self, _: &Precopy) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Stores a checkpoint, and leaves the sandbox running or frozen as it is. Safe to cancel, and to repeat.
    fn save(
        &self,
        sandbox: &Resident,
        order: &SaveOrder,
        precopy: Option<Precopy>,
        worker: &WorkerId,
    ) -> impl Future<Output = Result<Checkpoint, SaveError>> + Send;

    /// Gets a checkpoint from the store. Safe to cancel.
    fn load(
        &self,
        allocation: &Allocation,
        order: &RestoreOrder,
    ) -> impl Future<Output = anyhow::Result<Loaded<Self::Content>>> + Send;

    /// As [`Runtime::restore`]. `spec` has the values of its `env`.
    fn restore(
        &self,
        content: Self::Content,
        order: &RestoreOrder,
        allocation: &Allocation,
        spec: &SandboxSpec,
    ) -> impl Future<Output = anyhow::Result<Box<dyn Prepared>>> + Send;

    /// Comes before a sandbox is activated, or reported as failed. The agent's next run finds it in [`Survivors`].
    fn note_attempt(&self, _: Attempt) -> anyhow::Result<()> {
        Ok(())
    }

    /// Keeps an exit for the agent's next run, since the server may not have heard of it by then.
    fn note_exit(&self, _: &Report) {}
}

pub struct Loaded<Content> {
    pub content: Content,
    /// At least the values that the saved sandbox was claimed with.
    pub env: Env,
    pub history: UsageHistory,
}

#[derive(Debug)]
pub struct SaveError {
    pub cause: SaveFailureCause,
    pub message: String,
}

impl SaveError {
    pub fn other(error: impl Display) -> Self {
        Self { cause: SaveFailureCause::Other, message: format!("{error:#}") }
    }
}

/// What an earlier run of the agent left.
#[derive(Default)]
pub struct Survivors {
    pub living: Vec<Adopted>,
    pub ended: Vec<Ended>,
    /// The latest sandboxes that it tried to start, whatever became of them.
    pub attempted: Vec<Attempt>,
    /// The first epoch of which `attempted` misses none.
    pub attempted_since: Option<Epoch>,
    /// The latest exits that it reported, oldest first.
    pub exits: Vec<Report>,
}

impl Survivors {
    /// The epoch that an agent starts in. The epoch rises only if no sandbox has lived through the restart.
    pub fn epoch_after(&self, last: Epoch) -> Epoch {
        if self.living.is_empty() { last.next() } else { last }
    }
}
