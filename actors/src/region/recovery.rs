//! A new leader spawns its actors from the view.

use std::sync::Arc;

use actix::Context;

use super::RegionActor;
use crate::SandboxRecord;
use crate::planner::PlannerCommand;

impl RegionActor {
    /// No actor runs before this returns, so each Planner hears of all its workers before any claim.
    pub(super) fn recover(&mut self, ctx: &Context<Self>) {
        let view = Arc::clone(&self.shared.view);
        for pool in self.shared.settings().pools.keys() {
            self.planner_for_one_command(pool, ctx).do_send(PlannerCommand::Configured);
        }
        for worker in view.worker_records() {
            let bound = worker.bindings.keys().filter_map(|&uid| view.sandbox_by_uid(uid)).collect();
            self.spawn_worker(worker, bound, ctx);
        }
        let mut pending = view.pending_claims();
        pending.sort_by_key(SandboxRecord::rank);
        for claim in pending {
            let pool = claim.spec.pool.clone();
            self.planner_for_one_command(&pool, ctx).do_send(PlannerCommand::Recovered(Box::new(claim)));
        }
    }
}
