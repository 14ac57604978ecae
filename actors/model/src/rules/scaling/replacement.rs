//! Machines that must go while they hold sandboxes, or while the pool needs their room.

use std::collections::HashMap;

use sandfleet_events::{PoolChange, Standing, WorkerId};

use super::growth::Growth;
use super::machine::{Flaw, Machine, Need};
use super::round::Round;
use crate::records::worker::Liveness;
use crate::rules::commands::notices::Directive;

/// Machines that can be successors.
struct Candidates {
    dependable: HashMap<WorkerId, usize>,
    resting: Vec<usize>,
}

impl Round<'_> {
    pub(super) fn replace(&mut self) {
        let dependable = self.those(|machine| {
            !matches!(machine.standing, Standing::Leaving | Standing::Removed | Standing::Held)
        });
        let candidates = &mut Candidates {
            dependable: dependable
                .into_iter()
                .map(|machine| (self.machines[machine].id.clone(), machine))
                .collect(),
            resting: self.those(|machine| machine.standing == Standing::Resting),
        };
        let is_on_notice = |machine: &Machine<'_>| {
            machine.worker.is_some_and(|worker| worker.availability.drain_deadline.is_some())
                || (machine.is_stopping() && machine.sandboxes() > 0)
        };
        for machine in self.those(is_on_notice) {
            self.follow_successor_or_choose(machine, "which drains with a deadline", candidates);
        }
        self.cordon_the_faulty();
        self.replace_the_outdated(candidates);
    }

    /// Faulty machines give the plan no room, so whatever needed theirs gets other machines.
    fn cordon_the_faulty(&mut self) {
        let is_faulty = |machine: &Machine<'_>| {
            machine.standing == Standing::Leaving
                && !machine.is_outdated()
                && !machine.is_retired()
                && machine.liveness().is_some_and(|liveness| liveness != Liveness::Lost)
        };
        // A machine with a long lease must not hold the empty ones up.
        for is_empty in [true, false] {
            let is_meant =
                |machine: &Machine<'_>| is_faulty(machine) && (machine.sandboxes() == 0) == is_empty;
            let budget = self.budget(|machine| is_meant(machine) && machine.is_cordoned);
            let mut faulty =
                self.those(|machine| is_meant(machine) && machine.may_go && !machine.is_cordoned);
            faulty.sort_by_key(|&machine| self.machines[machine].sandboxes());
            for machine in faulty.into_iter().take(budget) {
                self.cordon_for_flaw(machine);
                if self.machines[machine].flaw == Some(Flaw::FailsStarts) {
                    self.back_off_for(machine);
                }
            }
        }
    }

    /// Each serves until its successor does, so a group that cannot boot costs the pool nothing.
    fn replace_the_outdated(&mut self, candidates: &mut Candidates) {
        let has_begun = |machine: &Machine<'_>| machine.is_cordoned || machine.record.successor.is_some();
        let mut budget = self.budget(|machine| {
            machine.is_outdated() && machine.standing != Standing::Held && has_begun(machine)
        });
        let mut outdated = self.those(|machine| {
            machine.is_outdated() && machine.standing == Standing::Serving && machine.may_go
        });
        outdated.sort_by_key(|&machine| self.machines[machine].sandboxes());
        let is_full_and_sound = self.is_full_and_sound();
        for machine in outdated {
            if !has_begun(&self.machines[machine]) {
                let Some(rest) = budget.checked_sub(1) else { continue };
                budget = rest;
            }
            let why = format!("because {}", self.machines[machine].flaw.unwrap_or(Flaw::Rolled));
            let successor = self.follow_successor_or_choose(machine, &why, candidates);
            if successor
                .map_or(is_full_and_sound, |successor| self.machines[successor].standing == Standing::Serving)
            {
                self.cordon_for_flaw(machine);
            }
        }
    }

    /// At the maximum a machine must go before its successor can come, which is safe only if machines do come.
    fn is_full_and_sound(&self) -> bool {
        let is_changing = |machine: &Machine<'_>| match machine.standing {
            Standing::Booting => true,
            Standing::Leaving => !machine.is_outdated() || machine.record.booted_at.is_none(),
            Standing::Removed => machine.is_paid_for(),
            _ => false,
        };
        self.facts.settings.groups.iter().all(|(name, group)| self.room_in(name, group) == 0)
            && !self.machines.iter().any(is_changing)
    }

    fn cordon_for_flaw(&mut self, machine: usize) {
        if let Some(flaw) = self.machines[machine].flaw {
            self.direct(machine, Directive::Cordon(self.machines[machine].explain(flaw)));
        }
    }

    /// None if it has no successor, and none can be had now.
    fn follow_successor_or_choose(
        &mut self,
        machine: usize,
        why: &str,
        candidates: &mut Candidates,
    ) -> Option<usize> {
        let (id, record) = (self.machines[machine].id.clone(), self.machines[machine].record.clone());
        let chosen =
            record.successor.as_ref().and_then(|successor| candidates.dependable.get(successor).copied());
        let successor = chosen.or_else(|| {
            let purpose = format!("to replace machine {id}, {why}");
            let resting = std::iter::from_fn(|| candidates.resting.pop())
                .find(|&other| self.machines[other].standing == Standing::Resting);
            let order = Growth::Machines { count: 1, like: Some(&record.group) };
            let successor = resting.or_else(|| self.scale_out(order, &|_| purpose.clone())?.next())?;
            let successor_id = self.machines[successor].id.clone();
            self.record(PoolChange::SuccessorChosen { machine: id.clone(), successor: successor_id });
            Some(successor)
        })?;
        if self.machines[successor].standing == Standing::Resting {
            self.direct(
                successor,
                Directive::Uncordon(format!("it is needed to replace machine {id}, {why}")),
            );
        }
        self.machines[successor].need = Some(Need::Successor);
        Some(successor)
    }
}
