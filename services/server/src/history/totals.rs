//! Sums over the fleet, kept up frame by frame with no pass over all workers.

use std::collections::{HashMap, HashSet};

use sandfleet_events::frame::Frame;
use sandfleet_events::{Event, OperatorChange, Resources, Worker, WorkerId, WorkerState};
use sandfleet_model::View;
use serde::Serialize;
use utoipa::ToSchema;

/// Like `Resources`, and wide enough for a whole fleet. Each sandbox takes one slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ToSchema)]
pub(crate) struct Amounts {
    pub cpu_millis: u64,
    pub memory_mib: u64,
    pub slots: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ToSchema)]
pub(crate) struct Totals {
    /// Those that are ready, and not retired.
    pub workers: u64,
    /// Of those workers.
    pub capacity: Amounts,
    /// Of the sandboxes that are placed.
    pub allocated: Amounts,
    /// Of those, and of the claims that wait.
    pub demand: Amounts,
    /// Claims, and resumed sandboxes, that wait for a worker.
    pub waiting: u64,
    /// Paused sandboxes that are on no worker. They are no part of `demand`.
    pub hibernated: u64,
    /// What checkpoints take in the blob store.
    pub checkpoint_bytes: u64,
}

impl From<Resources> for Amounts {
    fn from(Resources { cpu_millis, memory_mib, slots, .. }: Resources) -> Self {
        Self { cpu_millis: cpu_millis.into(), memory_mib: memory_mib.into(), slots: slots.into() }
    }
}

impl Amounts {
    fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            cpu_millis: each(self.cpu_millis, other.cpu_millis),
            memory_mib: each(self.memory_mib, other.memory_mib),
            slots: each(self.slots, other.slots),
        }
    }
}

impl Totals {
    /// What one worker adds to the sums.
    pub fn of(Worker { status, .. }: &Worker) -> Self {
        let is_in_service = status.ready && status.state != WorkerState::Retired;
        Self {
            workers: is_in_service.into(),
            capacity: if is_in_service { status.capacity.into() } else { Amounts::default() },
            allocated: status.allocated.into(),
            ..Self::default()
        }
    }

    pub fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            workers: each(self.workers, other.workers),
            capacity: self.capacity.combine(other.capacity, each),
            allocated: self.allocated.combine(other.allocated, each),
            demand: self.demand.combine(other.demand, each),
            waiting: each(self.waiting, other.waiting),
            hibernated: each(self.hibernated, other.hibernated),
            checkpoint_bytes: each(self.checkpoint_bytes, other.checkpoint_bytes),
        }
    }

    /// Completes the sums over all of a view's workers.
    pub fn with_demand_of(self, view: &View) -> Self {
        let usage = view.demand();
        let hibernated = view.hibernated_count() as u64;
        let slots = usage.sandboxes.saturating_sub(hibernated);
        Self {
            demand: Amounts { cpu_millis: usage.cpu_millis, memory_mib: usage.memory_mib, slots },
            waiting: slots.saturating_sub(self.allocated.slots),
            hibernated,
            checkpoint_bytes: view.total_checkpoint_bytes(),
            ..self
        }
    }
}

/// The workers that a frame may change.
pub(super) enum Touched {
    These(HashSet<WorkerId>),
    All,
}

impl Touched {
    pub fn by(frame: &Frame) -> Self {
        let mut ids = HashSet::new();
        for event in &frame.events {
            match event {
                Event::Worker(event) => drop(ids.insert(event.worker.clone())),
                Event::Sandbox(event) => ids.extend(event.worker.clone()),
                Event::Operator(event) if matches!(event.change, OperatorChange::Restored { .. }) => {
                    return Self::All;
                }
                Event::Operator(_) | Event::Pool(_) | Event::Region(_) => {}
            }
        }
        Self::These(ids)
    }
}

#[derive(Default)]
pub(super) struct Tally {
    shares: HashMap<WorkerId, Totals>,
    sum: Totals,
}

impl Tally {
    pub fn of(view: &View) -> Self {
        let mut tally = Self::default();
        view.workers().for_each(|worker| tally.add(worker));
        tally
    }

    pub fn update(&mut self, view: &View, touched: Touched) {
        let Touched::These(ids) = touched else { return *self = Self::of(view) };
        for id in ids {
            self.sum = self.sum.combine(self.shares.remove(&id).unwrap_or_default(), u64::saturating_sub);
            if let Ok(worker) = view.worker(&id) {
                self.add(worker);
            }
        }
    }

    fn add(&mut self, worker: Worker) {
        let share = Totals::of(&worker);
        self.sum = self.sum.combine(share, u64::saturating_add);
        self.shares.insert(worker.id, share);
    }

    /// In service or not.
    pub fn workers(&self) -> u64 {
        self.shares.len() as u64
    }

    pub fn totals(&self, view: &View) -> Totals {
        self.sum.with_demand_of(view)
    }
}
