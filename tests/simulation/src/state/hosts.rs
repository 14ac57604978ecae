//! The machines, their agents, and the sandboxes that run on them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_agent::internal::{Allocation, Attempt, Exit, Incoming, Lease};
use sandfleet_events::agent::{Cause, Report};
use sandfleet_events::executor::MachineState;
use sandfleet_events::{Epoch, GroupId, InstanceId, Platform, PoolId, Resources, Saved, Uid, WorkerId};
use tokio::sync::{Notify, mpsc};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::blobs::Content;
use super::clocks::Offset;
use super::scenario::scaled_pool;

/// How long past its deadline a guest waits for its agent, as in `services/guest`.
pub const GUEST_GRACE: Duration = Duration::from_secs(2);

pub struct Host {
    pub id: WorkerId,
    pub capacity: Resources,
    /// Set if the provider made it.
    pub rental: Option<Rental>,
    /// The most that its driver can save. With none, its agent is of a release that knows no checkpoints.
    pub saves: Option<Saved>,
    pub cpu_features: u32,
    pub instance: InstanceId,
    pub epoch: Epoch,
    /// The starts that its data folder remembers.
    pub attempted: Vec<Attempt>,
    /// And the exits.
    pub exits: Vec<Report>,
    pub first_epoch_of_boot: Epoch,
    pub clock_offset: Offset,
    pub agent: Option<Agent>,
    /// Counts its agent's starts and ends, so that no task of an earlier one can act.
    pub run: u64,
    pub deaf_until: Instant,
    pub mute_until: Instant,
    /// Every start fails.
    pub is_broken: bool,
    pub is_gone: bool,
}

pub struct Agent {
    pub since: Instant,
    /// Each warm sandbox holds a clone.
    pub warmth: Arc<()>,
    pub inbox: mpsc::UnboundedSender<Incoming>,
    pub task: AbortHandle,
}

impl Host {
    pub fn pool(&self) -> PoolId {
        self.rental.as_ref().map_or_else(PoolId::default, |_| scaled_pool())
    }

    pub fn platform(&self) -> Platform {
        let (format, cpu_features) = ("modelled".to_owned(), vec![self.cpu_features]);
        Platform { driver: None, format, version: 1, cpu_features, host: None, guest: None }
    }

    pub fn is_cut_off(&self) -> bool {
        Instant::now() < self.deaf_until.max(self.mute_until)
    }

    pub fn warm_sandboxes(&self) -> usize {
        self.agent.as_ref().map_or(0, |agent| Arc::strong_count(&agent.warmth) - 1)
    }
}

pub struct Rental {
    pub group: GroupId,
    pub state: MachineState,
    /// The provider's list lags.
    pub listed_at: Instant,
}

/// Its host, and its sandbox.
pub type ProcessId = (usize, Uid);

#[derive(Default)]
pub struct Processes(pub BTreeMap<ProcessId, Process>);

pub struct Process {
    pub allocation: Allocation,
    pub lease: Lease,
    pub content: Content,
    pub egress: sandfleet_events::agent::EgressPolicy,
    /// It was activated frozen, and never thawed, as far as its folder says.
    pub never_ran: bool,
    /// A restore from a backup has gone on without it, so what it does until its `stop` does not count.
    pub is_written_off: bool,
    pub cpu_time: Duration,
    /// Whether it uses its CPU, and has a connection to the outside.
    pub is_busy: bool,
    /// Its exit code, or why it has none. Its folder stays until an agent removes it.
    pub end: Option<Result<i32, Cause>>,
    pub exits_at: Option<Instant>,
    /// A change of its lease has failed, so its agent may think that it has longer.
    pub has_missed_a_lease: bool,
    pub has_ended: Arc<Notify>,
}

impl Process {
    pub fn finish(&mut self, end: Result<i32, Cause>) {
        self.end.get_or_insert(end);
        self.has_ended.notify_one();
    }

    pub fn exit(&self) -> Exit {
        Exit {
            exit_code: self.end.and_then(Result::ok),
            cause: self.end.and_then(Result::err),
            never_ran: self.never_ran,
            ..Exit::default()
        }
    }
}

impl Processes {
    pub fn living(&self) -> impl Iterator<Item = (ProcessId, &Process)> {
        self.0.iter().filter(|(_, process)| process.end.is_none()).map(|(&id, process)| (id, process))
    }

    pub fn on(&mut self, host: usize) -> impl Iterator<Item = &mut Process> {
        self.0.range_mut((host, Uid(0))..=(host, Uid(u64::MAX))).map(|(_, process)| process)
    }

    pub fn wipe(&mut self, host: usize) {
        self.0.retain(|id, _| id.0 != host);
    }
}
