//! What an agent counts, over all of its workers.

use std::sync::LazyLock;

use prometheus::{Histogram, IntCounter, IntCounterVec, IntGauge, Registry, histogram_opts, opts};
use sandfleet_events::SaveFailureCause;
use sandfleet_events::agent::Cause;

const START_BUCKETS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
const CHECKPOINT_BUCKETS: [f64; 10] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

pub(crate) static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the names are well-formed"));

pub(crate) struct Metrics {
    pub is_connected: IntGauge,
    pub sandboxes: IntGauge,
    pub start_duration: Histogram,
    pub failed_starts: IntCounter,
    pub save_duration: Histogram,
    pub restore_duration: Histogram,
    pub failed_restores: IntCounter,
    pub disk_room: IntGauge,
    pub warm: IntGauge,
    pub warm_failures: IntCounter,
    exits: IntCounterVec,
    failed_saves: IntCounterVec,
    template_starts: IntCounterVec,
}

fn name_of(cause: Option<Cause>) -> &'static str {
    match cause {
        Some(Cause::Expired) => "expired",
        Some(Cause::OutOfMemory) => "out_of_memory",
        _ => "other",
    }
}

fn name_of_failure(cause: SaveFailureCause) -> &'static str {
    match cause {
        SaveFailureCause::Memory => "memory",
        SaveFailureCause::Quota => "quota",
        SaveFailureCause::Busy => "busy",
        SaveFailureCause::Other => "other",
    }
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        let exits = IntCounterVec::new(
            opts!("sandfleet_agent_exits_total", "Sandboxes that ended here."),
            &["cause"],
        )?;
        for cause in [None, Some(Cause::Expired), Some(Cause::OutOfMemory)] {
            exits.with_label_values(&[name_of(cause)]);
        }
        let template_starts = IntCounterVec::new(
            opts!(
                "sandfleet_agent_template_starts_total",
                "Starts from a template, by whether they took a warm sandbox."
            ),
            &["warm"],
        )?;
        for warm in ["hit", "miss"] {
            template_starts.with_label_values(&[warm]);
        }
        let failed_saves = IntCounterVec::new(
            opts!("sandfleet_agent_failed_saves_total", "Saves that stored no checkpoint."),
            &["cause"],
        )?;
        for cause in [
            SaveFailureCause::Memory,
            SaveFailureCause::Quota,
            SaveFailureCause::Busy,
            SaveFailureCause::Other,
        ] {
            failed_saves.with_label_values(&[name_of_failure(cause)]);
        }
        Ok(Self {
            is_connected: IntGauge::new("sandfleet_agent_connected", "1 while it is connected to NATS.")?,
            sandboxes: IntGauge::new("sandfleet_agent_sandboxes", "Sandboxes that run here, or are paused.")?,
            start_duration: Histogram::with_opts(histogram_opts!(
                "sandfleet_agent_start_duration_seconds",
                "From an order to a running sandbox.",
                START_BUCKETS.into()
            ))?,
            failed_starts: IntCounter::new(
                "sandfleet_agent_failed_starts_total",
                "Sandboxes that did not start.",
            )?,
            save_duration: Histogram::with_opts(histogram_opts!(
                "sandfleet_agent_save_duration_seconds",
                "From a save's turn to its stored checkpoint.",
                CHECKPOINT_BUCKETS.into()
            ))?,
            restore_duration: Histogram::with_opts(histogram_opts!(
                "sandfleet_agent_restore_duration_seconds",
                "From an order to a restored sandbox.",
                CHECKPOINT_BUCKETS.into()
            ))?,
            failed_restores: IntCounter::new(
                "sandfleet_agent_failed_restores_total",
                "Checkpoints that could not be restored here.",
            )?,
            disk_room: IntGauge::new(
                "sandfleet_agent_disk_room_sandboxes",
                "How many more sandboxes the data folder's disk has room for.",
            )?,
            warm: IntGauge::new(
                "sandfleet_agent_warm_sandboxes",
                "Warm sandboxes that a claim could take now.",
            )?,
            warm_failures: IntCounter::new(
                "sandfleet_agent_warm_failures_total",
                "Times that a warm sandbox did not start, or died while it waited.",
            )?,
            exits,
            failed_saves,
            template_starts,
        })
    }

    pub fn note_template_start(&self, was_warm: bool) {
        self.template_starts.with_label_values(&[if was_warm { "hit" } else { "miss" }]).inc();
    }

    pub fn note_failed_save(&self, cause: SaveFailureCause) {
        self.failed_saves.with_label_values(&[name_of_failure(cause)]).inc();
    }

    pub fn note_exit(&self, cause: Option<Cause>) {
        self.sandboxes.dec();
        self.exits.with_label_values(&[name_of(cause)]).inc();
    }
}

pub fn register_metrics(registry: &Registry) -> prometheus::Result<()> {
    let Metrics {
        is_connected,
        sandboxes,
        start_duration,
        failed_starts,
        save_duration,
        restore_duration,
        failed_restores,
        failed_saves,
        disk_room,
        warm,
        warm_failures,
        exits,
        template_starts,
    } = &*METRICS;
    registry.register(Box::new(is_connected.clone()))?;
    registry.register(Box::new(sandboxes.clone()))?;
    registry.register(Box::new(start_duration.clone()))?;
    registry.register(Box::new(failed_starts.clone()))?;
    registry.register(Box::new(save_duration.clone()))?;
    registry.register(Box::new(restore_duration.clone()))?;
    registry.register(Box::new(failed_restores.clone()))?;
    registry.register(Box::new(failed_saves.clone()))?;
    registry.register(Box::new(disk_room.clone()))?;
    registry.register(Box::new(warm.clone()))?;
    registry.register(Box::new(warm_failures.clone()))?;
    registry.register(Box::new(template_starts.clone()))?;
    registry.register(Box::new(exits.clone()))
}
