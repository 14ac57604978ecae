//! Keeps a pool's machines, and says when to plan for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use sandfleet_events::executor::STALE_AFTER;
use sandfleet_events::{
    ApiError, GroupId, MoveReason, Plan, PoolChange, PoolId, PoolSettings, Resources, Timestamp, WorkerUid,
};

use super::facts::Facts;
use super::machine::Need;
use super::memory::{Listing, Memory};
use super::round::{Round, Steps};
use crate::records::pool::PoolRecord;
use crate::rules::commands::notices::{Directive, Retirement};
use crate::rules::commands::requests::Reported;
use crate::settings::Settings;

/// How long changes gather before they are planned for, so that a burst makes few decisions.
const GATHER: Duration = Duration::from_millis(250);
/// A new leader first reads the stored heartbeats and inventories.
const FIRST_PLAN: Duration = Duration::from_secs(1);
/// With no changes, a plan this young is shown again.
const RECENT: Duration = Duration::from_millis(250);

/// What a round comes to.
pub(crate) struct Outcome {
    pub plan: Arc<Plan>,
    /// To be recorded.
    pub changes: Vec<PoolChange>,
    /// The workers that placement should turn to last.
    pub outdated: BTreeSet<WorkerUid>,
    /// The workers that warm sandboxes should leave, where they can.
    pub unneeded: BTreeSet<WorkerUid>,
    /// The cordoned workers whose sandboxes are to move.
    pub emptying: BTreeMap<WorkerUid, MoveReason>,
    pub steps: Steps,
}

pub(crate) struct Scaler {
    record: PoolRecord,
    memory: Memory,
    next_plan: Timestamp,
    last_plan: Option<Arc<Plan>>,
    has_changes: bool,
}

impl Scaler {
    pub fn new(record: PoolRecord, random: StdRng, term_began: Timestamp) -> Self {
        let memory = Memory::new(random, term_began);
        Self { record, memory, next_plan: term_began + FIRST_PLAN, last_plan: None, has_changes: false }
    }

    /// None if there is nothing to plan for.
    pub fn next_plan(&self, settings: &PoolSettings) -> Option<Timestamp> {
        let is_idle =
            settings.groups.is_empty() && self.record.machines.is_empty() && self.memory.listing.is_none();
        (!is_idle).then_some(self.next_plan)
    }

    pub fn plan_soon(&mut self, now: Timestamp) {
        self.has_changes = true;
        self.next_plan = self.next_plan.min((now + GATHER).max(self.memory.term_began + FIRST_PLAN));
    }

    pub fn recent_plan(&self, now: Timestamp) -> Option<Arc<Plan>> {
        self.last_plan.clone().filter(|plan| !self.has_changes && now < plan.at + RECENT)
    }

    pub fn plan(&mut self, facts: &Facts<'_>) -> Outcome {
        let outcome = Round::new(facts, &mut self.record, &mut self.memory).run();
        let said = self.last_plan.as_ref().map_or(&[][..], |plan| &plan.warnings);
        for warning in outcome.plan.warnings.iter().filter(|warning| !said.contains(warning)) {
            tracing::warn!(pool = %facts.pool, "{warning}");
        }
        self.next_plan = facts.now + facts.settings.plan_interval;
        self.has_changes = false;
        self.last_plan = Some(Arc::clone(&outcome.plan));
        outcome
    }

    /// A claim or a resume has raised the pool's load.
    pub fn note_claim(&mut self, size: Resources, settings: &PoolSettings, now: Timestamp) {
        self.memory.demand.note_claim(size, settings);
        if self.memory.demand.is_pressing(size, settings) {
            self.plan_soon(now);
        }
    }

    pub fn take_inventory(&mut self, Reported { inventory, sequence, at }: Reported, now: Timestamp) {
        let before = self.memory.listing.as_ref();
        if before.is_some_and(|before| before.sequence >= sequence) {
            return;
        }
        let machines: BTreeMap<_, _> =
            inventory.machines.into_iter().map(|machine| (machine.id.clone(), machine)).collect();
        if before.is_none_or(|before| before.machines != machines || before.at + STALE_AFTER <= now) {
            self.plan_soon(now);
        }
        self.memory.listing = Some(Listing { machines, sequence, at });
    }

    pub fn take_advice(&mut self, pool: &PoolId, answer: Result<Vec<GroupId>, String>) {
        self.memory.advice.take(pool, answer);
    }

    pub fn start_roll(&mut self, pool: &PoolId, settings: &Settings) -> Result<PoolChange, ApiError> {
        if settings.pool(pool).groups.is_empty() {
            return Err(ApiError::conflict(format!(
                "pool {pool} has no groups, so its machines cannot be replaced: give it a group first"
            )));
        }
        self.record.apply(&PoolChange::RollStarted {});
        Ok(PoolChange::RollStarted {})
    }

    /// The `scale_in`, unless the machine has had one or is gone. A later plan repeats what is not recorded now.
    pub fn scale_in(
        &mut self,
        Retirement { machine, uid, reason }: Retirement,
        now: Timestamp,
    ) -> Option<PoolChange> {
        self.record.machines.get(&machine).filter(|machine| machine.removal.is_none())?;
        self.memory.waited_for_since.insert(machine.clone(), now);
        let change = PoolChange::ScaledIn { machine, uid, reason };
        self.record.apply(&change);
        Some(change)
    }
}

impl Round<'_> {
    fn run(mut self) -> Outcome {
        self.update_machines();
        self.survey();
        if self.facts.settings.groups.is_empty() {
            self.lift_own_cordons();
        } else if !self.facts.is_paused {
            self.remove_the_dead();
            self.replace();
            self.size_headroom();
            self.follow_consolidations();
            let mut bins = self.allot();
            self.consolidate(&mut bins);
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
        let emptying = self.machines.iter();
        let emptying =
            emptying.filter_map(|machine| Some((machine.worker?.uid, machine.move_reason()?))).collect();
        Outcome {
            plan: Arc::new(self.report()),
            changes: self.changes,
            outdated,
            unneeded,
            emptying,
            steps: self.steps,
        }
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
        let headroom = self.memory.demand.size(self.facts, self.record.boot_time());
        if !self.facts.suspects_network {
            self.headroom = headroom;
        }
    }
}
