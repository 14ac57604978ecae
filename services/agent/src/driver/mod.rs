//! A worker's driver: its runtimes, its clocks, and what it remembers from one run of the agent to the next.

mod attempts;
pub(crate) mod probe;
pub(crate) mod real;
pub(crate) mod simulated;

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use sandfleet_events::agent::Report;
use sandfleet_events::{Epoch, SandboxUid, Timestamp};
use tokio::sync::watch;

use crate::runtime::{Adopted, BootSpec, Ended, Runtime};

/// The label that names a worker's first driver.
pub const DRIVER_LABEL: &str = "sandfleet/driver";

pub trait Driver: Send + Sync + 'static {
    /// Whether its sandboxes have a guest, which runs commands.
    const HAS_GUEST: bool;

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

    /// What must be restored into such a sandbox before it runs, if anything. Safe to cancel.
    fn checkpoint_for(&self, _: &BootSpec) -> impl Future<Output = anyhow::Result<Option<File>>> + Send {
        async { Ok(None) }
    }

    /// Comes before a sandbox is activated, or reported as failed. The agent's next run finds it in [`Survivors`].
    fn note_attempt(&self, _: SandboxUid) -> anyhow::Result<()> {
        Ok(())
    }

    /// Keeps an exit for the agent's next run, since the server may not have heard of it by then.
    fn note_exit(&self, _: &Report) {}
}

/// What an earlier run of the agent left.
#[derive(Default)]
pub struct Survivors {
    pub living: Vec<Adopted>,
    pub ended: Vec<Ended>,
    /// The latest sandboxes that it tried to start, whatever became of them.
    pub attempted: Vec<SandboxUid>,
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
