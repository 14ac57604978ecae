//! Tests of a Worker's rules read: given this worker, when that happens, then these events.

use sandfleet_events::agent::Order;
use sandfleet_events::{
    Encoding, Event, Labels, Reason, SandboxChange, SandboxUid, WorkerChange, WorkerEvent, WorkerUid,
};
use serde_json::{Value, json};

use super::memory::Memory;
use super::step::Step;
use crate::records::sandbox::{SandboxRecord, ending};
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::{SandboxCommand, WorkerCommand};
use crate::rules::commands::batch::Effect;
use crate::rules::commands::output::WorkerTell;
use crate::settings::Settings;
use crate::testing::{at, claim, heartbeat};

pub(super) struct Given {
    pub worker: WorkerRecord,
    memory: Memory,
    sandboxes: Vec<SandboxRecord>,
    /// The orders of the last step.
    pub orders: Vec<Order>,
    pub evictions: Vec<(SandboxUid, Reason)>,
}

impl Given {
    /// Worker `w1` in epoch 1, heard at second 0.
    pub fn ready_worker() -> Self {
        let change = WorkerChange::Registered { epoch: 1.into(), labels: Labels::default() };
        let event = WorkerEvent {
            worker: "w1".parse().unwrap(),
            uid: WorkerUid::new(1),
            pool: Default::default(),
            asked_by: None,
            change,
        };
        let worker = WorkerRecord::registered(&event).unwrap();
        let mut given =
            Self { worker, memory: Memory::new(at(0)), sandboxes: vec![], orders: vec![], evictions: vec![] };
        given.when(0, |step| step.hear(heartbeat(json!({})), Encoding::Json, at(0)));
        given
    }

    pub fn after(mut self, change: &WorkerChange) -> Self {
        self.worker.apply(change);
        self
    }

    /// Runs a rule at second `now`, and names the events that it records.
    pub fn when(&mut self, now: u64, rule: impl FnOnce(&mut Step<'_>)) -> Vec<&'static str> {
        let settings = Settings::default();
        let mut step = Step::new(&mut self.worker, &mut self.memory, &settings, at(now));
        rule(&mut step);
        step.settle();
        for tell in step.tells {
            match tell {
                WorkerTell::Spawn(sandbox) => self.sandboxes.push(*sandbox),
                WorkerTell::Sandbox(uid, SandboxCommand::Evict(reason)) => self.evictions.push((uid, reason)),
                WorkerTell::Sandbox(uid, SandboxCommand::Drain(Some(drain)))
                    if drain.deadline == Some(at(now)) =>
                {
                    self.evictions.push((uid, Reason::Drained));
                }
                _ => {}
            }
        }
        self.orders.clear();
        for effect in step.batch.effects {
            if let Effect::Order(_, order) = effect {
                self.orders.push(order);
            }
        }
        step.batch.events.iter().map(Event::kind).collect()
    }

    pub fn bind(&mut self, body: Value) -> Vec<&'static str> {
        let claim = claim(self.sandboxes.len() as u64 + 100, body);
        self.when(0, |step| step.bind(Box::new(claim)))
    }

    /// Binds a sandbox, and has it report that it runs.
    pub fn start(&mut self) -> SandboxUid {
        self.bind(json!({}));
        let uid = self.sandboxes.last().unwrap().uid;
        self.sandbox_records(uid, SandboxChange::Started { confirmed: 2, deadline: None, saves: None });
        uid
    }

    pub fn obey_evictions(&mut self) -> Vec<&'static str> {
        let evictions = std::mem::take(&mut self.evictions);
        evictions
            .into_iter()
            .flat_map(|(uid, reason)| self.sandbox_records(uid, ending(reason, at(1)).into()))
            .collect()
    }

    fn sandbox_records(&mut self, uid: SandboxUid, change: SandboxChange) -> Vec<&'static str> {
        let event =
            Box::new(self.sandboxes.iter_mut().find(|sandbox| sandbox.uid == uid).unwrap().record(change));
        self.when(1, |step| step.decide(WorkerCommand::Changed { event, requeued: None }))
    }
}
