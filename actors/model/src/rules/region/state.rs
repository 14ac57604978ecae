//! What the Region keeps, and how its rules record and tell.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::rc::Rc;

use sandfleet_events::{
    ApiError, ErrorCode, PoolId, RevocationProof, SandboxKey, SandboxUid, TenantId, Timestamp, TokenId,
    WarmShare, WorkerId,
};

use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand, WorkerCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::output::{Output, RegionTell};
use crate::rules::commands::requests::{Caller, Control, Reply};
use crate::rules::shared::Shared;
use crate::state::tombstones::Tombstones;

/// Holds claims with an id back until the agents have reported after a restore.
pub(super) struct RestoreBarrier {
    /// By then an agent that has not reported counts as silent.
    pub ends_at: Timestamp,
    /// The claims' lane bounds them.
    pub claims: Vec<RegionCommand>,
}

/// What the view cannot show yet. With it, a claim and the deletion of its volume exclude each other.
#[derive(Default)]
pub(super) struct UncommittedVolumes {
    pub claimed: HashMap<SandboxKey, Vec<sandfleet_events::Uid>>,
    pub deleted: Option<sandfleet_events::Uid>,
}

pub struct RegionDecider {
    /// Each with the number of commands that it has been sent.
    pub(super) planners: HashMap<PoolId, u64>,
    pub(super) workers: HashSet<WorkerId>,
    /// Ids whose claim is not committed yet, each with the commands that wait to learn its fate.
    /// For every other id the view is the authority.
    pub(super) reserved: HashMap<SandboxKey, Vec<RegionCommand>>,
    /// Claims that a restore has held back.
    pub(super) held: BTreeMap<SandboxUid, SandboxRecord>,
    pub(super) barrier: Option<RestoreBarrier>,
    /// Made when an agent first tells of revocations.
    pub(super) tokens_by_proof: Option<HashMap<RevocationProof, TokenId>>,
    /// How many changes to each pool's settings are not committed yet.
    pub(super) changing: HashMap<PoolId, usize>,
    pub(super) tombstones: Tombstones<WorkerId>,
    /// Set while a control is uncommitted. The controls' lane bounds it.
    pub(super) waiting_controls: Option<VecDeque<(Box<Control>, Reply<()>)>>,
    /// The tenant that the uncommitted control deletes.
    pub(super) deleted_tenant: Option<TenantId>,
    pub(super) volumes: UncommittedVolumes,
    /// The Workers that are to be told when a tenant's secrets next change.
    pub(super) secret_watchers: BTreeMap<TenantId, std::collections::BTreeSet<WorkerId>>,
    /// What the Planners have been told to keep warm.
    pub(super) warm_wanted: Vec<(PoolId, WarmShare)>,
    pub(super) shared: Rc<Shared>,
    /// The time and the result of the command at hand.
    pub(super) now: Timestamp,
    pub(super) output: Output<RegionTell>,
}

impl RegionDecider {
    pub(super) fn record(&mut self, batch: Batch) {
        self.output.batch.append(batch);
    }

    /// The answer waits for everything that has been recorded so far.
    pub(super) fn answer<T: Send + 'static>(&mut self, reply: Reply<T>, answer: Result<T, ApiError>) {
        self.output.batch.reply(reply, answer);
    }

    /// Whatever is asked about this id waits until the view shows the batch.
    pub(super) fn record_with_id_reserved(&mut self, key: SandboxKey, batch: Batch) {
        self.reserved.entry(key.clone()).or_default();
        self.record(batch);
        self.output.tells.push(RegionTell::AfterCommit(RegionCommand::Settled(key)));
    }

    pub(super) fn tell_planner(&mut self, pool: &PoolId, command: PlannerCommand) {
        self.count_planner_command(pool);
        self.output.tells.push(RegionTell::Planner(pool.clone(), command));
    }

    /// Starts the pool's Planner if it has none.
    pub(super) fn count_planner_command(&mut self, pool: &PoolId) {
        *self.planners.entry(pool.clone()).or_insert_with(|| {
            self.output.tells.push(RegionTell::StartPlanner(pool.clone()));
            0
        }) += 1;
    }

    pub(super) fn tell_worker(&mut self, worker: &WorkerId, command: WorkerCommand) {
        self.output.tells.push(RegionTell::Worker(worker.clone(), command));
    }

    /// A request can wait long after its token was checked, and by then its tenant's name may be another's.
    pub(super) fn check_caller(&self, caller: &Caller) -> Result<(), ApiError> {
        match caller.token.as_ref().filter(|token| self.shared.view.controls().tokens.revoked.contains(token))
        {
            Some(token) => Err(ApiError::new(
                ErrorCode::Unauthenticated,
                format!("token {token} was revoked: ask an admin for another"),
            )),
            None => Ok(()),
        }
    }
}
