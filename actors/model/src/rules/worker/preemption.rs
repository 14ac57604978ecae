//! Ending sandboxes to make room. The Worker holds the claim until they have gone.

use sandfleet_events::SandboxUid;

use super::step::Step;
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::actors::{PlannerCommand, SandboxCommand};
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    pub(super) fn preempt(&mut self, claim: Box<SandboxRecord>, mut victims: Vec<SandboxUid>) {
        // A victim that is not bound yet cannot be ended, and the Planner would count its room as free for ever.
        if self.memory.preempting.iter().any(|waiting| victims.contains(&waiting.uid)) {
            return self.tell_planner(PlannerCommand::Returned(claim));
        }
        victims.retain(|uid| self.worker.bindings.contains_key(uid) && !self.memory.evicting.contains(uid));
        let leaving = victims.iter().chain(&self.memory.evicting).map(|uid| self.worker.bindings[uid].size);
        let staying = leaving.fold(self.worker.allocated, |sum, size| sum - size);
        let taken = self.memory.preempting.iter().fold(staying, |sum, claim| sum + claim.spec.size());
        if !self.admits(&claim, taken) {
            return self.tell_planner(PlannerCommand::Returned(claim));
        }
        for victim in victims {
            self.memory.evicting.insert(victim);
            self.tells
                .push(WorkerTell::Sandbox(victim, SandboxCommand::Preempt(claim.uid, claim.spec.priority)));
        }
        self.memory.preempting.push(*claim);
    }

    pub(super) fn settle_preemption(&mut self) {
        if self.memory.evicting.is_empty() {
            for claim in std::mem::take(&mut self.memory.preempting) {
                self.bind(Box::new(claim));
            }
        }
    }
}
