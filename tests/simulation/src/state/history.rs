//! What the log has said so far, in a fold that shares nothing with the actors'.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{Order, Target};
use sandfleet_events::{
    Checkpoint, Epoch, Event, OperatorChange, PartId, PoolChange, RegionChange, SandboxChange, SandboxEvent,
    Template, TemplateKey, TenantId, Timestamp, TokenId, Uid, WorkerChange, WorkerEvent, WorkerId,
    WorkerState,
};
use sandfleet_model::{State, View};

use super::life::{Life, Saving};

#[derive(Default)]
pub struct History {
    pub term: u64,
    pub sandboxes: BTreeMap<Uid, Life>,
    pub workers: BTreeMap<WorkerId, Career>,
    /// Those that have a checkpoint.
    pub templates: BTreeMap<TemplateKey, Arc<Checkpoint>>,
    pub asked_for: BTreeSet<WorkerId>,
    pub scaled_in: BTreeSet<WorkerId>,
    pub strays: BTreeSet<Uid>,
    /// In any log.
    pub revoked: BTreeSet<TokenId>,
    pub tokens_ever: u64,
    pub deleted_since_loss: BTreeSet<TenantId>,
    /// The last time at which a lease might not have been renewable.
    pub troubled_at: Timestamp,
    /// The longest that the order of each version took to arrive.
    pub order_delays: BTreeMap<(Uid, u64), Duration>,
    /// The versions that have been ordered. Only a plant keeps it.
    pub ordered: BTreeSet<(Uid, u64)>,
}

/// All the records of one worker id.
#[derive(Default)]
pub struct Career {
    pub records: BTreeSet<Uid>,
    pub highest_epoch: Epoch,
    pub highest_warm_version: u64,
    pub is_registered: bool,
    pub is_lost: bool,
    pub is_retired: bool,
    pub is_unverified: bool,
}

impl History {
    pub fn apply(&mut self, event: &Event, now: Timestamp) {
        match event {
            &Event::Region(RegionChange::LeaderElected { term, .. }) => self.term = term,
            &Event::Region(RegionChange::EndedSandboxesDropped { ended_before }) => {
                let dropped = self
                    .sandboxes
                    .values_mut()
                    .filter(|life| life.ended_at.is_some_and(|at| at < ended_before));
                dropped.for_each(|life| life.holds_its_id = false);
            }
            Event::Pool(event) => match &event.change {
                PoolChange::ScaledOut { machines, .. } => self.asked_for.extend(machines.iter().cloned()),
                PoolChange::ScaledIn { machine, .. } => drop(self.scaled_in.insert(machine.clone())),
                _ => {}
            },
            Event::Operator(event) => match &event.change {
                OperatorChange::TokenRevoked { token } => drop(self.revoked.insert(token.clone())),
                OperatorChange::TemplateSaved { template } => self.save_template(template),
                OperatorChange::TemplateDeleted { template } => drop(self.templates.remove(template)),
                OperatorChange::TenantDeleted { tenant } => {
                    self.deleted_since_loss.insert(tenant.clone());
                }
                _ => {}
            },
            Event::Worker(event) => self.apply_worker(event),
            Event::Sandbox(event) => self.apply_sandbox(event, now),
            _ => {}
        }
    }

    pub fn lose_the_log(&mut self) {
        self.term = 0;
        self.deleted_since_loss.clear();
        self.workers.values_mut().for_each(|career| career.is_registered = false);
        self.templates.clear();
        self.sandboxes.values_mut().for_each(Life::lose_the_log);
    }

    /// Goes on from what a restore has put in place.
    pub fn take_restored(&mut self, state: &State, view: &View) {
        let unverified = view.held().awaited_workers;
        state.templates.iter().for_each(|template| self.save_template(template));
        self.workers.values_mut().for_each(|career| career.is_registered = false);
        for worker in &state.workers {
            let career = self.workers.entry(worker.id.clone()).or_default();
            career.is_registered = true;
            career.is_lost = worker.status.lost;
            career.is_retired = worker.status.state == WorkerState::Retired;
            career.is_unverified = unverified.contains(&worker.id);
        }
        for (uid, life) in self.sandboxes.iter_mut().filter(|(_, life)| life.is_of_lost_log) {
            let Some(sandbox) = state.sandboxes.iter().find(|sandbox| sandbox.uid == *uid) else {
                life.is_forgotten |= life.ended_at.is_none();
                continue;
            };
            life.key.id = sandbox.id.clone();
            if life.is_forgotten || life.ended_at.is_some() || life.worker != sandbox.status.worker {
                life.begin_again(sandbox.version);
                life.worker = sandbox.status.worker.clone();
                life.stranded_on.take_if(|worker| Some(&*worker) == life.worker.as_ref());
                let record = view.sandbox_by_uid((*uid).into());
                life.saving = record.map(|record| Saving::of(&record)).unwrap_or_default();
                life.epoch = sandbox.status.epoch.unwrap_or_default();
                life.leases = life
                    .granted
                    .iter()
                    .copied()
                    .filter(|&(version, deadline)| {
                        version <= sandbox.version && Some(deadline) == sandbox.status.deadline
                    })
                    .collect();
            }
        }
    }

    pub fn has_granted(&self, uid: Uid, version: u64, deadline: Timestamp) -> bool {
        self.sandboxes.get(&uid).is_some_and(|life| life.granted.contains(&(version, deadline)))
    }

    fn apply_worker(&mut self, event: &WorkerEvent) {
        let career = self.workers.entry(event.worker.clone()).or_default();
        match event.change {
            WorkerChange::Registered { epoch, .. } => {
                career.records.insert(event.uid.plain());
                career.highest_epoch = career.highest_epoch.max(epoch);
                career.is_registered = true;
                career.is_lost = false;
                career.is_retired = false;
                career.is_unverified = false;
            }
            WorkerChange::EpochRaised { epoch } => career.highest_epoch = career.highest_epoch.max(epoch),
            WorkerChange::WarmShared { version, .. } => {
                career.highest_warm_version = career.highest_warm_version.max(version)
            }
            WorkerChange::Unverified {} => career.is_unverified = true,
            WorkerChange::Verified {} => career.is_unverified = false,
            WorkerChange::Lost {} => career.is_lost = true,
            WorkerChange::Ready {} => career.is_lost = false,
            WorkerChange::Retired {} => career.is_retired = true,
            WorkerChange::Cordoned { .. } | WorkerChange::Uncordoned { .. } => career.is_retired = false,
            WorkerChange::Deleted {} => career.is_registered = false,
            WorkerChange::StrayFound { ref stray, .. } => drop(self.strays.insert(stray.uid)),
            _ => {}
        }
    }

    fn apply_sandbox(&mut self, event: &SandboxEvent, now: Timestamp) {
        if let SandboxChange::Claimed { spec, .. } = &event.change {
            self.sandboxes.entry(event.uid.plain()).or_insert_with(|| Life::claimed(event.key(), spec));
        }
        self.sandboxes.entry(event.uid.plain()).and_modify(|life| life.apply(event, now));
    }

    fn save_template(&mut self, template: &Template) {
        self.templates.remove(&template.key());
        self.templates.extend(template.checkpoint.clone().map(|checkpoint| (template.key(), checkpoint)));
    }

    /// Those of the checkpoints that sandboxes and templates have.
    pub fn named_parts(&self) -> impl Iterator<Item = PartId> {
        let of_templates =
            self.templates.values().flat_map(|checkpoint| &checkpoint.parts).map(|part| part.id);
        self.sandboxes.values().flat_map(|life| life.saving.parts()).chain(of_templates)
    }

    pub fn is_bound_to(&self, uid: Uid, worker: &WorkerId) -> bool {
        self.sandboxes.get(&uid).is_some_and(|life| life.worker.as_ref() == Some(worker))
    }
}

pub fn target_of(order: &Order) -> Option<&Target> {
    match order {
        Order::Start { target, .. }
        | Order::Save { target, .. }
        | Order::Restore { target, .. }
        | Order::Renew(target)
        | Order::Pause(target)
        | Order::Resume(target)
        | Order::Stop(target) => Some(target),
        _ => None,
    }
}
