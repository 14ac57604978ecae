//! Cordon, grace, then ask the Worker to retire and scale in.

use std::time::Duration;

use humantime::format_duration;
use sandfleet_events::{Standing, WorkerState};

use super::machine::{Flaw, Machine};
use super::round::Round;
use crate::records::worker::Liveness;
use crate::rules::commands::notices::Directive;

impl Round<'_> {
    /// Removes machines whose worker is lost or was never heard. They hold nothing, so they need no grace,
    /// but there is a pause after each budget of them.
    pub(super) fn remove_the_dead(&mut self) {
        let is_dead = |machine: &Machine<'_>| {
            machine.standing == Standing::Leaving
                && machine.liveness().is_none_or(|liveness| liveness == Liveness::Lost)
        };
        let (settings, now) = (self.facts.settings, self.facts.now);
        let has_paused =
            self.memory.dead_removed_at + settings.drain_grace.max(settings.plan_interval) <= now;
        let mut budget = if has_paused { self.budget(|_| false) } else { 0 };
        for position in self.those(is_dead) {
            let machine = &self.machines[position];
            let Some(flaw) = machine.flaw else { continue };
            let has_booted = machine.record.booted_at.is_some();
            // The planner may always take back what it asked for and never got.
            if has_booted || machine.record.asked_as.is_none() {
                let Some(rest) = budget.checked_sub(1).filter(|_| machine.may_go) else { continue };
                budget = rest;
                self.memory.dead_removed_at = now;
            }
            if !has_booted {
                self.back_off_for(position);
            }
            self.scale_in(position, self.machines[position].explain(flaw));
        }
        for machine in self.those(|machine| machine.flaw == Some(Flaw::InOtherPool)) {
            if self.memory.blamed.insert(self.machines[machine].id.clone()) {
                self.back_off_for(machine);
            }
        }
    }

    pub(super) fn remove_the_unneeded(&mut self) {
        let (settings, now) = (self.facts.settings, self.facts.now);
        let has_been_empty = |machine: &Machine<'_>, grace: Duration| {
            machine.may_go
                && machine.sandboxes() == 0
                && machine.worker.is_some_and(|worker| worker.quiet_since + grace <= now)
        };
        let is_on_its_way_out = |machine: &Machine<'_>| {
            matches!(machine.standing, Standing::Resting | Standing::Leaving | Standing::Silent)
                && (machine.is_cordoned || machine.is_retired())
        };
        let is_due = |machine: &Machine<'_>| {
            // The grace is for taking a machine back, which one that is stopping cannot be.
            let grace = if machine.is_stopping() { Duration::ZERO } else { settings.drain_grace };
            is_on_its_way_out(machine) && has_been_empty(machine, grace)
        };
        // A machine that this round has cordoned has had no grace yet.
        let is_closed = |machine: &Machine<'_>| {
            machine.worker.is_some_and(|worker| worker.availability.state != WorkerState::Active)
                && machine.liveness().is_some_and(|liveness| liveness != Liveness::Lost)
        };
        for machine in self.those(|machine| is_due(machine) && is_closed(machine)) {
            let rested = format!(
                "it is not needed, and stayed empty for {} after its cordon",
                format_duration(settings.drain_grace)
            );
            let going = &self.machines[machine];
            let reason = going.flaw.map_or(rested, |flaw| going.explain(flaw));
            self.scale_in(machine, reason);
        }

        let budget = self.budget(|machine| {
            machine.standing == Standing::Resting && machine.may_go && !machine.is_emptying
        });
        let is_idle = |machine: &Machine<'_>| {
            machine.standing == Standing::Serving
                && machine.need.is_none()
                && has_been_empty(machine, settings.empty_grace)
        };
        for machine in self.those(is_idle).into_iter().take(budget) {
            let reason =
                format!("it is not needed, and has been empty for {}", format_duration(settings.empty_grace));
            self.direct(machine, Directive::Cordon(reason));
        }
    }

    fn scale_in(&mut self, machine: usize, reason: String) {
        match self.machines[machine].worker {
            Some(worker) => self.steps.directives.push((worker.uid, Directive::ScaleIn(reason))),
            None => self.steps.unregistered.push((self.machines[machine].id.clone(), reason)),
        }
    }
}
