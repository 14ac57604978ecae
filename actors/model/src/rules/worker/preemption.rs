//! Making room for a claim. The Worker holds the claim until the sandboxes in its way have left.

use std::collections::BTreeSet;

use sandfleet_events::SandboxUid;

use super::memory::Preemption;
use super::step::Step;
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::actors::{PlannerCommand, SandboxCommand};
use crate::rules::commands::notices::Preemptor;
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    pub(super) fn preempt(
        &mut self,
        claim: Box<SandboxRecord>,
        mut victims: Vec<SandboxUid>,
        are_saved: bool,
    ) {
        let waiting = &self.memory.preempting;
        let is_bound = |uid: &SandboxUid| self.worker.bindings.contains_key(uid);
        let told = waiting.iter().flat_map(|waiting| &waiting.awaited).chain(&self.memory.evicting);
        let mut leaving: BTreeSet<_> = told.copied().filter(is_bound).collect();
        // A victim that still waits for its own victims only loses its place.
        let (displaced, ahead): (Vec<_>, Vec<_>) =
            waiting.iter().map(|waiting| &waiting.claim).partition(|other| victims.contains(&other.uid));
        let displaced: Vec<_> = displaced.iter().map(|other| other.uid).collect();
        victims.retain(|uid| is_bound(uid) && leaving.insert(*uid));
        let staying =
            leaving.iter().fold(self.worker.allocated, |sum, uid| sum - self.worker.bindings[uid].size);
        let taken = ahead.iter().fold(staying, |sum, other| sum + other.spec.size());
        if !self.admits(&claim, taken) {
            return self.tell_planner(PlannerCommand::Returned(claim));
        }
        self.hand_back_claims(|waiting| displaced.contains(&waiting.claim.uid));
        for victim in victims {
            let command = match are_saved {
                true => SandboxCommand::Hibernate,
                false => SandboxCommand::Preempt(Box::new(Preemptor {
                    uid: claim.uid,
                    tenant: claim.key.tenant.clone(),
                    priority: claim.spec.priority,
                })),
            };
            self.tells.push(WorkerTell::Sandbox(victim, command));
        }
        let awaited = leaving.into_iter().collect();
        self.memory.preempting.push(Preemption { claim: *claim, awaited, requests: Vec::new() });
    }

    /// A victim stays after all, so the claims that count on its room look elsewhere.
    pub(super) fn give_up_on(&mut self, uid: SandboxUid) {
        self.tell_planner(PlannerCommand::Saved(uid, false));
        self.hand_back_claims(|waiting| waiting.awaited.contains(&uid));
    }

    fn hand_back_claims(&mut self, must_go: impl Fn(&Preemption) -> bool) {
        let disappointed: Vec<_> =
            self.memory.preempting.extract_if(.., |waiting| must_go(waiting)).collect();
        for Preemption { claim, requests, .. } in disappointed {
            self.tell_planner(PlannerCommand::Returned(Box::new(claim)));
            requests.into_iter().for_each(|request| self.tell_planner(PlannerCommand::Missed(request)));
        }
    }

    pub(super) fn settle_preemption(&mut self) {
        let bindings = &self.worker.bindings;
        self.memory
            .preempting
            .iter_mut()
            .for_each(|waiting| waiting.awaited.retain(|uid| bindings.contains_key(uid)));
        let ready: Vec<_> =
            self.memory.preempting.extract_if(.., |waiting| waiting.awaited.is_empty()).collect();
        for Preemption { claim, requests, .. } in ready {
            self.bind(Box::new(claim));
            requests.into_iter().for_each(|request| self.tell_planner(PlannerCommand::Missed(request)));
        }
    }
}
