//! What each machine is to the planner now.

use std::collections::HashMap;

use sandfleet_events::executor::MachineState;
use sandfleet_events::{Owner, Standing, WorkerId};

use super::machine::{Flaw, Machine};
use super::round::Round;
use crate::records::worker::Liveness;

impl<'a> Round<'a> {
    pub(super) fn survey(&mut self) {
        self.machines = self.record.machines.keys().map(|id| self.look_at(id)).collect();
        self.machines.sort_by_key(|machine| machine.record.number);
        for machine in self.machines.iter().filter(|machine| machine.is_paid_for()) {
            *self.paid_for.entry(machine.record.group.clone()).or_default() += 1;
        }
        self.mark_those_over_the_maximum();
    }

    pub(super) fn look_at(&self, id: &WorkerId) -> Machine<'a> {
        let (record, worker) = (self.record.machines[id].clone(), self.workers.get(id).copied());
        let listed = self.memory.listing.as_ref().and_then(|listing| listing.machines.get(id));
        let is_scaled = !self.facts.settings.groups.is_empty();
        let mut machine = Machine {
            id: id.clone(),
            record,
            worker,
            listed: listed.map(|listed| listed.state),
            listed_reason: listed.and_then(|listed| listed.short_reason()),
            may_go: false,
            is_cordoned: worker.is_some_and(|worker| worker.availability.cordoned_by == Some(Owner::Planner)),
            is_emptying: false,
            standing: Standing::Booting,
            flaw: None,
            need: None,
        };
        // A machine that was taken away may leave the inventory before it can be scaled in.
        machine.may_go = (listed.is_some() || machine.is_stopping())
            && self.fresh_listing().is_some()
            && !self.facts.suspects_network;
        machine.flaw = self.flaw_of(&machine).filter(|_| is_scaled);
        machine.standing = machine.judge();
        machine
    }

    fn flaw_of(&self, machine: &Machine<'_>) -> Option<Flaw> {
        let (settings, now, liveness) = (self.facts.settings, self.facts.now, machine.liveness());
        let is_overdue = self.waited_for_since(&machine.id, &machine.record) + settings.boot_timeout <= now;
        if machine.worker.is_none() && self.other_pool_of(&machine.id).is_some() {
            return is_overdue.then_some(Flaw::InOtherPool);
        }
        let age = machine.record.booted_at.map(|booted_at| now.since(booted_at));
        let flaws = [
            (Flaw::Failed, machine.listed == Some(MachineState::Failed) && liveness != Some(Liveness::Ready)),
            (Flaw::Unregistered, liveness.is_none() && is_overdue && !self.facts.suspects_network),
            (Flaw::Lost, liveness == Some(Liveness::Lost)),
            (Flaw::Retired, machine.is_retired()),
            (Flaw::Stopping, machine.is_stopping()),
            (Flaw::FailsStarts, machine.worker.is_some_and(|worker| worker.availability.fails_starts)),
            (Flaw::Rolled, machine.record.is_rolled),
            (Flaw::TooOld, age.zip(settings.max_machine_age).is_some_and(|(age, most)| age >= most)),
        ];
        flaws.into_iter().find_map(|(flaw, has_it)| has_it.then_some(flaw))
    }

    /// The maximum has been lowered. The emptiest go, and those that are cordoned stay chosen.
    fn mark_those_over_the_maximum(&mut self) {
        let mut best_first =
            self.those(|machine| matches!(machine.standing, Standing::Serving | Standing::Resting));
        best_first.sort_by_key(|&position| {
            let machine = &self.machines[position];
            (machine.is_cordoned, !machine.sandboxes())
        });
        let (settings, mut kept, mut kept_by_group) = (self.facts.settings, 0, HashMap::new());
        for position in best_first {
            let machine = &mut self.machines[position];
            let most = settings.groups.get(&machine.record.group).and_then(|group| group.max_machines);
            let kept_in_group = kept_by_group.entry(machine.record.group.clone()).or_insert(0);
            if kept < settings.max_machines && most.is_none_or(|most| *kept_in_group < most) {
                kept += 1;
                *kept_in_group += 1;
            } else {
                machine.flaw = Some(Flaw::OverMaximum);
                machine.standing = Standing::Leaving;
            }
        }
    }
}
