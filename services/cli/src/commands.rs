//! The top of the command line. Each command's own options are beside its code.

use std::path::PathBuf;

use anyhow::ensure;
use clap::{Parser, Subcommand};

use crate::arguments::Global;
use crate::operator::{AutopilotCommand, OperatorCommand};
use crate::pool::PoolCommand;
use crate::sandbox::SandboxCommand;
use crate::token::TokenCommand;
use crate::worker::WorkerCommand;
use crate::{
    audit, bench, daemons, dev, doctor, events, executor, init, region, run, simulate, template, tenant,
};

/// A control plane for fleets of code sandboxes
#[derive(Parser)]
#[command(
    name = "sandfleet",
    version,
    after_help = "Start with `sandfleet dev`, then `sandfleet run -- echo hello`."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run NATS, a server and workers on this machine
    Dev(dev::Options),
    /// Run a command in a new sandbox, and exit with its status
    Run(run::Options),
    /// Claim, inspect, renew and release sandboxes
    #[command(subcommand)]
    Sandbox(SandboxCommand),
    /// Add, inspect and delete templates, and keep sandboxes of them warm
    #[command(subcommand)]
    Template(template::TemplateCommand),
    /// Give a model sandboxes as tools: serve the Model Context Protocol on standard input and output
    Mcp(crate::mcp::Options),
    /// Store the secrets that are added to sandboxes' requests
    #[command(subcommand)]
    Secret(crate::secret::SecretCommand),
    /// Create and delete volumes, and reach their files with no sandbox
    #[command(subcommand)]
    Volume(crate::volume::VolumeCommand),
    /// Inspect, label, cordon, drain and delete workers
    #[command(subcommand)]
    Worker(WorkerCommand),
    /// Inspect, configure and roll pools, and see their plans
    #[command(subcommand)]
    Pool(PoolCommand),
    /// See the other regions, and forget one
    #[command(subcommand)]
    Region(region::RegionCommand),
    /// Follow every change
    Events(events::Options),
    /// Configure the scheduler, look after peers, and save or restore backups
    #[command(subcommand)]
    Operator(OperatorCommand),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Inspect tenants, and set their quotas
    #[command(subcommand)]
    Tenant(tenant::TenantCommand),
    /// Sum what was used, by tenant, template or label
    Usage(crate::usage::Options),
    /// Have events sent to a URL, and see how deliveries go
    #[command(subcommand)]
    Webhook(crate::webhook::WebhookCommand),
    /// Verify, export and question the log, with no server
    Audit(audit::Options),
    /// Write configs, certificates and credentials for a cluster
    Init(init::Options),
    /// Run a server
    Server(daemons::ServerOptions),
    /// Make this machine a worker
    Agent(daemons::AgentOptions),
    /// Create and delete a pool's machines, as the planner decides
    Executor(executor::Options),
    /// Serve the Kubernetes Sandbox API, to a cluster or straight to kubectl
    Kubernetes(daemons::KubernetesOptions),
    /// Run a trace of claims through the real planner, in virtual time
    Simulate(simulate::Options),
    /// Measure how fast claims are placed on simulated workers
    Bench(bench::Options),
    /// Check this machine and the fleet, and name the fix for what is wrong
    Doctor(doctor::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    Manual {
        /// Where to write, such as ~/.local/share/man/man1
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

pub fn check_scope(global: &Global, command: &Command) -> anyhow::Result<()> {
    let takes_all = matches!(
        command,
        Command::Events(_)
            | Command::Region(_)
            | Command::Tenant(_)
            | Command::Sandbox(SandboxCommand::List { .. })
            | Command::Worker(WorkerCommand::List { .. })
            | Command::Pool(PoolCommand::List | PoolCommand::Set { .. } | PoolCommand::Apply { .. })
            | Command::Token(TokenCommand::List | TokenCommand::Create { .. } | TokenCommand::Revoke { .. })
            | Command::Operator(OperatorCommand::Scheduler(_))
            | Command::Operator(OperatorCommand::Autopilot(AutopilotCommand::Get | AutopilotCommand::Set(_)))
    );
    ensure!(
        takes_all || !global.is_everywhere(),
        "--region '*' is for lists and events, and for changing settings, pools, tenants and tokens: name one region. \
         A claim names several with --regions"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_options_clash() {
        Arguments::command().debug_assert();
    }
}
