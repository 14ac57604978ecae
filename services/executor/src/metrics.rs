//! What an executor counts.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use prometheus::{Gauge, HistogramVec, IntCounterVec, IntGaugeVec, Registry, histogram_opts, opts};
use sandfleet_events::executor::{Inventory, MachineState};

const BUCKETS: [f64; 9] = [0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 120.0];

pub(crate) static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::new().expect("the names are well-formed"));

pub(crate) struct Metrics {
    duration: HistogramVec,
    failures: IntCounterVec,
    machines: IntGaugeVec,
    reported_at: Gauge,
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        let duration = histogram_opts!(
            "sandfleet_executor_call_duration_seconds",
            "How long the provider took.",
            BUCKETS.into()
        );
        let failures = opts!("sandfleet_executor_failed_calls_total", "Calls to the provider that failed.");
        let metrics = Self {
            duration: HistogramVec::new(duration, &["call"])?,
            failures: IntCounterVec::new(failures, &["call"])?,
            machines: IntGaugeVec::new(
                opts!("sandfleet_executor_machines", "Machines in its last report."),
                &["state"],
            )?,
            reported_at: Gauge::new(
                "sandfleet_executor_last_report_timestamp_seconds",
                "When a report last got through.",
            )?,
        };
        for call in ["create", "delete", "list"] {
            metrics.duration.with_label_values(&[call]);
            metrics.failures.with_label_values(&[call]);
        }
        Ok(metrics)
    }

    pub async fn measure<T>(
        &self,
        call: &str,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let _timer = self.duration.with_label_values(&[call]).start_timer();
        work.await.inspect_err(|_| self.failures.with_label_values(&[call]).inc())
    }

    pub fn note_report(&self, inventory: &Inventory) {
        for state in [MachineState::Booting, MachineState::Running, MachineState::Failed] {
            let count = inventory.machines.iter().filter(|machine| machine.state == state).count();
            self.machines.with_label_values(&[<&str>::from(state)]).set(count as i64);
        }
        self.reported_at.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_secs_f64());
    }
}

pub fn register_metrics(registry: &Registry) -> prometheus::Result<()> {
    let Metrics { duration, failures, machines, reported_at } = &*METRICS;
    registry.register(Box::new(duration.clone()))?;
    registry.register(Box::new(failures.clone()))?;
    registry.register(Box::new(machines.clone()))?;
    registry.register(Box::new(reported_at.clone()))
}
