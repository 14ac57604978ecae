//! `sandfleet sandbox pause`, `resume` and `move`

use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use hyper::StatusCode;
use sandfleet_events::{
    MoveOptions, PauseOptions, PauseWait, ResumeOptions, Sandbox, SandboxId, SandboxState, Saved, Timestamp,
    WorkerId,
};

use crate::arguments::{Global, duration, seconds, word};
use crate::client::{Call, Client, accepted, read_json};
use crate::output;

#[derive(Args)]
pub struct Pause {
    id: SandboxId,
    /// Save only its files, and end its processes
    #[arg(long)]
    no_memory: bool,
    /// How far it must get before this returns. With hibernated, it gives up its room now
    #[arg(long, default_value_t, value_parser = word::<PauseWait>())]
    wait: PauseWait,
    /// How long to wait [default: 5s until frozen, or else 60s]
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Resume {
    id: SandboxId,
    /// From now, such as 10m
    #[arg(long, value_parser = seconds, value_name = "DURATION")]
    ttl: Option<u64>,
    /// In RFC 3339. It beats --ttl
    #[arg(long, value_name = "TIME")]
    shutdown_time: Option<Timestamp>,
    /// Start it afresh from its files, and run its main program again
    #[arg(long)]
    no_memory: bool,
    /// How long to wait [default: 5s, or 60s if it must be placed]
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Move {
    id: SandboxId,
    /// A worker of its pool. Only an admin may name one [default: the planner chooses]
    #[arg(long)]
    worker: Option<WorkerId>,
    /// How long to wait [default: 60s]
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    timeout: Option<Duration>,
}

pub async fn pause(global: &Global, client: &Client, arguments: Pause) -> anyhow::Result<()> {
    let Pause { id, no_memory, wait, timeout } = arguments;
    let mut options = PauseOptions::default();
    options.memory = no_memory.then_some(false);
    let call = Call::post(format_args!("sandboxes/{id}/pause"), &options)
        .with("wait", (wait != PauseWait::Frozen).then_some(wait));
    let unfinished = match wait {
        PauseWait::Frozen => {
            "the worker has not confirmed it, so the old deadline may still end the sandbox: try again".into()
        }
        _ => format!("sandbox {id} is not {wait} yet, and that goes on: try again to wait for it"),
    };
    send(global, client, call, timeout, "pausing", &unfinished).await
}

pub async fn resume(global: &Global, client: &Client, arguments: Resume) -> anyhow::Result<()> {
    let Resume { id, ttl, shutdown_time, no_memory, timeout } = arguments;
    let mut options = ResumeOptions::default();
    options.ttl_seconds = ttl;
    options.shutdown_time = shutdown_time;
    options.memory = no_memory.then_some(false);
    if no_memory {
        output::note(describe_loss(&client.call(&Call::get(format_args!("sandboxes/{id}"))).await?));
    }
    let call = Call::post(format_args!("sandboxes/{id}/resume"), &options);
    let unfinished = "it does not run yet, and the resume goes on: try again to wait for it";
    send(global, client, call, timeout, "resuming", unfinished).await
}

/// What a resume with no memory does to this sandbox.
fn describe_loss(Sandbox { id, status, .. }: &Sandbox) -> String {
    if status.state != SandboxState::Paused {
        return format!(
            "sandbox {id} is {}, and --no-memory applies only to one that is paused",
            status.state
        );
    }
    let has_memory = status.worker.is_some() || status.saved == Some(Saved::Memory);
    let lost = if has_memory { "memory, processes and output" } else { "output" };
    format!("dropping the {lost} of sandbox {id}. It keeps its files, and runs its command again")
}

pub async fn move_sandbox(global: &Global, client: &Client, arguments: Move) -> anyhow::Result<()> {
    let Move { id, worker, timeout } = arguments;
    let mut options = MoveOptions::default();
    options.worker = worker;
    let call = Call::post(format_args!("sandboxes/{id}/move"), &options);
    let unfinished = format!("the move goes on: follow it with `sandfleet sandbox get {id}`");
    send(global, client, call, timeout, "moving", &unfinished).await
}

/// Shows the sandbox, and fails with `unfinished` if the request is still under way. The server bounds the wait.
async fn send(
    global: &Global,
    client: &Client,
    call: Call,
    timeout: Option<Duration>,
    activity: &str,
    unfinished: &str,
) -> anyhow::Result<()> {
    let spinner = output::progress(activity, None);
    let call = call.with("timeout", timeout.map(humantime::format_duration));
    let answer = client.send(&call, |request| request).await?;
    drop(spinner);
    let is_done = answer.status() == StatusCode::OK;
    output::one(global, &read_json::<Sandbox>(accepted(answer).await?).await?)?;
    ensure!(is_done, "{unfinished}");
    Ok(())
}
