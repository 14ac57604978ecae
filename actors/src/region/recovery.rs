//! A new leader spawns its actors from the view.

use std::sync::Arc;

use actix::Context;
use sandfleet_events::Uid;

use super::RegionActor;
use crate::cores::{MANY_SANDBOXES, map_on_all_cores};
use crate::planner::{PlannerCommand, Reservation};
use crate::{SandboxRecord, View, WorkerRecord};

/// What a Worker and its Planner start from.
pub(super) struct Holdings {
    pub record: WorkerRecord,
    pub sandboxes: Vec<Arc<SandboxRecord>>,
    pub reservations: Vec<(Uid, Reservation)>,
}

impl Holdings {
    pub fn empty(record: WorkerRecord) -> Self {
        Self { record, sandboxes: Vec::new(), reservations: Vec::new() }
    }

    fn in_view(record: &WorkerRecord, view: &View) -> Self {
        let sandboxes: Vec<_> = record.bindings.keys().filter_map(|&uid| view.sandbox_by_uid(uid)).collect();
        let reservation = |sandbox: &Arc<SandboxRecord>| {
            Some((sandbox.uid, Reservation::of(sandbox, record.uid, sandbox.lease()?.deadline)))
        };
        Self {
            record: record.clone(),
            reservations: sandboxes.iter().filter_map(reservation).collect(),
            sandboxes,
        }
    }
}

impl RegionActor {
    /// No actor runs before this returns, so each Planner hears of all its workers before any claim.
    pub(super) fn recover(&mut self, ctx: &Context<Self>) {
        let view = Arc::clone(&self.shared.view);
        self.announce_deletions();
        for pool in self.shared.settings().pools.keys() {
            self.planner_for_one_command(pool, ctx).do_send(PlannerCommand::Configured);
        }
        let workers = view.worker_records();
        let is_much = workers.iter().map(|worker| worker.bindings.len()).sum::<usize>() >= MANY_SANDBOXES;
        for worker in map_on_all_cores(&workers, is_much, |worker| Holdings::in_view(worker, &view)) {
            self.spawn_worker(worker, ctx);
        }
        let mut pending = self.keep_held(view.pending_claims());
        pending.sort_by_key(SandboxRecord::rank);
        for claim in pending {
            let pool = claim.spec.pool.clone();
            self.planner_for_one_command(&pool, ctx).do_send(PlannerCommand::Recovered(Box::new(claim)));
        }
    }
}
