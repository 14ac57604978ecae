//! A new leader spawns its actors from the view.

use std::sync::Arc;

use super::state::RegionDecider;
use super::workers::Holdings;
use crate::parallel::{MANY_SANDBOXES, map_on_all_cores};
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::actors::PlannerCommand;

impl RegionDecider {
    /// No actor runs before all this is told, so each Planner hears of all its workers before any claim.
    pub(super) fn recover(&mut self) {
        let view = Arc::clone(&self.shared.view);
        self.announce_deletions();
        self.announce_secrets();
        for pool in self.shared.settings().pools.keys() {
            self.tell_planner(pool, PlannerCommand::Configured);
        }
        let workers = view.worker_records();
        let is_much = workers.iter().map(|worker| worker.bindings.len()).sum::<usize>() >= MANY_SANDBOXES;
        for worker in map_on_all_cores(&workers, is_much, |worker| Holdings::in_view(worker, &view)) {
            self.spawn_worker(worker);
        }
        let mut pending = self.keep_held(view.pending_claims());
        pending.sort_by_key(SandboxRecord::rank);
        for claim in pending {
            let pool = claim.spec.pool.clone();
            self.tell_planner(&pool, PlannerCommand::Recovered(Box::new(claim)));
        }
    }
}
