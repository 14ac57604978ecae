//! `sandfleet executor`

mod http;
mod local;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use sandfleet_agent::DriverKind;
use sandfleet_bus::internal::Bus;
use sandfleet_events::executor::STALE_AFTER;
use sandfleet_events::{PoolId, duration_within};
use sandfleet_executor::{CommandProvider, Decisions, JOIN_TOKEN_VARIABLE, JoinToken, Programs, Provider};
use sandfleet_server::read_toml;

use crate::arguments::{Global, duration, word};
use crate::metrics::MetricsOptions;
use crate::signals::Signals;
use http::PlanOverHttp;

#[derive(Args)]
pub struct Options {
    /// The pool to act for. Run one executor for each
    #[arg(long, default_value_t)]
    pool: PoolId,
    /// What makes the machines
    #[arg(long)]
    provider: ProviderKind,
    /// Read the plan and report over HTTP, and not over NATS
    #[arg(long)]
    http: bool,
    /// How often to list and report the machines when nothing changes
    #[arg(long, default_value = "10s", value_parser = duration, value_name = "DURATION")]
    interval: Duration,
    /// A file with the join token for new machines. It is read anew for each [default: SANDFLEET_JOIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    join_token_file: Option<PathBuf>,
    /// For `command`: the programs, in TOML
    #[arg(long, value_name = "FILE", required_if_eq("provider", "command"), conflicts_with_all = ["data", "driver"])]
    config: Option<PathBuf>,
    /// For `local`: where the machines' folders are kept [default: ~/.local/state/sandfleet/executors/REGION/POOL]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// For `local`: what makes the agents' sandboxes. The simulated driver runs nothing [default: as the agent's]
    #[arg(long, value_delimiter = ',', value_parser = word::<DriverKind>())]
    driver: Vec<DriverKind>,
    #[command(flatten)]
    metrics: MetricsOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ProviderKind {
    /// Agent processes on this host
    Local,
    /// Your own programs to create, delete and list machines
    Command,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    duration_within("--interval", options.interval, Duration::from_millis(10), STALE_AFTER / 2)?;
    let join_token = match (&options.join_token_file, std::env::var(JOIN_TOKEN_VARIABLE)) {
        (Some(path), _) => JoinToken::InFile(path.clone()),
        (None, Ok(token)) => JoinToken::Given(token),
        (None, Err(_)) => JoinToken::None,
    };
    join_token.read()?;
    let region =
        global.bus_as_given().map_or_else(|_| global.region().unwrap_or_default(), |(_, region)| region);
    options.metrics.serve(&region, Some(&options.pool), sandfleet_executor::register_metrics).await?;
    let Some(path) = &options.config else {
        let provider =
            local::provider(global, &options.pool, options.data.as_deref(), &options.driver, join_token)?;
        return until_stopped(serve(global, &options, provider)).await;
    };
    ensure!(options.provider == ProviderKind::Command, "--config is for --provider command: leave it out");
    let provider = CommandProvider {
        pool: options.pool.clone(),
        programs: read_toml(path, Programs::check)?,
        join_token,
    };
    for program in provider.programs.names().filter(|name| !name.contains('{') && which::which(name).is_err())
    {
        tracing::warn!("{program:?} is not a program here: install it, or correct {}", path.display());
    }
    until_stopped(serve(global, &options, provider)).await
}

/// An executor has nothing to save: what matters is in NATS.
async fn until_stopped(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    tokio::select! {
        outcome = work => outcome,
        _ = signals.next() => Ok(()),
    }
}
async fn serve(global: &Global, options: &Options, provider: impl Provider) -> anyhow::Result<()> {
    let pool = options.pool.clone();
    let interval = options.interval;
    if options.http {
        let client = global.client()?;
        tracing::info!(%pool, "the executor has started, and follows the plan over HTTP");
        sandfleet_executor::run(PlanOverHttp::new(client, pool), provider, interval).await;
    } else {
        let (nats, region) = global.bus_with_token()?;
        let bus = Bus::connect_with_retries(&nats, &region, &format!("sandfleet executor {pool}")).await?;
        tracing::info!(%pool, "the executor has started, and follows the decisions on {nats}");
        sandfleet_executor::run(Decisions::new(bus, pool), provider, interval).await;
    }
    Ok(())
}
