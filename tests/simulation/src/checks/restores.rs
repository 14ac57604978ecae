//! Checks of the state that a restore puts in place.

use anyhow::ensure;
use sandfleet_events::SandboxState;
use sandfleet_model::State;

use crate::state::rules::Rule;
use crate::tally::Sight;
use crate::world::World;

impl World {
    /// Call it once the view has the restored state, and before the history has.
    pub fn check_restore(&mut self, state: &State) {
        let history = &self.history;
        let is_kept = |uid| state.sandboxes.iter().any(|sandbox| sandbox.uid == uid);
        let dropped = history
            .sandboxes
            .iter()
            .find(|&(&uid, life)| life.worker.is_some() && !is_kept(uid))
            .map(|(&uid, _)| uid);
        let revived = state.tokens.iter().find(|token| !token.held && history.revoked.contains(&token.id));
        let held = self.disk.view.held();
        let to_run_again = state.sandboxes.iter().find(|claim| {
            claim.status.state == SandboxState::Pending
                && history.sandboxes[&claim.uid].ran_on.is_some()
                && held.claims.iter().all(|held| held.uid != claim.uid)
        });
        self.require(
            dropped.is_none(),
            Rule::Restores,
            format_args!("the restore dropped sandbox {dropped:?}"),
        );
        self.require(revived.is_none(), Rule::Restores, format_args!("the restore revived {revived:?}"));
        self.require(
            to_run_again.is_none(),
            Rule::Restores,
            format_args!("the restore would run again {to_run_again:?}"),
        );
        for (count, sight) in [(held.token_count, Sight::TokenHeld), (held.claim_count, Sight::ClaimHeld)] {
            if count > 0 {
                self.tally.count(sight);
            }
        }
    }

    pub fn check_all_is_adopted(&self) -> anyhow::Result<()> {
        for ((host, uid), _) in self.processes.living() {
            let is_going = self.history.scaled_in.contains(&self.hosts[host].id);
            ensure!(
                is_going || !self.history.sandboxes[&uid].is_forgotten,
                "sandbox {uid} runs, and is not listed"
            );
        }
        Ok(())
    }
}
