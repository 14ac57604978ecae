//! Drivers make sandboxes. One that cannot isolate refuses: nothing falls back to a bare process.

pub(crate) mod bubblewrap;
pub(crate) mod simulated;

use std::io;
use std::sync::Arc;

use sandfleet_events::agent::Cause;
use sandfleet_events::{Epoch, OnDeadline, Resources, SandboxId, SandboxSpec, Timestamp, Uid};
use sandfleet_guest::tail::Tail;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

pub(crate) trait Driver: Send + Sync + 'static {
    type Sandbox: Sandbox;

    /// Whether its sandboxes have a guest, which runs commands.
    const HAS_GUEST: bool;

    /// What selectors should know of this worker.
    fn labels(&self) -> Vec<(&'static str, String)>;

    /// An error promises that the command has not run, and that nothing is left behind.
    fn start(
        &self,
        tag: &Tag,
        lease: Lease,
        spec: Arc<SandboxSpec>,
    ) -> impl Future<Output = anyhow::Result<Self::Sandbox>> + Send;

    fn connect(&self, sandbox: Uid) -> impl Future<Output = io::Result<UnixStream>> + Send;

    /// The main command's output so far.
    fn output(&self, sandbox: Uid) -> io::Result<Tail>;
}

pub(crate) trait Sandbox: Send + 'static {
    /// Once this returns, the sandbox is paused or not as the lease says, and the lease holds even if the agent dies.
    fn set_lease(&mut self, lease: Lease) -> impl Future<Output = io::Result<()>> + Send;

    /// Returns when the sandbox has ended by itself. Safe to cancel.
    fn ended(&mut self) -> impl Future<Output = ()> + Send;

    /// Ends it if it still runs, and removes every trace of it.
    fn remove(self) -> impl Future<Output = Exit> + Send;
}

/// What stays the same through a sandbox's life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tag {
    pub id: SandboxId,
    pub uid: Uid,
    pub epoch: Epoch,
    /// The log whose order started it.
    pub log: Uid,
    pub size: Resources,
    /// Set where memory is oversubscribed.
    #[serde(default)]
    pub memory_max_mib: Option<u32>,
    pub on_deadline: OnDeadline,
}

impl Tag {
    /// What it may use, which can be more than the room that it takes.
    pub fn limits(&self) -> Resources {
        Resources { memory_mib: self.memory_max_mib.unwrap_or(self.size.memory_mib), ..self.size }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lease {
    pub version: u64,
    pub deadline: Timestamp,
    pub is_paused: bool,
}

/// How a sandbox ended, as far as its driver can tell.
#[derive(Debug, Default)]
pub(crate) struct Exit {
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
pub(crate) struct Survivors<S> {
    pub living: Vec<(Tag, Lease, S)>,
    /// These have been removed already.
    pub ended: Vec<(Tag, Lease, Exit)>,
}

impl<S> Default for Survivors<S> {
    fn default() -> Self {
        Self { living: Vec::new(), ended: Vec::new() }
    }
}
