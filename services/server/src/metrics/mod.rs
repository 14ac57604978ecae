//! Counters and histograms. Each thing is counted by one server, so their sum over a region's servers is the region's.

mod counters;
mod saving;

use std::sync::LazyLock;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, Registry, histogram_opts};
use sandfleet_events::{
    ApiError, Event, OperatorChange, PoolChange, Reason, RegionChange, SandboxChange, SandboxState,
    Timestamp, Wait, WorkerChange,
};
use strum::VariantNames;

use crate::lane::Lane;
use counters::counters;
use saving::Saving;

const QUICK: [f64; 16] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];
const SLOW: [f64; 11] = [0.01, 0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 900.0];
const OUTCOMES: [&str; 6] = ["accepted", "spilled", "no_capacity", "overloaded", "unavailable", "refused"];

pub(crate) static ACTIVITY: LazyLock<Activity> =
    LazyLock::new(|| Activity::new().expect("the names are well-formed"));

pub(crate) struct Activity {
    claims: IntCounterVec,
    claim_duration: HistogramVec,
    placement_wait: Histogram,
    commit_duration: Histogram,
    committed_bytes: IntCounter,
    events: IntCounter,
    crashed: IntCounterVec,
    ended: IntCounterVec,
    machines: IntCounterVec,
    workers_lost: IntCounter,
    refusals: IntCounterVec,
    evicted_connections: IntCounter,
    saving: Saving,
}

fn reasons(state: SandboxState) -> impl Iterator<Item = &'static str> {
    Reason::VARIANTS
        .iter()
        .copied()
        .filter(move |name| name.parse().is_ok_and(|reason: Reason| reason.state() == state))
}

impl Activity {
    fn new() -> prometheus::Result<Self> {
        let claim_duration = HistogramVec::new(
            histogram_opts!(
                "sandfleet_claim_duration_seconds",
                "From an accepted claim to its answer, by what it waited for.",
                QUICK.into()
            ),
            &["wait"],
        )?;
        Wait::VARIANTS.iter().for_each(|wait| drop(claim_duration.with_label_values(&[wait])));
        Ok(Self {
            claims: counters("sandfleet_claims_total", "Claims that were answered.", "outcome", OUTCOMES)?,
            claim_duration,
            placement_wait: Histogram::with_opts(histogram_opts!(
                "sandfleet_placement_wait_seconds",
                "From a claim to its binding.",
                SLOW.into()
            ))?,
            commit_duration: Histogram::with_opts(histogram_opts!(
                "sandfleet_commit_duration_seconds",
                "How long NATS took to store a frame.",
                QUICK.into()
            ))?,
            committed_bytes: IntCounter::new(
                "sandfleet_committed_bytes_total",
                "What was added to the log.",
            )?,
            events: IntCounter::new("sandfleet_events_total", "Events that were committed.")?,
            crashed: counters(
                "sandfleet_sandboxes_crashed_total",
                "Sandboxes that crashed.",
                "reason",
                reasons(SandboxState::Crashed),
            )?,
            ended: counters(
                "sandfleet_sandboxes_ended_total",
                "Sandboxes that ended.",
                "reason",
                reasons(SandboxState::Ended),
            )?,
            machines: counters(
                "sandfleet_scaled_machines_total",
                "Machines that the planners decided to add or remove.",
                "direction",
                ["out", "in"],
            )?,
            workers_lost: IntCounter::new(
                "sandfleet_workers_lost_total",
                "Workers that were declared lost.",
            )?,
            refusals: counters(
                "sandfleet_requests_refused_total",
                "Requests that were over their party's share or their tenant's limits.",
                "lane",
                Lane::VARIANTS.iter().copied(),
            )?,
            evicted_connections: IntCounter::new(
                "sandfleet_connections_evicted_total",
                "HTTP connections that were closed to make room for others.",
            )?,
            saving: Saving::new()?,
        })
    }

    pub fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        let all: [Box<dyn Collector>; _] = [
            Box::new(self.claims.clone()),
            Box::new(self.claim_duration.clone()),
            Box::new(self.placement_wait.clone()),
            Box::new(self.commit_duration.clone()),
            Box::new(self.committed_bytes.clone()),
            Box::new(self.events.clone()),
            Box::new(self.crashed.clone()),
            Box::new(self.ended.clone()),
            Box::new(self.machines.clone()),
            Box::new(self.workers_lost.clone()),
            Box::new(self.refusals.clone()),
            Box::new(self.evicted_connections.clone()),
        ];
        all.into_iter().try_for_each(|collector| registry.register(collector))?;
        self.saving.register(registry)
    }

    pub fn note_claim(&self, wait: Wait, refusal: Option<&ApiError>, took: Duration) {
        use sandfleet_events::ErrorCode::{Declined, NoCapacity, NoLeader, Overloaded, Spilled, Unavailable};
        let outcome = match refusal.map(|error| error.code) {
            None => "accepted",
            Some(Spilled | Declined) => "spilled",
            Some(NoCapacity) => "no_capacity",
            Some(Overloaded) => "overloaded",
            Some(NoLeader | Unavailable) => "unavailable",
            Some(_) => "refused",
        };
        self.claims.with_label_values(&[outcome]).inc();
        if refusal.is_none() {
            self.claim_duration.with_label_values(&[<&str>::from(wait)]).observe(took.as_secs_f64());
        }
    }

    pub fn note_refusal(&self, lane: &str) {
        self.refusals.with_label_values(&[lane]).inc();
    }

    pub fn note_evicted_connection(&self) {
        self.evicted_connections.inc();
    }

    pub fn note_commit(&self, bytes: usize, took: Duration) {
        self.commit_duration.observe(took.as_secs_f64());
        self.committed_bytes.inc_by(bytes as u64);
    }

    /// `claimed_at` is given for an event about a sandbox.
    pub fn note_event(&self, event: &Event, at: Timestamp, claimed_at: Option<Timestamp>) {
        self.events.inc();
        match event {
            Event::Sandbox(event) => {
                self.note_sandbox_change(&event.change, claimed_at);
                self.saving.note(event, at);
            }
            Event::Pool(event) => self.note_pool_change(&event.change),
            Event::Worker(event) => {
                if matches!(event.change, WorkerChange::Lost {}) {
                    self.workers_lost.inc();
                }
            }
            Event::Region(change) => {
                if matches!(change, RegionChange::LeaderElected { .. }) {
                    self.saving.forget_underway();
                }
            }
            Event::Operator(event) => {
                if matches!(event.change, OperatorChange::Restored { .. }) {
                    self.saving.forget_underway();
                }
            }
        }
    }

    fn note_sandbox_change(&self, change: &SandboxChange, claimed_at: Option<Timestamp>) {
        match change {
            SandboxChange::Bound { bound_at, is_restore, .. } => {
                if let Some(claimed_at) = claimed_at.filter(|_| !is_restore) {
                    self.placement_wait.observe(bound_at.since(claimed_at).as_secs_f64());
                }
            }
            SandboxChange::Crashed(ending) => {
                self.crashed.with_label_values(&[<&str>::from(ending.reason)]).inc()
            }
            SandboxChange::Ended(ending) => {
                self.ended.with_label_values(&[<&str>::from(ending.reason)]).inc()
            }
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::Paused { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::SaveStarted { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Hibernated { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Requeued { .. } => {}
        }
    }

    fn note_pool_change(&self, change: &PoolChange) {
        match change {
            PoolChange::ScaledOut { machines, .. } => {
                self.machines.with_label_values(&["out"]).inc_by(machines.len() as u64)
            }
            PoolChange::ScaledIn { .. } => self.machines.with_label_values(&["in"]).inc(),
            PoolChange::Configured { .. }
            | PoolChange::RollStarted { .. }
            | PoolChange::MachineAdopted { .. }
            | PoolChange::MachineBooted { .. }
            | PoolChange::SuccessorChosen { .. }
            | PoolChange::MachineGone { .. }
            | PoolChange::GroupBackedOff { .. } => {}
        }
    }
}
