//! One plan. The rules in this folder are methods of [`Round`], and need no runtime.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use sandfleet_events::executor::STALE_AFTER;
use sandfleet_events::{
    Ability, Group, GroupId, Labels, PoolChange, PoolId, Standing, Timestamp, WorkerId, WorkerUid,
};

use super::facts::Facts;
use super::headroom::Headroom;
use super::machine::Machine;
use super::memory::{Listing, Memory};
use super::packing::{Offer, Platforms};
use crate::records::pool::{MachineRecord, PoolRecord, Shape};
use crate::rules::commands::notices::Directive;
use crate::rules::expansion::Expansion;
use crate::rules::placement::members::Member;

const MAX_WARNINGS: usize = 32;

/// What is to be done once a round's events are with the Journal.
#[derive(Default)]
pub(crate) struct Steps {
    pub directives: Vec<(WorkerUid, Directive)>,
    /// Machines without a worker that are to be scaled in, each with the reason.
    pub unregistered: Vec<(WorkerId, String)>,
    /// For the remote expander.
    pub question: Option<Vec<Expansion>>,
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
    pub changes: Vec<PoolChange>,
    pub steps: Steps,
}

impl<'a> Round<'a> {
    pub fn new(facts: &'a Facts<'a>, record: &'a mut PoolRecord, memory: &'a mut Memory) -> Self {
        let workers = facts.members.iter().map(|member| (&member.availability.id, member)).collect();
        Self {
            facts,
            record,
            memory,
            workers,
            machines: Vec::new(),
            paid_for: BTreeMap::new(),
            headroom: Headroom::default(),
            warnings: Vec::new(),
            changes: Vec::new(),
            steps: Steps::default(),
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
            Directive::ScaleIn(_) | Directive::Forget => {}
        }
        machine.is_cordoned = !matches!(directive, Directive::Uncordon(_));
        machine.is_emptying &= machine.is_cordoned;
        self.steps.directives.extend(machine.worker.map(|worker| (worker.uid, directive)));
    }

    pub fn fresh_listing(&self) -> Option<&Listing> {
        self.memory.listing.as_ref().filter(|listing| self.facts.now < listing.at + STALE_AFTER)
    }

    /// Since when the machine has been awaited in vain: its worker, or after a `scale_in` its end.
    pub fn waited_for_since(&self, id: &WorkerId, machine: &MachineRecord) -> Timestamp {
        self.memory.waited_for_since.get(id).copied().unwrap_or(self.memory.term_began.max(machine.since))
    }

    /// What a new machine of the group will be. If the settings promised more than its machines have, a claim
    /// that needs the difference would otherwise make one machine after another.
    pub fn expected(&self, name: &GroupId, group: &Group) -> Shape {
        self.expected_of(name, Shape { capacity: group.capacity(), labels: group.labels.clone() })
    }

    /// Until one of its machines has booted, a group is taken to have every ability that its labels do not rule out.
    pub fn expected_of(&self, group: &GroupId, asked: Shape) -> Shape {
        let sample = self.memory.samples.get(group).filter(|sample| *sample.asked == asked);
        let Shape { capacity, labels } = sample.map_or(&asked, |sample| &sample.found);
        let abilities =
            self.record.abilities.get(group).cloned().unwrap_or_else(|| Ability::labels(Ability::ALL));
        Shape { capacity: *capacity, labels: abilities.overlaid_with(labels) }
    }

    /// A new machine is taken to restore what the group's newest did. A checkpoint that it cannot would otherwise
    /// make one machine after another.
    pub fn expected_offer(&self, group: &GroupId, labels: Labels) -> Offer<'static> {
        let sample = self.memory.samples.get(group);
        let platforms = sample.map_or(Platforms::Unknown, |sample| sample.platforms.clone());
        Offer { labels: Cow::Owned(labels), platforms }
    }

    /// The machine's agent was started with another pool's name, so the machine can be neither used nor removed.
    pub fn other_pool_of(&self, id: &WorkerId) -> Option<PoolId> {
        self.facts.view.pool_of_worker(id).filter(|pool| pool != self.facts.pool)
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
}
