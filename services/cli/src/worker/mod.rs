//! `sandfleet worker`

mod show;

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use hyper::Method;
use sandfleet_events::{
    Binding, Drain, Epoch, Event, Labels, NewWorker, PoolId, UidGuard, Worker, WorkerId, WorkerState,
    WorkerUid,
};

use crate::arguments::{Global, seconds};
use crate::client::{Call, Client};
use crate::events;
use crate::everywhere;
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// After so long with no change, a wait for a drain says what holds it up.
const STALL_TIME: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum WorkerCommand {
    /// List workers
    #[command(visible_alias = "ls")]
    List {
        /// Only those in this pool
        #[arg(long)]
        pool: Option<PoolId>,
    },
    /// Show a worker
    Get { id: WorkerId },
    /// List the sandboxes that are bound to a worker
    Sandboxes { id: WorkerId },
    /// Follow changes to one worker, or to all
    Watch { id: Option<WorkerId> },
    /// Register a worker ahead of its first heartbeat
    Create {
        id: WorkerId,
        /// [default: default]
        #[arg(long)]
        pool: Option<PoolId>,
        #[command(flatten)]
        changes: Changes,
    },
    /// Change a worker's labels, or raise its epoch, which crashes its sandboxes
    Update {
        #[command(flatten)]
        worker: Guarded,
        /// Act only on this version of the record
        #[arg(long)]
        version: Option<u64>,
        #[command(flatten)]
        changes: Changes,
        /// Remove this label
        #[arg(long, value_name = "KEY")]
        remove_label: Vec<String>,
    },
    /// Stop placements on a worker
    Cordon(Guarded),
    /// Allow placements on a cordoned, draining or retired worker
    Uncordon(Guarded),
    /// Cordon a worker, and retire it once it is empty
    Drain {
        #[command(flatten)]
        worker: Guarded,
        /// End the sandboxes that are left after this long. An earlier drain's deadline is never put off [default: let their leases run]
        #[arg(long, value_parser = seconds, value_name = "DURATION")]
        deadline: Option<u64>,
        /// Return only once it has retired
        #[arg(long)]
        wait: bool,
    },
    /// Crash a worker's sandboxes and remove it. An agent that still runs returns as a new record
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        worker: Guarded,
        /// Act only on this version of the record
        #[arg(long)]
        version: Option<u64>,
    },
}

#[derive(Args)]
pub struct Guarded {
    id: WorkerId,
    /// Act only on the record with this uid
    #[arg(long)]
    uid: Option<WorkerUid>,
}

#[derive(Args)]
pub struct Changes {
    /// Set this label
    #[arg(long, short, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Set the epoch
    #[arg(long)]
    epoch: Option<u64>,
}

impl Guarded {
    fn action(&self, name: &str) -> Call {
        let mut guard = UidGuard::default();
        guard.uid = self.uid.map(|uid| uid.to_string());
        Call::post(format_args!("workers/{}/{name}", self.id), &guard)
    }
}

impl Changes {
    fn read(self) -> anyhow::Result<(Labels, Option<Epoch>)> {
        Ok((
            Labels::from_pairs(&self.label).context("--label")?,
            self.epoch.map(Epoch::try_from).transpose()?,
        ))
    }
}

pub async fn run(global: &Global, command: WorkerCommand) -> anyhow::Result<()> {
    let client = global.client()?;
    let mut until_retired = false;
    let call = match command {
        WorkerCommand::List { pool } => {
            return everywhere::list::<Worker>(global, &client, Call::get("workers").with("pool", pool))
                .await;
        }
        WorkerCommand::Sandboxes { id } => {
            return Ok(output::list::<Binding>(
                global,
                &client.all(&Call::get(format_args!("workers/{id}/sandboxes"))).await?,
            )?);
        }
        WorkerCommand::Watch { id } => {
            let kinds = Event::kinds().filter(|kind| kind.starts_with("Worker"));
            return events::follow(
                global,
                &client,
                Call::get("events").with("type", kinds).with("worker", id),
                None,
            )
            .await;
        }
        WorkerCommand::Get { id } => Call::get(format_args!("workers/{id}")),
        WorkerCommand::Create { id, pool, changes } => {
            let mut worker = NewWorker::new(id);
            let (labels, epoch) = changes.read()?;
            worker.pool = pool;
            worker.labels = Some(labels);
            worker.epoch = epoch;
            Call::post("workers", &worker)
        }
        WorkerCommand::Update { worker: Guarded { id, uid }, version, changes, remove_label } => {
            let path = format!("workers/{id}");
            let (labels, epoch) = changes.read()?;
            let mut worker: Worker = client.call(&Call::get(&path)).await?;
            if let Some(key) = remove_label.iter().find(|key| worker.labels.get(key).is_none()) {
                bail!(
                    "worker {id} has no label {key} of the operator's. An agent's own are set with `sandfleet agent --label`"
                );
            }
            let kept =
                worker.labels.iter().filter(|(key, _)| !remove_label.iter().any(|removed| removed == key));
            worker.labels = Labels::new(kept.chain(labels.iter()))?;
            worker.epoch = epoch.unwrap_or(worker.epoch);
            worker.uid = uid.map_or(worker.uid, WorkerUid::plain);
            worker.version = version.unwrap_or(worker.version);
            Call::new(Method::PUT, path).json(&worker)
        }
        WorkerCommand::Cordon(worker) => worker.action("cordon"),
        WorkerCommand::Uncordon(worker) => worker.action("uncordon"),
        WorkerCommand::Drain { worker, deadline, wait } => {
            let mut drain = Drain::default();
            drain.uid = worker.uid.map(|uid| uid.to_string());
            drain.deadline_seconds = deadline;
            until_retired = wait;
            worker.action("drain").json(&drain)
        }
        WorkerCommand::Delete { worker, version } => {
            let call = Call::delete(format_args!("workers/{}", worker.id))
                .with("uid", worker.uid)
                .with("version", version);
            let worker: Worker = client.call(&call).await?;
            return Ok(if global.json {
                output::json(&worker)
            } else {
                output::line(format_args!("deleted worker {}", worker.id))
            }?);
        }
    };
    let worker: Worker = client.call(&call).await?;
    if let Some(warning) = &worker.status.warning {
        output::note(format_args!("{warning}"));
    }
    Ok(output::one(global, &if until_retired { wait_until_retired(&client, worker).await? } else { worker })?)
}

async fn wait_until_retired(client: &Client, mut worker: Worker) -> anyhow::Result<Worker> {
    let spinner = output::progress("draining", None);
    let mut stalled_at: Option<Instant> = None;
    while worker.status.state == WorkerState::Draining {
        spinner
            .set_message(format!("worker {} still holds {} sandboxes", worker.id, worker.status.sandboxes));
        tokio::time::sleep(POLL_INTERVAL).await;
        let later: Worker = client.call(&Call::get(format_args!("workers/{}", worker.id))).await?;
        if later.status.sandboxes != worker.status.sandboxes || later.status.message != worker.status.message
        {
            stalled_at = Some(Instant::now() + STALL_TIME);
        }
        worker = later;
        if let Some(message) = &worker.status.message
            && stalled_at.take_if(|at| *at <= Instant::now()).is_some()
        {
            spinner.suspend(|| output::note(format_args!("worker {}: {message}", worker.id)));
        }
    }
    if worker.status.state != WorkerState::Retired {
        bail!("worker {} is {} again: someone called the drain off", worker.id, worker.status.state);
    }
    Ok(worker)
}
