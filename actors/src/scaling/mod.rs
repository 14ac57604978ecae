//! How a Planner sizes its pool. Each plan is one `round`, which follows from the state and the time.
//!
//! A round brings the machines' records up to date (`bookkeeping`), sees what each machine is (`survey`),
//! replaces those that must go (`replacement`), finds room for what is wanted (`allotment`, `growth`), and
//! lets the rest go (`removal`). Only a Worker or the Region records a `scale_in`.

mod allotment;
mod bookkeeping;
mod expanders;
mod growth;
mod headroom;
mod load;
mod packing;
mod removal;
mod replacement;
mod report;
mod round;
mod state;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use sandfleet_events::executor::{Inventory, STALE_AFTER};
use sandfleet_events::{ApiError, GroupId, Plan, PoolChange, PoolId, PoolSettings, Timestamp, Uid, WorkerId};

pub use expanders::{Expansion, RemoteExpander};
pub(crate) use load::Load;
pub use packing::Want;
use round::{Memory, Round};
pub(crate) use state::PoolRecord;

use crate::planner::{Members, Queue, WarmPools};
use crate::worker::Directive;
use crate::{Settings, View};

/// How long news is gathered before it is planned for, so that a burst makes few decisions.
const GATHER: Duration = Duration::from_millis(250);
/// A new leader first reads the stored heartbeats and inventories.
const FIRST_PLAN: Duration = Duration::from_secs(1);
/// With no news, a plan this young is shown again.
const RECENT: Duration = Duration::from_millis(250);

/// An inventory, as its stream has it.
pub struct Reported {
    pub inventory: Inventory,
    /// Its place in the stream. It may arrive twice, and after a later one.
    pub sequence: u64,
    pub at: Timestamp,
}

/// What a round goes by.
pub(crate) struct Facts<'a> {
    pub pool: &'a PoolId,
    pub settings: &'a PoolSettings,
    pub now: Timestamp,
    pub members: &'a Members,
    pub queue: &'a Queue,
    pub warm: &'a WarmPools,
    pub suspects_network: bool,
    /// Placement is paused, so no machine is added or removed.
    pub is_paused: bool,
    /// Tells which ids belong to other pools.
    pub view: &'a View,
}

/// What a round comes to.
pub(crate) struct Outcome {
    pub plan: Arc<Plan>,
    /// To be recorded.
    pub changes: Vec<PoolChange>,
    /// The workers that placement should turn to last.
    pub outdated: BTreeSet<Uid>,
    /// The workers that warm sandboxes should leave, where they can.
    pub unneeded: BTreeSet<Uid>,
    pub steps: Steps,
}

/// What is to be done once a round's events are with the Journal.
#[derive(Default)]
pub(crate) struct Steps {
    pub directives: Vec<(Uid, Directive)>,
    /// Machines without a worker that are to be scaled in, each with the reason.
    pub unregistered: Vec<(WorkerId, String)>,
    /// For the remote expander.
    pub question: Option<Vec<Expansion>>,
}

pub(crate) struct Scaler {
    record: PoolRecord,
    memory: Memory,
    next_plan: Timestamp,
    last_plan: Option<Arc<Plan>>,
    has_news: bool,
}

impl Scaler {
    pub fn new(record: PoolRecord, random: StdRng, term_began: Timestamp) -> Self {
        let memory = Memory::new(random, term_began);
        Self { record, memory, next_plan: term_began + FIRST_PLAN, last_plan: None, has_news: false }
    }

    /// None if there is nothing to plan for.
    pub fn next_plan(&self, settings: &PoolSettings) -> Option<Timestamp> {
        let is_idle =
            settings.groups.is_empty() && self.record.machines.is_empty() && self.memory.listing.is_none();
        (!is_idle).then_some(self.next_plan)
    }

    pub fn plan_soon(&mut self, now: Timestamp) {
        self.has_news = true;
        self.next_plan = self.next_plan.min((now + GATHER).max(self.memory.term_began + FIRST_PLAN));
    }

    pub fn recent_plan(&self, now: Timestamp) -> Option<Arc<Plan>> {
        self.last_plan.clone().filter(|plan| !self.has_news && now < plan.at + RECENT)
    }

    pub fn plan(&mut self, facts: &Facts<'_>) -> Outcome {
        let outcome = Round::new(facts, &mut self.record, &mut self.memory).run();
        let said = self.last_plan.as_ref().map_or(&[][..], |plan| &plan.warnings);
        for warning in outcome.plan.warnings.iter().filter(|warning| !said.contains(warning)) {
            tracing::warn!(pool = %facts.pool, "{warning}");
        }
        (self.next_plan, self.has_news) = (facts.now + facts.settings.plan_interval, false);
        self.last_plan = Some(Arc::clone(&outcome.plan));
        outcome
    }

    /// A claim has raised the pool's load.
    pub fn note_claim(&mut self, before: Load, after: Load) {
        self.memory.demand.note_claim(after - before, after);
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
        self.memory.listing = Some(bookkeeping::Listing { machines, sequence, at });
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

    /// Folds a change that another actor has recorded.
    pub fn follow(&mut self, change: &PoolChange, now: Timestamp) {
        self.record.apply(change);
        self.memory.waited_for_since.extend(change.machines().iter().map(|id| (id.clone(), now)));
    }
}
