//! `sandfleet server` and `sandfleet agent`. Each prints one line when it is up, which `dev` waits for.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Component, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use sandfleet_actors::{GrpcSettings, RemoteExpander};
use sandfleet_agent::{CapacityOverrides, DEFAULT_CACHE_MIB, DriverKind, MAX_COUNT, NetworkOptions};
use sandfleet_events::{AddressRange, Epoch, GroupId, Labels, PoolId, WorkerId};
use sandfleet_server::{Issuer, Server, read_settings};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::arguments::{Global, duration, word};
use crate::metrics::MetricsOptions;
use crate::signals::Signals;
use crate::target::state_folder;
use crate::{logging, output};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
pub const ISSUER_VARIABLE: &str = "SANDFLEET_NATS_ISSUER";
pub const ADMIN_TOKEN_VARIABLE: &str = "SANDFLEET_ADMIN_TOKEN";

#[derive(Args)]
// So that an option given to the `start` of `init` replaces the script's own.
#[command(args_override_self = true)]
#[command(after_help = "SANDFLEET_ADMIN_TOKEN seeds the first token of an empty log.\n\
                        SANDFLEET_NATS_ISSUER is the key with which it lets tokens log in to NATS.")]
pub struct ServerOptions {
    /// The address for HTTP. Port 0 picks a free one
    #[arg(long, default_value = DEFAULT_LISTEN, value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Settings, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// NATS as a user of its system account, for autopilot and for closing revoked connections
    #[arg(long, env = "SANDFLEET_NATS_SYSTEM", hide_env_values = true, value_name = "URL")]
    nats_system: Option<SecretString>,
    /// Its name in health reports [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// What autopilot compares under enable_custom_upgrades, such as 2.1
    #[arg(long, value_name = "VERSION", value_parser = version)]
    upgrade_version: Option<String>,
}

fn version(text: &str) -> Result<String, &'static str> {
    let is_version = text.split('.').all(|part| part.parse::<u64>().is_ok());
    if is_version { Ok(text.to_owned()) } else { Err("write numbers joined by dots, such as 2.1") }
}

#[derive(Serialize, Deserialize)]
pub struct ServerIsUp {
    pub listen: SocketAddr,
}

pub async fn server(global: &Global, options: ServerOptions) -> anyhow::Result<()> {
    let settings = read_settings(options.config.as_deref())?;
    let (nats, region) = global.bus()?;
    let admin_token =
        std::env::var_os(ADMIN_TOKEN_VARIABLE).map(|token| token.to_string_lossy().into_owned().into());
    let scheme = if options.tls_cert.is_some() { "https" } else { "http" };
    let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let server = Server::bind(sandfleet_server::Options {
        nats,
        region,
        nats_system: options
            .nats_system
            .map(|url| global.nats_url(&url).context("--nats-system"))
            .transpose()?,
        issuer: std::env::var_os(ISSUER_VARIABLE)
            .map(|seed| Issuer::from_seed(&seed.to_string_lossy()))
            .transpose()?,
        listen: options.listen,
        tls: options.tls_cert.zip(options.tls_key),
        name: options.name.unwrap_or_else(host_name),
        upgrade_version: options.upgrade_version,
        expander: settings.expander.grpc.clone().and_then(grpc_expander),
        settings,
        admin_token,
    })?;
    let (listen, mut signals) = (server.address()?, Signals::catch()?);
    announce(global, &ServerIsUp { listen }, format_args!("listening on {scheme}://{listen}"));
    // A task, so that it runs on the same threads as those it starts.
    tokio::spawn(server.run(async move { _ = signals.next().await })).await?
}

#[cfg(feature = "grpc")]
fn grpc_expander(settings: GrpcSettings) -> Option<Arc<dyn RemoteExpander>> {
    let expander = sandfleet_expander::GrpcExpander::new(settings);
    if let Err(error) = expander.check() {
        tracing::warn!("[expander.grpc]: {error:#}. Until that is mended, all options pass on");
    }
    Some(Arc::new(expander))
}

#[cfg(not(feature = "grpc"))]
fn grpc_expander(_: GrpcSettings) -> Option<Arc<dyn RemoteExpander>> {
    tracing::warn!(
        "[expander.grpc] is ignored, and all options pass on: this build lacks the feature `grpc`"
    );
    None
}

#[derive(Args)]
pub struct AgentOptions {
    /// The worker's id [default: the one in the data folder, or else the host's name]
    #[arg(long)]
    id: Option<WorkerId>,
    /// Trade this for a token of its own. --nats then needs no credentials, and the token decides the pool
    #[arg(long, env = "SANDFLEET_JOIN_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    join_token: Option<SecretString>,
    /// The pool to join
    #[arg(long, default_value_t)]
    pool: PoolId,
    /// The machine's group within the pool
    #[arg(long)]
    group: Option<GroupId>,
    /// A label for selectors
    #[arg(long, short, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Where its identity and sandboxes are kept [default: ~/.local/state/sandfleet/agents/ID]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// What makes the sandboxes, in order of preference. The simulated driver runs nothing
    /// [default: bubblewrap, and whichever of runc and runsc work here]
    #[arg(long, value_delimiter = ',', value_parser = word::<DriverKind>())]
    driver: Vec<DriverKind>,
    /// Simulate this many workers, named ID-1 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_COUNT as i64))]
    count: Option<u32>,
    /// Offer this much CPU [default: all]
    #[arg(long, value_name = "N")]
    cpu_millis: Option<u32>,
    /// Offer this much memory [default: all but a tenth, or all but 1 GiB]
    #[arg(long, value_name = "N")]
    memory_mib: Option<u32>,
    /// Hold at most this many sandboxes [default: one for each 32 MiB, up to 1024]
    #[arg(long, value_name = "N")]
    slots: Option<u32>,
    /// Evict images that are not in use once all together take this much
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CACHE_MIB)]
    image_cache_mib: u64,
    #[command(flatten)]
    outbound: OutboundOptions,
    #[command(flatten)]
    metrics: MetricsOptions,
    /// Make the sandboxes' cgroups beneath this one, which must have no other use [default: the agent's own]
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    cgroup: Option<PathBuf>,
    /// When stopped, take no more sandboxes, wait this long for those that run, and end the rest. It is for
    /// containers, whose sandboxes cannot outlive the agent. A second signal stops it at once
    #[arg(long, value_name = "DURATION", value_parser = duration, conflicts_with_all = ["count", "group"])]
    drain_on_stop: Option<Duration>,
}

#[derive(Args)]
struct OutboundOptions {
    /// Give no sandbox the network `outbound`
    #[arg(long, env = "SANDFLEET_NO_OUTBOUND", value_parser = clap::builder::FalseyValueParser::new())]
    no_outbound: bool,
    /// Let sandboxes reach this private range. An address of this machine must be named alone
    #[arg(long, env = "SANDFLEET_ALLOW_OUTBOUND", value_name = "RANGE", value_delimiter = ',')]
    allow_outbound: Vec<AddressRange>,
    /// Keep sandboxes from this range, even if it is public or allowed
    #[arg(long, env = "SANDFLEET_DENY_OUTBOUND", value_name = "RANGE", value_delimiter = ',')]
    deny_outbound: Vec<AddressRange>,
    /// The name server for sandboxes [default: the first IPv4 one in /etc/resolv.conf]
    #[arg(long, env = "SANDFLEET_DNS", value_name = "ADDRESS")]
    dns: Option<Ipv4Addr>,
}

fn cgroup_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    let is_plain = path.has_root() && path.components().all(|part| part != Component::ParentDir);
    if is_plain && path.file_name().is_some() {
        Ok(path)
    } else {
        Err("write it as /proc/PID/cgroup does, such as /system.slice/sandfleet-sandboxes.service")
    }
}

#[derive(Serialize, Deserialize)]
pub struct AgentIsUp {
    pub id: WorkerId,
    pub epoch: Epoch,
}

pub async fn agent(global: &Global, options: AgentOptions) -> anyhow::Result<()> {
    let AgentOptions {
        id,
        join_token,
        pool,
        group,
        label,
        data,
        driver,
        count,
        cpu_millis,
        memory_mib,
        slots,
        image_cache_mib,
        outbound: OutboundOptions { no_outbound, allow_outbound, deny_outbound, dns },
        metrics,
        cgroup,
        drain_on_stop,
    } = options;
    let (nats, region) = global.bus()?;
    metrics.serve(&region, None, sandfleet_agent::register_metrics).await?;
    let data = match data {
        Some(data) => data,
        // No id starts with `_`.
        None => state_folder()?.join("agents").join(id.as_ref().map_or("_host", WorkerId::as_str)),
    };
    let labels = Labels::from_pairs(&label).context("--label")?;
    let capacity = CapacityOverrides { cpu_millis, memory_mib, slots };
    let (ask_to_drain, drain) = tokio::sync::watch::channel(None);
    let options = sandfleet_agent::Options {
        nats,
        join_token,
        region,
        id,
        pool,
        group,
        labels,
        data: data.clone(),
        drivers: driver,
        count,
        capacity,
        image_cache_mib,
        network: NetworkOptions { is_off: no_outbound, allow: allow_outbound, deny: deny_outbound, dns },
        cgroup,
        drain,
    };
    let connected = |id: &WorkerId, epoch| {
        announce(
            global,
            &AgentIsUp { id: id.clone(), epoch },
            format_args!("connected as {id}, in epoch {epoch}"),
        );
    };
    let mut signals = Signals::catch()?;
    let stopped = async {
        signals.next().await;
        if drain_on_stop.is_some() {
            ask_to_drain.send_replace(drain_on_stop);
            signals.next().await;
        }
    };
    tokio::select! {
        outcome = sandfleet_agent::run(options, connected) => outcome,
        () = stopped => sandfleet_agent::remove_blanks(&data).await,
    }
}

/// A daemon goes on even if nobody reads its output.
fn announce(global: &Global, json: &impl Serialize, text: std::fmt::Arguments<'_>) {
    match (global.json, logging::is_json()) {
        (true, _) => drop(output::json(json)),
        (false, true) => tracing::info!("{text}"),
        (false, false) => drop(output::line(text)),
    }
}

/// An executor has nothing to save: what matters is in NATS.
pub async fn until_stopped(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    tokio::select! {
        outcome = work => outcome,
        _ = signals.next() => Ok(()),
    }
}
