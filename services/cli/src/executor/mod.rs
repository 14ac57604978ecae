//! `sandfleet executor`

mod aws;
mod http;
mod local;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use sandfleet_agent::DriverKind;
use sandfleet_bus::internal::Bus;
use sandfleet_events::executor::STALE_AFTER;
use sandfleet_events::{PoolId, RegionId, ServerStatus, duration_within};
use sandfleet_executor::{
    CommandProvider, Decisions, JOIN_TOKEN_VARIABLE, JoinToken, PodProvider, Programs, Provider,
};
use sandfleet_server::read_toml;

use crate::arguments::{Global, duration, word};
use crate::client::Call;
use crate::metrics::MetricsOptions;
use crate::signals::Signals;
use crate::state_folder::state_folder;
use http::PlanOverHttp;

const STATUS_RETRY_DELAY: Duration = Duration::from_millis(250);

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
    /// For every provider but `local`: its settings
    #[arg(long, value_name = "FILE", required_if_eq("provider", "command"), conflicts_with = "driver")]
    config: Option<PathBuf>,
    /// For `local` and `aws`: where it keeps what it knows of the machines
    /// [default: ~/.local/state/sandfleet/executors/REGION/POOL]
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
    /// EC2 instances, from a launch template
    Aws,
    /// Pods, made from the manifest in --config
    Kubernetes,
}

impl Options {
    fn config(&self) -> anyhow::Result<&Path> {
        self.config.as_deref().context("this provider needs its settings: pass --config FILE")
    }

    fn data(&self, region: &RegionId) -> anyhow::Result<PathBuf> {
        match &self.data {
            Some(data) => Ok(data.clone()),
            None => Ok(state_folder()?.join("executors").join(region.as_str()).join(self.pool.as_str())),
        }
    }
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
    let has_data = matches!(options.provider, ProviderKind::Local | ProviderKind::Aws);
    ensure!(has_data || options.data.is_none(), "--data is for --provider local and aws: leave it out");
    match options.provider {
        ProviderKind::Local => {
            ensure!(options.config.is_none(), "--provider local has no settings: leave --config out");
            let data = options.data(&region)?;
            let provider = local::provider(global, &options.pool, &data, &options.driver, join_token)?;
            until_stopped(serve(global, &options, provider)).await
        }
        ProviderKind::Command => {
            let provider = command_provider(&options, join_token)?;
            until_stopped(serve(global, &options, provider)).await
        }
        ProviderKind::Kubernetes => {
            let config = options.config()?;
            let region = served_region(global, &options).await?;
            let provider = PodProvider::new(config, region, options.pool.clone(), join_token).await?;
            until_stopped(serve(global, &options, provider)).await
        }
        ProviderKind::Aws => {
            let settings = aws::settings(options.config()?)?;
            let region = served_region(global, &options).await?;
            let data = options.data(&region)?;
            let (provider, _lock) =
                aws::provider(global, settings, region, &options.pool, &data, join_token)?;
            until_stopped(serve(global, &options, provider)).await
        }
    }
}

fn command_provider(options: &Options, join_token: JoinToken) -> anyhow::Result<CommandProvider> {
    let path = options.config()?;
    let programs = read_toml(path, Programs::check)?;
    for program in programs.names().filter(|name| !name.contains('{') && which::which(name).is_err()) {
        tracing::warn!("{program:?} is not a program here: install it, or correct {}", path.display());
    }
    Ok(CommandProvider { pool: options.pool.clone(), programs, join_token })
}

/// The region whose plan the executor follows. Machines are marked with it, so a guess could adopt another's.
async fn served_region(global: &Global, options: &Options) -> anyhow::Result<RegionId> {
    match global.region() {
        Some(region) => Ok(region),
        None if options.http => {
            let status: ServerStatus =
                global.client()?.poll(&Call::get("status"), STATUS_RETRY_DELAY).await?;
            Ok(status.region)
        }
        None => Ok(global.bus_as_given()?.1),
    }
}

/// An executor has nothing left to save when it stops.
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
