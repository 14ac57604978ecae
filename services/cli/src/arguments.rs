//! The top of the command line. Each command's own options are beside its code.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{FalseyValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use sandfleet_events::TenantId;
use secrecy::SecretString;
use strum::VariantNames;

use crate::everywhere::Scope;
use crate::logging::LogFormat;
use crate::{
    audit, bench, daemons, dev, doctor, events, executor, init, operator, pool, region, run, sandbox,
    simulate, template, tenant, token, worker,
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

/// With none of these set, commands find the local `sandfleet dev`.
#[derive(Args)]
#[command(next_help_heading = "Global options", about = None, long_about = None)]
pub struct Global {
    /// The server, such as https://HOST:7420, or several joined by commas [default: the local dev fleet]
    #[arg(long, global = true, env = "SANDFLEET_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// The API token
    #[arg(long, global = true, env = "SANDFLEET_TOKEN", hide_env_values = true)]
    pub token: Option<SecretString>,
    /// NATS, as tls://TOKEN@HOST:PORT or with USER:PASSWORD@, or several joined by commas
    #[arg(long, global = true, env = "SANDFLEET_NATS", hide_env_values = true, value_name = "URL")]
    pub nats: Option<SecretString>,
    /// The authorities to trust for HTTP and NATS, in PEM [default: the system's]
    #[arg(long, global = true, env = "SANDFLEET_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Let credentials cross the network without TLS
    #[arg(long, global = true, env = "SANDFLEET_ALLOW_PLAINTEXT", value_parser = FalseyValueParser::new())]
    pub allow_plaintext: bool,
    /// The region, or * for all [default: the server's own, and on NATS `local`]
    #[arg(long = "region", global = true, env = "SANDFLEET_REGION", value_name = "REGION")]
    pub scope: Option<Scope>,
    /// Act as this tenant [default: default, but lists cover every tenant]
    #[arg(long, global = true, env = "SANDFLEET_TENANT")]
    pub tenant: Option<TenantId>,
    /// Read what the server has, even with no leader
    #[arg(long, global = true)]
    pub stale: bool,
    /// Print JSON, for scripts
    #[arg(long, global = true, env = "SANDFLEET_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
    /// How a server, agent or executor writes its log
    #[arg(
        long,
        global = true,
        env = "SANDFLEET_LOG_FORMAT",
        value_enum,
        default_value_t,
        value_name = "FORMAT"
    )]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run NATS, a server and workers on this machine
    Dev(dev::Options),
    /// Run a command in a new sandbox, and exit with its status
    Run(run::Options),
    /// Claim, inspect, renew and release sandboxes
    #[command(subcommand)]
    Sandbox(sandbox::SandboxCommand),
    /// Add, inspect and delete templates, and keep sandboxes of them warm
    #[command(subcommand)]
    Template(template::TemplateCommand),
    /// Inspect, label, cordon, drain and delete workers
    #[command(subcommand)]
    Worker(worker::WorkerCommand),
    /// Inspect, configure and roll pools, and see their plans
    #[command(subcommand)]
    Pool(pool::PoolCommand),
    /// See the other regions, and forget one
    #[command(subcommand)]
    Region(region::RegionCommand),
    /// Follow every change
    Events(events::Options),
    /// Configure the scheduler, look after peers, and save or restore backups
    #[command(subcommand)]
    Operator(operator::OperatorCommand),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Inspect tenants, and set their quotas
    #[command(subcommand)]
    Tenant(tenant::TenantCommand),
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

/// Reads one of an enum's words, and lists them in the help.
pub fn word<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|word| word.parse::<T>())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    sandfleet_events::duration::parse(text)
        .ok_or_else(|| "write a duration with a unit, such as 90s, 15m or 2h".to_owned())
}

/// A part of a second rounds up, so that a short time never becomes 0, which means the default.
pub fn seconds(text: &str) -> Result<u64, String> {
    duration(text).map(|duration| duration.as_secs().saturating_add(u64::from(duration.subsec_nanos() > 0)))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_options_clash() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn a_part_of_a_second_rounds_up() {
        assert_eq!(["250ms", "1s", "1m 1ms"].map(seconds), [Ok(1), Ok(1), Ok(61)]);
    }
}
