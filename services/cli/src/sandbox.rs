//! `sandfleet sandbox`

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::bail;
use clap::{Args, Subcommand};
use hyper::Method;
use sandfleet_events::{
    Logs, PoolId, Reason, ReleasedCount, Renewal, Sandbox, SandboxId, SandboxState, Timestamp, Wait, WorkerId,
};
use strum::VariantNames;

use crate::arguments::{Global, seconds, word};
use crate::claiming::{self, ClaimOptions};
use crate::client::{Call, Client};
use crate::output::{self, Shown, or_empty, relative};
use crate::signals::Signals;
use crate::{everywhere, streaming};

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
        /// Its main program. The sandbox ends when that exits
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
    /// Stop a sandbox's processes. It keeps its memory, its files and its room
    Pause { id: SandboxId },
    /// Continue a paused sandbox, with a new ttl
    Resume(NewLease),
    /// End sandboxes by id, or all of one tenant's that match a filter
    #[command(visible_alias = "rm", alias = "delete", arg_required_else_help = true)]
    Release {
        #[arg(conflicts_with = "Filter", value_name = "ID")]
        ids: Vec<SandboxId>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Run a command in a sandbox, and exit with its status
    Exec {
        id: SandboxId,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Print the last 64 KiB of the main program's output
    Logs { id: SandboxId },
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

impl NewLease {
    fn call(&self, action: &str) -> Call {
        Call::post(
            format_args!("sandboxes/{}/{action}", self.id),
            &Renewal::new(self.ttl, self.shutdown_time),
        )
    }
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
        SandboxCommand::Renew(lease) => change_lease(global, &client, &lease.call("renew")).await?,
        SandboxCommand::Resume(lease) => change_lease(global, &client, &lease.call("resume")).await?,
        SandboxCommand::Pause { id } => {
            change_lease(global, &client, &Call::new(Method::POST, format_args!("sandboxes/{id}/pause")))
                .await?;
        }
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
        SandboxCommand::Exec { id, command } => {
            return streaming::stream(&client, &id, &command, &mut Signals::catch()?).await;
        }
        SandboxCommand::Logs { id } => {
            print_logs(global, client.call(&Call::get(format_args!("sandboxes/{id}/logs"))).await?)?
        }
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

async fn change_lease(global: &Global, client: &Client, call: &Call) -> anyhow::Result<()> {
    let sandbox: Sandbox = client.call(call).await?;
    output::one(global, &sandbox)?;
    if !sandbox.status.confirmed {
        bail!("the worker has not confirmed it, so the old deadline may still end the sandbox: try again");
    }
    Ok(())
}

fn print_logs(global: &Global, logs: Logs) -> std::io::Result<()> {
    if global.json {
        return output::json(&logs);
    }
    if logs.truncated {
        output::note("earlier output was dropped");
    }
    let mut stdout = std::io::stdout();
    let text = if stdout.is_terminal() { output::escaped(&logs.output, &['\n', '\t']) } else { logs.output };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// Why it waits or ended, such as `exited with code 3`.
fn why(sandbox: &Sandbox) -> String {
    let status = &sandbox.status;
    let reason = match (status.reason, status.exit_code) {
        (Some(Reason::Exited), Some(code)) => Some(format!("exited with code {code}")),
        (reason, _) => reason.map(|reason| reason.to_string()),
    };
    reason.into_iter().chain(status.message.clone()).collect::<Vec<_>>().join(": ")
}

/// Such as `has crashed: worker_lost`. None while it lives.
pub fn describe_end(sandbox: &Sandbox) -> Option<String> {
    (!sandbox.status.state.is_live()).then(|| format!("has {}: {}", sandbox.status.state, why(sandbox)))
}

impl Shown for Sandbox {
    const COLUMNS: &[&str] = &["id", "tenant", "state", "worker", "created", "ends", "why"];

    fn row(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.tenant.to_string(),
            self.status.state.to_string(),
            or_empty(self.status.worker.as_ref()),
            relative(self.created_at),
            or_empty(self.status.ended_at.or(self.status.deadline).map(relative)),
            why(self),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let (spec, status) = (&self.spec, &self.status);
        let time =
            |time: Option<Timestamp>| or_empty(time.map(|time| format!("{time} ({})", relative(time))));
        vec![
            ("id", self.id.to_string()),
            ("region", or_empty(self.region.as_ref())),
            ("state", status.state.to_string()),
            ("why", why(self)),
            (
                "worker",
                or_empty(
                    status
                        .worker
                        .as_ref()
                        .zip(status.epoch)
                        .map(|(id, epoch)| format!("{id}, epoch {epoch}")),
                ),
            ),
            ("created", time(Some(self.created_at))),
            ("deadline", time(status.deadline.filter(|_| status.state.is_live()))),
            ("ended", time(status.ended_at)),
            ("size", spec.size().to_string()),
            ("pool", spec.pool.to_string()),
            ("priority", spec.priority.to_string()),
            ("selector", spec.selector.to_string()),
            ("labels", spec.labels.to_string()),
            ("env", spec.env.expose().keys().cloned().collect::<Vec<_>>().join(",")),
            ("command", spec.command.join(" ")),
            ("tenant", self.tenant.to_string()),
            ("uid", self.uid.to_string()),
        ]
    }
}

impl Shown for ReleasedCount {
    const COLUMNS: &[&str] = &["released"];

    fn row(&self) -> Vec<String> {
        vec![self.released.to_string()]
    }
}
