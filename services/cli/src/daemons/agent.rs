//! `sandfleet agent`

use std::net::Ipv4Addr;
use std::path::{Component, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use sandfleet_agent::{
    CapacityOverrides, DEFAULT_CACHE_MIB, DEFAULT_CHUNK_CACHE_MIB, DriverKind, MAX_COUNT, NetworkOptions,
};
use sandfleet_events::{AddressRange, Epoch, GroupId, Labels, PoolId, WorkerId};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::announce::announce;
use crate::arguments::{Global, duration, word};
use crate::metrics::MetricsOptions;
use crate::signals::Signals;
use crate::state_folder::state_folder;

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
    /// What makes the sandboxes, in order of preference. qemu needs KVM, or SANDFLEET_QEMU_ACCEL=tcg. The simulated driver runs nothing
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
    /// Promise each sandbox of runc, runsc or qemu this much free disk. It gets more, up to its disk_mib, while the worker
    /// has more [default: 64, or less on a file system under 4 GiB]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    min_disk_mib: Option<u32>,
    /// Evict images that are not in use once all together take this much
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CACHE_MIB)]
    image_cache_mib: u64,
    /// Keep at most this much of checkpoints, encrypted, so that their sandboxes resume faster here
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CHUNK_CACHE_MIB)]
    checkpoint_cache_mib: u64,
    /// Where the shared file system for volumes is mounted. It must be the same one on every worker of the region
    #[arg(long, env = "SANDFLEET_VOLUMES", value_name = "DIR")]
    volumes: Option<PathBuf>,
    #[command(flatten)]
    outbound: OutboundOptions,
    #[command(flatten)]
    metrics: MetricsOptions,
    /// Make the sandboxes' cgroups beneath this one, which must have no other use [default: the agent's own]
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    cgroup: Option<PathBuf>,
    /// When stopped, take no more sandboxes, let those that can move or hibernate, wait this long for the others, and
    /// end the rest. It is for containers, whose sandboxes cannot stay. A second signal stops it at once
    #[arg(long, value_name = "DURATION", value_parser = duration, conflicts_with = "count")]
    drain_on_stop: Option<Duration>,
    /// Ask EC2's metadata service at this URL for a spot notice, and drain likewise before the time that one names.
    /// On EC2 it is http://169.254.169.254 [default: ask nothing]
    #[arg(long, env = "SANDFLEET_SPOT_NOTICE_URL", value_name = "URL", conflicts_with = "count")]
    spot_notice_url: Option<reqwest::Url>,
}

#[derive(Args)]
struct OutboundOptions {
    /// Give no sandbox the network `outbound`
    #[arg(long, env = "SANDFLEET_NO_OUTBOUND", value_parser = clap::builder::FalseyValueParser::new())]
    no_outbound: bool,
    /// Let sandboxes reach this private range. An address of this machine or of the fleet must be named alone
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
        min_disk_mib,
        image_cache_mib,
        checkpoint_cache_mib,
        outbound: OutboundOptions { no_outbound, allow_outbound, deny_outbound, dns },
        metrics,
        cgroup,
        volumes,
        drain_on_stop,
        spot_notice_url,
    } = options;
    let (nats, region) = global.bus()?;
    metrics.serve(&region, None, sandfleet_agent::register_metrics).await?;
    let data = match data {
        Some(data) => data,
        // No id starts with `_`.
        None => state_folder()?.join("agents").join(id.as_ref().map_or("_host", WorkerId::as_str)),
    };
    let labels = Labels::from_pairs(&label).context("--label")?;
    let capacity = CapacityOverrides { cpu_millis, memory_mib, slots, min_disk_mib };
    let (drainer, drain) = sandfleet_agent::Drainer::channel();
    if let Some(url) = spot_notice_url {
        sandfleet_agent::watch_spot_notices(url, drainer.clone()).await?;
    }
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
        checkpoint_cache_mib,
        network: NetworkOptions { is_off: no_outbound, allow: allow_outbound, deny: deny_outbound, dns },
        volumes,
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
        if let Some(limit) = drain_on_stop {
            drainer.drain_and_stop(limit);
            signals.next().await;
        }
    };
    tokio::select! {
        outcome = sandfleet_agent::run(options, connected) => outcome,
        () = stopped => sandfleet_agent::remove_prepared(&data).await,
    }
}
