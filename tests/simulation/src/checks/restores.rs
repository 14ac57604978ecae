//! Checks of the state that a restore puts in place.

use anyhow::ensure;
use sandfleet_events::SandboxState;
use sandfleet_model::State;

use crate::state::hosts::ProcessId;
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
            .find(|&(&uid, life)| (life.worker.is_some() || life.saving.is_saved) && !is_kept(uid))
            .map(|(&uid, _)| uid);
        let revived = state.tokens.iter().find(|token| !token.held && history.revoked.contains(&token.id));
        let held = self.disk.view.held();
        let to_run_again = state.sandboxes.iter().find(|claim| {
            claim.status.state == SandboxState::Pending
                && history.sandboxes[&claim.uid].ran_on.is_some()
                && history.sandboxes[&claim.uid].saving.journey.is_none()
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

    /// The process is being removed. It must not be the one that a lost log had moved there, only because the backup
    /// has the sandbox elsewhere.
    pub fn check_survives_the_restore(&mut self, id @ (host, uid): ProcessId) {
        let (life, process, worker) =
            (&self.history.sandboxes[&uid], &self.processes.0[&id], &self.hosts[host].id);
        let is_stranded = life.stranded_on.as_ref() == Some(worker);
        let has_moved_on =
            process.allocation.binding > 0 && !process.never_ran && process.content.age == life.age;
        let has_cause = self.is_given_up(worker)
            || self.is_kept_long_enough(process)
            || self.wishes.released.contains(&life.key)
            || self.history.deleted_since_loss.contains(&life.key.tenant);
        let worker = worker.clone();
        self.require(
            !(is_stranded && has_moved_on) || has_cause,
            Rule::Restores,
            format_args!("sandbox {uid} had moved to {worker} after the backup, and is stopped there"),
        );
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
