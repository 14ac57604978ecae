//! The executor: it creates and deletes the machines that the planner names, and reports those that exist.
//! It never judges what is safe to remove. Private to the project.
//!
//! A [`ControlPlane`] gives goals, `jobs` decides what each still needs, and a [`Provider`] does it.

mod command;
mod decisions;
mod jobs;
mod joining;
mod local;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::Reminder;
use sandfleet_events::executor::{Inventory, Machine};
use sandfleet_events::{Creation, WorkerId};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

pub use command::{CommandProvider, Programs};
pub use decisions::Decisions;
use jobs::{Jobs, Task};
pub use joining::{JOIN_TOKEN_VARIABLE, JoinToken};
pub use local::LocalProvider;
use metrics::METRICS;
pub use metrics::register_metrics;

const MAX_AT_ONCE: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Create(Creation),
    Delete(WorkerId),
    /// It need no longer be created. If it exists, it stays.
    Withdraw(WorkerId),
}

pub trait ControlPlane {
    /// How often to ask for goals.
    const PAUSE: Duration;

    /// Adds, in order, every goal that there is now. Nothing is done until it has succeeded, so that
    /// no goal is acted on which a later one overtakes.
    fn read_goals(&mut self, add: impl FnMut(Goal)) -> impl Future<Output = anyhow::Result<()>>;

    fn report(&mut self, inventory: &Inventory) -> impl Future<Output = anyhow::Result<()>>;

    /// Goals for the machines that are not open need not be given again, even after a restart.
    fn acknowledge(
        &mut self,
        is_open: impl Fn(&WorkerId) -> bool,
    ) -> impl Future<Output = anyhow::Result<()>>;
}

/// A call can be cut short, and is then made again unless the list shows that it has worked.
pub trait Provider: Send + Sync + 'static {
    fn create(&self, machine: &Creation) -> impl Future<Output = anyhow::Result<()>> + Send;

    fn delete(&self, machine: &Machine) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Every machine of the pool, or an error. Never a part of them.
    fn list(&self) -> impl Future<Output = anyhow::Result<Vec<Machine>>>;
}

struct Executor<C, P> {
    plane: C,
    provider: Arc<P>,
    interval: Duration,
    jobs: Jobs,
    running: JoinSet<(Task, anyhow::Result<()>)>,
    next_report: Instant,
}

/// Runs until it is dropped. It reports after each change, and otherwise every `interval`.
pub async fn run<C: ControlPlane>(plane: C, provider: impl Provider, interval: Duration) {
    let (provider, jobs, running) = (Arc::new(provider), Jobs::default(), JoinSet::new());
    let mut executor = Executor { plane, provider, interval, jobs, running, next_report: Instant::now() };
    let (mut pause, mut reminder) = (FIRST_PAUSE, Reminder::default());
    loop {
        let Err(error) = executor.take_a_turn().await else {
            if reminder.clear() {
                tracing::info!("working again");
            }
            pause = FIRST_PAUSE;
            sleep(C::PAUSE).await;
            continue;
        };
        let why = format!("{error:#}");
        if reminder.is_due(&why) {
            tracing::warn!("{why}. Still trying");
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

impl<C: ControlPlane, P: Provider> Executor<C, P> {
    async fn take_a_turn(&mut self) -> anyhow::Result<()> {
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
                Task::Create(machine) => METRICS.measure("create", provider.create(machine)).await,
                Task::Delete(machine) => METRICS.measure("delete", provider.delete(machine)).await,
            };
            (task, outcome)
        });
    }
}
