//! What each machine is to the planner now.

use std::collections::HashMap;

use sandfleet_events::executor::MachineState;
use sandfleet_events::{Owner, PoolId, Standing, WorkerId, WorkerState};

use super::allotment::Need;
use super::round::Round;
use super::state::MachineRecord;
use crate::planner::Member;
use crate::worker::Liveness;

pub(super) struct Machine<'a> {
    pub id: WorkerId,
    pub record: MachineRecord,
    pub worker: Option<&'a Member>,
    /// What the last inventory says of it, however old that is.
    pub listed: Option<MachineState>,
    /// Whether the inventory and the network can be trusted enough to take it out of service.
    pub may_go: bool,
    /// By the planner.
    pub is_cordoned: bool,
    pub standing: Standing,
    pub flaw: Option<Flaw>,
    pub need: Option<Need>,
}

/// Why a machine must go, needed or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(super) enum Flaw {
    #[strum(to_string = "its worker did not register within boot_timeout")]
    Unregistered,
    #[strum(to_string = "its worker has joined another pool")]
    InOtherPool,
    #[strum(to_string = "the executor reports that it failed, and its log says why")]
    Failed,
    #[strum(to_string = "its worker is lost")]
    Lost,
    #[strum(to_string = "its worker has retired")]
    Retired,
    #[strum(to_string = "its worker keeps failing starts")]
    FailsStarts,
    #[strum(to_string = "the pool or its group has more than max_machines")]
    OverMaximum,
    #[strum(to_string = "the pool is being rolled")]
    Rolled,
    #[strum(to_string = "it is older than max_machine_age")]
    TooOld,
}

impl Flaw {
    /// Such a machine works well, and serves until another can take its place.
    pub fn is_age(self) -> bool {
        matches!(self, Self::Rolled | Self::TooOld)
    }
}

impl Machine<'_> {
    pub fn sandboxes(&self) -> u32 {
        self.worker.map_or(0, |worker| worker.reserved.slots)
    }

    pub fn liveness(&self) -> Option<Liveness> {
        self.worker.and_then(|worker| worker.availability.liveness)
    }

    pub fn is_retired(&self) -> bool {
        self.worker.is_some_and(|worker| worker.availability.state == WorkerState::Retired)
    }

    pub fn is_outdated(&self) -> bool {
        self.flaw.is_some_and(Flaw::is_age)
    }

    /// Whether it counts against `max_machines`.
    pub fn is_paid_for(&self) -> bool {
        self.standing != Standing::Removed || self.listed.is_some_and(|state| state != MachineState::Failed)
    }

    fn judge(&self) -> Standing {
        let is_held = self.worker.is_some_and(|worker| {
            worker.availability.state == WorkerState::Draining
                || worker.availability.cordoned_by == Some(Owner::Operator)
        });
        match self.flaw {
            _ if self.record.removal.is_some() => Standing::Removed,
            _ if is_held => Standing::Held,
            Some(Flaw::InOtherPool) => Standing::Held,
            Some(flaw) if self.is_cordoned || !flaw.is_age() => Standing::Leaving,
            _ if self.record.booted_at.is_none() => Standing::Booting,
            _ if self.liveness() != Some(Liveness::Ready) => Standing::Silent,
            _ if self.is_cordoned => Standing::Resting,
            _ => Standing::Serving,
        }
    }
}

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
        let listed = self.memory.listing.as_ref().and_then(|listing| Some(listing.machines.get(id)?.state));
        let is_scaled = !self.facts.settings.groups.is_empty();
        let mut machine = Machine {
            id: id.clone(),
            record,
            worker,
            listed,
            may_go: listed.is_some() && self.fresh_listing().is_some() && !self.facts.suspects_network,
            is_cordoned: worker.is_some_and(|worker| worker.availability.cordoned_by == Some(Owner::Planner)),
            standing: Standing::Booting,
            flaw: None,
            need: None,
        };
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
            (Flaw::FailsStarts, machine.worker.is_some_and(|worker| worker.availability.fails_starts)),
            (Flaw::Rolled, machine.record.is_rolled),
            (Flaw::TooOld, age.zip(settings.max_machine_age).is_some_and(|(age, most)| age >= most)),
        ];
        flaws.into_iter().find_map(|(flaw, has_it)| has_it.then_some(flaw))
    }

    /// Its agent was started with another pool's name, so it can be neither used nor removed.
    pub(super) fn other_pool_of(&self, id: &WorkerId) -> Option<PoolId> {
        self.facts.view.pool_of_worker(id).filter(|pool| pool != self.facts.pool)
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
                (kept, *kept_in_group) = (kept + 1, *kept_in_group + 1);
            } else {
                (machine.flaw, machine.standing) = (Some(Flaw::OverMaximum), Standing::Leaving);
            }
        }
    }
}
