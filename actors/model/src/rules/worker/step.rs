//! One decision of a Worker. The rules in this folder are methods of [`Step`], and need no runtime.

use sandfleet_events::agent::Order;
use sandfleet_events::{Reason, SandboxUid, Timestamp, WorkerChange, WorkerEvent};

use super::memory::Memory;
use crate::records::worker::{Allocation, WorkerRecord};
use crate::rules::commands::actors::{PlannerCommand, SandboxCommand};
use crate::rules::commands::batch::{Addressee, Batch};
use crate::rules::commands::notices::Availability;
use crate::rules::commands::output::WorkerTell;
use crate::settings::Settings;

pub(super) struct Step<'a> {
    pub worker: &'a mut WorkerRecord,
    pub memory: &'a mut Memory,
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub batch: Batch,
    pub tells: Vec<WorkerTell>,
    pub owes_warm_order: bool,
    pub has_availability_changed: bool,
}

impl<'a> Step<'a> {
    pub fn new(
        worker: &'a mut WorkerRecord,
        memory: &'a mut Memory,
        settings: &'a Settings,
        now: Timestamp,
    ) -> Self {
        Self {
            worker,
            memory,
            settings,
            now,
            batch: Batch::default(),
            tells: Vec::new(),
            owes_warm_order: false,
            has_availability_changed: false,
        }
    }

    pub fn is_after_restore(&self) -> bool {
        self.worker.is_unverified || self.settings.is_after_restore(self.now)
    }

    pub fn record(&mut self, change: WorkerChange) {
        let is_of_warm_shares = matches!(change, WorkerChange::WarmShared { .. });
        let is_of_stops_alone =
            matches!(change, WorkerChange::StopsSettled { .. }) && self.worker.spared.is_empty();
        self.has_availability_changed |= !is_of_warm_shares && !is_of_stops_alone;
        self.worker.apply(&change);
        let WorkerRecord { id, uid, pool, .. } = &*self.worker;
        self.batch.record(WorkerEvent {
            worker: id.clone(),
            uid: *uid,
            pool: pool.clone(),
            asked_by: None,
            change,
        });
    }

    pub fn order(&mut self, order: Order) {
        if let Some(agent) = &self.worker.agent {
            let to = Addressee {
                worker: self.worker.id.clone(),
                instance: agent.instance.clone(),
                encoding: agent.encoding,
            };
            self.batch.order(to, order);
        }
    }

    pub fn tell_planner(&mut self, command: PlannerCommand) {
        self.tells.push(WorkerTell::Planner(command));
    }

    pub fn note_dropped(&mut self, kind: &'static str, why: impl std::fmt::Display) {
        self.tells.push(WorkerTell::Dropped(kind, format!("worker {}: {why}", self.worker.id)));
    }

    /// Tells each sandbox that `must_go` picks to go, unless it has been told.
    pub fn evict(&mut self, reason: Reason, must_go: impl Fn(SandboxUid, &Allocation) -> bool) {
        if self.memory.evicting.len() == self.worker.bindings.len() {
            return;
        }
        for (&uid, allocation) in &self.worker.bindings {
            if must_go(uid, allocation) && self.memory.evicting.insert(uid) {
                self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Evict(reason)));
            }
        }
    }

    pub fn tell_planner_if_changed(&mut self) {
        if std::mem::take(&mut self.has_availability_changed) {
            self.tell_planner(PlannerCommand::Update(self.worker.uid, Availability::of(self.worker)));
        }
    }
}
