//! The simulated agent of one machine.
//!
//! A save takes all the time of a move, and a restore none. So the sandbox holds room on both workers throughout.

use std::collections::HashMap;
use std::sync::Arc;

use sandfleet_events::agent::{Heartbeat, Order, Report, ReportedState, SaveOrder, SaveOutcome, Target};
use sandfleet_events::{Checkpoint, Creation, Digest, Platform, PoolId, Saved, Saves, Timestamp, Uid};
use sandfleet_model::move_time;

pub(crate) struct Agent {
    pub heartbeat: Heartbeat,
    memory_mib: HashMap<Uid, u32>,
    saves: HashMap<Uid, Save>,
}

struct Save {
    /// That of the latest order.
    target: Target,
    order: Arc<SaveOrder>,
    done_at: Timestamp,
}

/// What comes of some orders.
#[derive(Default)]
pub(crate) struct Answer {
    pub reports: Vec<Report>,
    /// The saves that have begun, each with the time at which it is done.
    pub saves: Vec<(Uid, Timestamp)>,
    /// The sandboxes that have moved here.
    pub arrivals: Vec<Uid>,
}

fn platform() -> Platform {
    Platform {
        driver: None,
        format: "simulated".to_owned(),
        version: 1,
        cpu_features: Vec::new(),
        host: None,
        guest: None,
    }
}

fn report(target: Target, state: ReportedState) -> Report {
    let mut report = Report::new(target.id, target.uid, target.version, state);
    report.saves = (state != ReportedState::Exited).then_some(Saves { keeps: Saved::Memory, driver: None });
    report
}

impl Agent {
    pub fn new(Creation { id, group, capacity, labels, .. }: Creation, pool: PoolId) -> Self {
        let instance = "simulated".parse().expect("the word is an id");
        let mut heartbeat = Heartbeat::new(id, instance, 1.into(), capacity);
        heartbeat.pool = pool;
        heartbeat.labels = labels;
        heartbeat.group = Some(group);
        heartbeat.platforms = Some([platform()].into());
        Self { heartbeat, memory_mib: HashMap::new(), saves: HashMap::new() }
    }

    pub fn follow(&mut self, orders: Vec<Order>, now: Timestamp) -> Answer {
        let mut answer = Answer::default();
        for order in orders {
            let (target, state) = match order {
                Order::Start { target, spec, .. } => {
                    self.memory_mib.insert(target.uid, spec.memory_mib);
                    (target, ReportedState::Running)
                }
                Order::Restore { target, spec, .. } => {
                    let is_new = self.memory_mib.insert(target.uid, spec.memory_mib).is_none();
                    answer.arrivals.extend(is_new.then_some(target.uid));
                    (target, ReportedState::Paused)
                }
                Order::Save { target, save } => {
                    self.save(target, save, now, &mut answer);
                    continue;
                }
                Order::Renew(target) | Order::Resume(target) => (target, ReportedState::Running),
                Order::Pause(target) => (target, ReportedState::Paused),
                Order::Stop(target) => {
                    self.memory_mib.remove(&target.uid);
                    (target, ReportedState::Exited)
                }
                _ => continue,
            };
            self.saves.remove(&target.uid);
            answer.reports.push(report(target, state));
        }
        answer
    }

    fn save(&mut self, target: Target, order: Arc<SaveOrder>, now: Timestamp, answer: &mut Answer) {
        let uid = target.uid;
        let begun = self.saves.get(&uid).filter(|save| save.order.id == order.id).map(|save| save.done_at);
        let done_at =
            begun.unwrap_or_else(|| now + move_time(self.memory_mib.get(&uid).copied().unwrap_or(0)));
        answer.saves.extend(begun.is_none().then_some((uid, done_at)));
        self.saves.insert(uid, Save { target, order, done_at });
        answer.reports.extend(self.report_on_save(uid, now));
    }

    /// None if a later order has cancelled the save.
    pub fn report_on_save(&self, uid: Uid, now: Timestamp) -> Option<Report> {
        let Save { target, order, done_at } = self.saves.get(&uid)?;
        let checkpoint = || Checkpoint {
            id: order.id,
            manifest: Digest::default(),
            key: order.key.source,
            parts: Vec::new(),
            worker: self.heartbeat.worker.clone(),
            memory: (order.keeps == Saved::Memory).then(|| Arc::new(platform())),
        };
        let mut report = report(target.clone(), ReportedState::Paused);
        report.save = (*done_at <= now).then(|| Box::new(SaveOutcome::Stored(Arc::new(checkpoint()))));
        Some(report)
    }
}
