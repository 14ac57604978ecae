//! `sandfleet sandbox`

mod copy;
mod fork;
mod forward;
mod link;
mod logs;
mod metrics;
mod pausing;
mod show;

use std::process::ExitCode;

use anyhow::bail;
use clap::{Args, Subcommand};
use sandfleet_events::{
    ExecId, PoolId, Reason, ReleasedCount, Renewal, Sandbox, SandboxId, SandboxState, SandboxUsage,
    TemplateId, Timestamp, Wait, WorkerId,
};
use strum::VariantNames;

use crate::arguments::{Global, seconds, word};
use crate::claiming::{self, ClaimOptions};
use crate::client::{Call, Client};
use crate::ending::describe_end;
use crate::output::{self, or_empty};
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::{everywhere, streaming};

/// A login shell: bash where there is one.
const SHELL: [&str; 3] = ["/bin/sh", "-c", r#"exec "$(command -v bash || echo /bin/sh)" -l"#];

#[derive(Subcommand)]
pub enum SandboxCommand {
    /// Claim a sandbox, and leave it running
    #[command(visible_alias = "claim")]
    Create {
        #[command(flatten)]
        claim: Box<ClaimOptions>,
        /// How far it must get before this returns
        #[arg(long, default_value_t, value_parser = word::<Wait>())]
        wait: Wait,
        /// The sandbox's main program. The sandbox ends when the program exits
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// List sandboxes, oldest first
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        filter: Filter,
        /// Also those that ended lately
        #[arg(long, short, conflicts_with = "state")]
        all: bool,
    },
    /// Show a sandbox, and why it waits or ended
    Get { id: SandboxId },
    /// Give a sandbox a new deadline
    Renew(NewLease),
    /// Freeze a sandbox and save it. It then gives up its room, and survives its worker
    Pause(pausing::Pause),
    /// Continue a paused sandbox, on any worker, with a new ttl
    Resume(pausing::Resume),
    /// Move a running sandbox to another worker, with its processes and open commands
    #[command(visible_alias = "mv")]
    Move(pausing::Move),
    /// End sandboxes by id, or all of one tenant's that match a filter
    #[command(visible_alias = "rm", aliases = ["delete", "kill"], arg_required_else_help = true)]
    Release {
        #[arg(conflicts_with = "Filter", value_name = "ID")]
        ids: Vec<SandboxId>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Run a command in a sandbox, and exit with its status
    Exec {
        /// Makes it safe to repeat: the same id again runs nothing, and shows the first run's output and status
        #[arg(long)]
        exec_id: Option<ExecId>,
        id: SandboxId,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Open a shell in a sandbox, on a terminal. Enter ~ . cuts it off
    Shell {
        id: SandboxId,
        /// A program to run in place of the shell
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Show what a sandbox may reach and what it was refused, or replace all its lists and headers
    Egress(crate::egress::Options),
    /// Copy a file or folder into or out of a sandbox
    Cp(copy::Options),
    /// Join ports of this machine to ports of a sandbox, until Ctrl-C
    Forward(forward::Options),
    /// Links, at which a browser reaches a port of a sandbox with no token
    #[command(subcommand)]
    Link(link::LinkCommand),
    /// Print the last 64 KiB of the main program's output
    Logs {
        id: SandboxId,
        /// Go on printing until the sandbox ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Show how much CPU, memory and disk a sandbox uses
    Usage { id: SandboxId },
    /// Show what a sandbox has used over time
    Metrics(metrics::Options),
    /// Save a sandbox's files, and perhaps its memory, as a template
    Snapshot {
        id: SandboxId,
        /// The template's name [default: generated]
        #[arg(long)]
        name: Option<TemplateId>,
        /// Also save its memory, so that sandboxes of the template start with its processes
        #[arg(long)]
        memory: bool,
    },
    /// Start copies of a sandbox, with its files, and perhaps its processes
    Fork {
        id: SandboxId,
        /// 1 to 100 [default: 1]
        #[arg(long, short = 'n')]
        count: Option<u32>,
        /// How long each may live, such as 10m
        #[arg(long, value_parser = seconds, value_name = "DURATION")]
        ttl: Option<u64>,
        /// Also copy its memory and processes
        #[arg(long)]
        memory: bool,
    },
}

#[derive(Args)]
pub struct NewLease {
    id: SandboxId,
    /// From now, such as 10m
    #[arg(long, value_parser = seconds, value_name = "DURATION")]
    ttl: Option<u64>,
    /// In RFC 3339. It beats --ttl
    #[arg(long, value_name = "TIME")]
    shutdown_time: Option<Timestamp>,
}

#[derive(Args)]
pub struct Filter {
    /// Only those in these states [default: the live ones]
    #[arg(long, value_delimiter = ',', value_parser = word::<SandboxState>())]
    state: Vec<SandboxState>,
    /// Only those on this worker
    #[arg(long)]
    worker: Option<WorkerId>,
    /// Only those in this pool
    #[arg(long)]
    pool: Option<PoolId>,
    /// Only those with this label
    #[arg(long, short, value_name = "KEY=VALUE")]
    label: Vec<String>,
}

impl Filter {
    fn narrow(self, call: Call) -> Call {
        call.with("state", self.state)
            .with("worker", self.worker)
            .with("pool", self.pool)
            .with("label", self.label)
    }
}

pub async fn run(global: &Global, command: SandboxCommand) -> anyhow::Result<ExitCode> {
    let client = global.client()?;

    match command {
        SandboxCommand::Create { claim, wait, command } => {
            create(global, &client, *claim, wait, command).await?
        }
        SandboxCommand::List { filter, all } => {
            let states = if all { SandboxState::VARIANTS } else { &[] };
            let call = filter.narrow(Call::get("sandboxes")).with("state", states);
            everywhere::list::<Sandbox>(global, &client, call).await?;
        }
        SandboxCommand::Get { id } => {
            output::one(global, &client.call::<Sandbox>(&Call::get(format_args!("sandboxes/{id}"))).await?)?
        }
        SandboxCommand::Renew(lease) => renew(global, &client, lease).await?,
        SandboxCommand::Pause(arguments) => pausing::pause(global, &client, arguments).await?,
        SandboxCommand::Resume(arguments) => pausing::resume(global, &client, arguments).await?,
        SandboxCommand::Move(arguments) => pausing::move_sandbox(global, &client, arguments).await?,
        SandboxCommand::Release { ids, .. } if !ids.is_empty() => {
            for id in ids {
                let sandbox: Sandbox = client.call(&Call::delete(format_args!("sandboxes/{id}"))).await?;
                let end = output::escaped(&or_empty(describe_end(&sandbox)), &[]);
                if global.json {
                    output::json(&sandbox)
                } else {
                    output::line(format_args!("sandbox {id} {end}"))
                }?;
            }
        }
        SandboxCommand::Release { filter, .. } => {
            let _spinner = output::progress("releasing", None);
            output::one(
                global,
                &client.call::<ReleasedCount>(&filter.narrow(Call::delete("sandboxes"))).await?,
            )?;
        }
        SandboxCommand::Exec { exec_id, id, command } => {
            return streaming::stream(&client, &id, &command, exec_id.as_ref(), None, &mut Signals::catch()?)
                .await;
        }
        SandboxCommand::Shell { id, command } => {
            let command = if command.is_empty() { SHELL.map(str::to_owned).into() } else { command };
            let mut signals = Signals::catch()?;
            return streaming::stream(&client, &id, &command, None, Terminal::take()?.as_ref(), &mut signals)
                .await;
        }
        SandboxCommand::Snapshot { id, name, memory } => {
            fork::snapshot(global, &client, &id, name, memory).await?
        }
        SandboxCommand::Fork { id, count, ttl, memory } => {
            fork::fork(global, &client, &id, count, ttl, memory).await?
        }
        SandboxCommand::Egress(options) => crate::egress::run(global, &client, options).await?,
        SandboxCommand::Cp(options) => copy::run(&client, options).await?,
        SandboxCommand::Forward(options) => forward::run(global, &client, options).await?,
        SandboxCommand::Link(command) => link::run(global, &client, command).await?,
        SandboxCommand::Metrics(options) => metrics::run(global, &client, options).await?,
        SandboxCommand::Usage { id } => output::one(
            global,
            &client.call::<SandboxUsage>(&Call::get(format_args!("sandboxes/{id}/usage"))).await?,
        )?,
        SandboxCommand::Logs { id, follow } => logs::run(global, &client, &id, follow).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn create(
    global: &Global,
    client: &Client,
    options: ClaimOptions,
    wait: Wait,
    command: Vec<String>,
) -> anyhow::Result<()> {
    let mut claim = options.into_claim()?;
    claim.command = Some(command);
    let (client, sandbox) = claiming::submit(client, &claim, wait).await?;
    let sandbox = claiming::wait_until(&client, sandbox, wait).await?;
    output::one(global, &sandbox)?;
    match describe_end(&sandbox) {
        Some(end) if sandbox.status.reason != Some(Reason::Exited) => {
            bail!("sandbox {} {end}. Its id stays taken for a while: use another", sandbox.id)
        }
        _ => Ok(()),
    }
}

async fn renew(global: &Global, client: &Client, lease: NewLease) -> anyhow::Result<()> {
    let renewal = Renewal::new(lease.ttl, lease.shutdown_time);
    let sandbox: Sandbox =
        client.call(&Call::post(format_args!("sandboxes/{}/renew", lease.id), &renewal)).await?;
    output::one(global, &sandbox)?;
    if !sandbox.status.confirmed {
        bail!("the worker has not confirmed it, so the old deadline may still end the sandbox: try again");
    }
    Ok(())
}
