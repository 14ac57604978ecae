//! What a decider gives its mailbox to carry out.

use std::sync::Arc;

use sandfleet_events::{PoolId, SandboxUid, WorkerId, WorkerUid};

use super::actors::{PlannerCommand, RegionCommand, SandboxCommand, WorkerCommand};
use super::batch::Batch;
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::WorkerRecord;
use crate::rules::expansion::Expansion;

/// The batch goes to the Journal before any of `tells` is delivered, so the log's order follows cause and effect.
pub struct Output<Tell> {
    pub batch: Batch,
    pub tells: Vec<Tell>,
}

impl<Tell> Default for Output<Tell> {
    fn default() -> Self {
        Self { batch: Batch::default(), tells: Vec::new() }
    }
}

pub enum RegionTell {
    /// For the Region itself, once the view shows the batch.
    AfterCommit(RegionCommand),
    StartPlanner(PoolId),
    StopPlanner(PoolId),
    Planner(PoolId, PlannerCommand),
    StartWorker(Box<NewWorkerActor>),
    ForgetWorker(WorkerId),
    Worker(WorkerId, WorkerCommand),
    /// A message of this kind was dropped, for this reason.
    Dropped(&'static str, String),
}

/// What a Worker starts from, and how its Planner hears of it.
pub struct NewWorkerActor {
    pub id: WorkerId,
    pub uid: WorkerUid,
    pub pool: PoolId,
    pub record: WorkerRecord,
    pub sandboxes: Vec<Arc<SandboxRecord>>,
    pub joined: PlannerCommand,
}

pub enum PlannerTell {
    Region(RegionCommand),
    /// The Region goes by the view, which shows the batch only after its commit.
    RegionAfterCommit(RegionCommand),
    Worker(WorkerUid, WorkerCommand),
    ForgetWorker(WorkerUid),
    /// The answer comes back as [`PlannerCommand::Advised`].
    AskExpander(Vec<Expansion>),
}

pub enum WorkerTell {
    Region(RegionCommand),
    Planner(PlannerCommand),
    /// This sandbox has just been bound.
    Spawn(Box<SandboxRecord>),
    Sandbox(SandboxUid, SandboxCommand),
    Forget(SandboxUid),
    /// A message of this kind was dropped, for this reason.
    Dropped(&'static str, String),
}
