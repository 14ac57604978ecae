//! One plan. The rules in this folder are methods of [`Round`], and need no runtime.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rand::rngs::StdRng;
use sandfleet_events::{GroupId, PoolChange, Standing, Timestamp, WorkerId};

use super::allotment::Need;
use super::bookkeeping::{Listing, Sample};
use super::expanders::Advice;
use super::headroom::{Demand, Headroom};
use super::survey::Machine;
use super::{Facts, Outcome, PoolRecord, Steps};
use crate::planner::Member;
use crate::worker::Directive;

const MAX_WARNINGS: usize = 32;

/// What a Scaler knows that is not logged. A new leader starts it afresh, so every grace starts again.
pub(super) struct Memory {
    pub term_began: Timestamp,
    pub random: StdRng,
    pub listing: Option<Listing>,
    pub demand: Demand,
    pub advice: Advice,
    pub samples: BTreeMap<GroupId, Sample>,
    /// When each machine last had a worker, or its last `scale_in`.
    pub waited_for_since: HashMap<WorkerId, Timestamp>,
    /// Machines in another pool whose group has been backed off for it.
    pub blamed: HashSet<WorkerId>,
    /// When each machine was last needed for warm sandboxes alone.
    pub needed_warm_at: HashMap<WorkerId, Timestamp>,
    /// When a batch of dead machines was last removed.
    pub buried_at: Timestamp,
}

impl Memory {
    pub fn new(random: StdRng, term_began: Timestamp) -> Self {
        let (listing, demand, advice, samples, waited_for_since, blamed, needed_warm_at, buried_at) =
            Default::default();
        Self {
            term_began,
            random,
            listing,
            demand,
            advice,
            samples,
            waited_for_since,
            blamed,
            needed_warm_at,
            buried_at,
        }
    }
}

pub(super) struct Round<'a> {
    pub facts: &'a Facts<'a>,
    pub record: &'a mut PoolRecord,
    pub memory: &'a mut Memory,
    pub workers: HashMap<&'a WorkerId, &'a Member>,
    /// In the order in which the pool got them. Each rule keeps them as they will be once it has acted.
    pub machines: Vec<Machine<'a>>,
    /// How many machines of each group count against the maximums.
    pub paid_for: BTreeMap<GroupId, u32>,
    pub headroom: Headroom,
    pub warnings: Vec<String>,
    changes: Vec<PoolChange>,
    pub steps: Steps,
}

impl<'a> Round<'a> {
    pub fn new(facts: &'a Facts<'a>, record: &'a mut PoolRecord, memory: &'a mut Memory) -> Self {
        let workers = facts.members.iter().map(|member| (&member.availability.id, member)).collect();
        let (machines, paid_for, headroom, warnings, changes, steps) = Default::default();
        Self { facts, record, memory, workers, machines, paid_for, headroom, warnings, changes, steps }
    }

    pub fn run(mut self) -> Outcome {
        self.keep_the_books();
        self.survey();
        if self.facts.settings.groups.is_empty() {
            self.lift_own_cordons();
        } else if !self.facts.is_paused {
            self.remove_the_dead();
            self.replace();
            self.size_headroom();
            self.allot();
            self.remove_the_unneeded();
            self.memory.advice.end_round();
        }
        let outdated = self.machines.iter().filter(|machine| machine.is_outdated());
        let outdated = outdated.filter_map(|machine| Some(machine.worker?.uid)).collect();
        let is_allotted = !self.facts.settings.groups.is_empty() && !self.facts.is_paused;
        let unneeded = self.machines.iter().filter(|machine| {
            machine.is_outdated() || (is_allotted && machine.need.is_none_or(|need| need == Need::Lately))
        });
        let unneeded = unneeded.filter_map(|machine| Some(machine.worker?.uid)).collect();
        Outcome {
            plan: Arc::new(self.report()),
            changes: self.changes,
            outdated,
            unneeded,
            steps: self.steps,
        }
    }

    pub fn record(&mut self, change: PoolChange) {
        self.record.apply(&change);
        self.changes.push(change);
    }

    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// `machine` is its position in [`Self::machines`], here and in every rule.
    pub fn direct(&mut self, machine: usize, directive: Directive) {
        let machine = &mut self.machines[machine];
        match directive {
            Directive::Cordon(_) if machine.flaw.is_some() => machine.standing = Standing::Leaving,
            Directive::Cordon(_) => machine.standing = Standing::Resting,
            Directive::Uncordon(_) => machine.standing = Standing::Serving,
            _ => {}
        }
        machine.is_cordoned = !matches!(directive, Directive::Uncordon(_));
        self.steps.directives.extend(machine.worker.map(|worker| (worker.uid, directive)));
    }

    pub fn those(&self, is_meant: impl Fn(&Machine<'_>) -> bool) -> Vec<usize> {
        (0..self.machines.len()).filter(|&machine| is_meant(&self.machines[machine])).collect()
    }

    /// How many more machines may start to leave, beside those that `is_leaving` picks.
    pub fn budget(&self, is_leaving: impl Fn(&Machine<'_>) -> bool) -> usize {
        let count = |is_meant: &dyn Fn(&Machine<'_>) -> bool| {
            self.machines
                .iter()
                .filter(|machine| machine.standing != Standing::Removed && is_meant(machine))
                .count()
        };
        // Successors on their way must not raise the budget that asked for them.
        let present = count(&|machine| machine.standing != Standing::Booting);
        (present * self.facts.settings.budget_percent as usize / 100)
            .max(1)
            .saturating_sub(count(&is_leaving))
    }

    fn lift_own_cordons(&mut self) {
        for machine in self.those(|machine| machine.is_cordoned && !machine.is_retired()) {
            self.direct(
                machine,
                Directive::Uncordon("the pool has no groups, so it is not scaled".to_owned()),
            );
        }
    }

    fn size_headroom(&mut self) {
        let Facts { settings, now, members, queue, suspects_network, .. } = *self.facts;
        let headroom =
            self.memory.demand.size(members.load + queue.load, self.record.boot_time(), settings, now);
        if !suspects_network {
            self.headroom = headroom;
        }
    }
}
