//! The executor's loop: read the goals, list the machines, start what is due, and report.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::{Backoff, Reminder};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info_span};

use crate::control_plane::ControlPlane;
use crate::jobs::{Jobs, Task};
use crate::metrics::METRICS;
use crate::provider::Provider;

const MAX_AT_ONCE: usize = 16;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

struct Executor<C, P> {
    plane: C,
    provider: Arc<P>,
    interval: Duration,
    jobs: Jobs,
    running: JoinSet<(Task, anyhow::Result<()>)>,
    next_report: Instant,
}

/// Runs until it is dropped. Reports after each change, and otherwise every `interval`.
pub async fn run<C: ControlPlane>(plane: C, provider: impl Provider, interval: Duration) {
    let mut executor = Executor {
        plane,
        provider: Arc::new(provider),
        interval,
        jobs: Jobs::default(),
        running: JoinSet::new(),
        next_report: Instant::now(),
    };
    let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
    let mut reminder = Reminder::default();
    loop {
        backoff.reset();
        while let Err(error) = executor.reconcile().await {
            let why = format!("{error:#}");
            if reminder.is_due(&why) {
                tracing::warn!("{why}. Still trying");
            }
            backoff.wait().await;
        }
        if reminder.clear() {
            tracing::info!("working again");
        }
        sleep(C::POLL_INTERVAL).await;
    }
}

impl<C: ControlPlane, P: Provider> Executor<C, P> {
    async fn reconcile(&mut self) -> anyhow::Result<()> {
        while let Some(joined) = self.running.try_join_next() {
            let (task, outcome) = joined?;
            self.jobs.finish(&task, outcome, Instant::now());
            self.next_report = Instant::now();
        }
        self.plane.read_goals(|goal| self.jobs.add(goal, Instant::now())).await?;
        let room = MAX_AT_ONCE - self.running.len();
        if self.next_report <= Instant::now() || (room > 0 && self.jobs.any_is_due(Instant::now())) {
            let listed = METRICS.measure("list", self.provider.list()).await?;
            for task in self.jobs.start_due(&listed, room, Instant::now()) {
                self.start(task);
            }
            let inventory = self.jobs.inventory(listed);
            self.plane.report(&inventory).await?;
            METRICS.note_report(&inventory);
            self.next_report = Instant::now() + self.interval;
        }
        self.plane.acknowledge(|machine| self.jobs.is_open(machine)).await
    }

    fn start(&mut self, task: Task) {
        let provider = Arc::clone(&self.provider);
        self.running.spawn(async move {
            let outcome = match &task {
                Task::Create(machine) => {
                    let span = info_span!("create_machine", worker = %machine.id);
                    METRICS.measure("create", provider.create(machine)).instrument(span).await
                }
                Task::Delete(machine) => {
                    let span = info_span!("delete_machine", worker = %machine.id);
                    METRICS.measure("delete", provider.delete(machine)).instrument(span).await
                }
            };
            (task, outcome)
        });
    }
}
