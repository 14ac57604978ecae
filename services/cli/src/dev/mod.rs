//! `sandfleet dev`: a whole fleet on this machine.

mod child;
mod e2b;
mod fleet;
mod folder;
mod nats;
mod readiness;
mod site;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures::future::join_all;
use sandfleet_agent::{DriverKind, MAX_COUNT};
use sandfleet_events::{RegionId, Sandbox, SandboxState};
use tokio::time::timeout;

pub use fleet::LocalFleet;
pub use folder::DevFile;
pub use nats::{check_maintained, find_nats_server};

use crate::arguments::{Global, word};
use crate::client::Call;
use crate::daemons::DEFAULT_LISTEN;
use crate::output;
use crate::signals::Signals;

#[derive(Args)]
pub struct Options {
    /// Where the log, the secrets and dev.json are kept [default: ~/.local/state/sandfleet/dev]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// The address for HTTP. Port 0 picks a free one
    #[arg(long, default_value = DEFAULT_LISTEN, value_name = "ADDRESS")]
    pub listen: SocketAddr,
    /// The address for NATS, likewise
    #[arg(long, default_value = "127.0.0.1:7422", value_name = "ADDRESS")]
    pub nats_listen: SocketAddr,
    /// The server's settings, in TOML
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How many workers to start. Each real one offers the whole machine
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(..=MAX_COUNT as i64))]
    pub workers: u32,
    /// What makes the sandboxes, by preference. The simulated driver runs nothing [default: bubblewrap, and whichever of runc and runsc work here]
    #[arg(long, value_delimiter = ',', value_name = "DRIVER,…", value_parser = word::<DriverKind>())]
    pub driver: Vec<DriverKind>,
    /// Run these regions, each with its own NATS, server and workers, and a hub. Each listens 10 ports higher than the last
    #[arg(long, value_delimiter = ',', value_name = "REGION,…")]
    pub regions: Vec<RegionId>,
}

impl Options {
    fn is_simulated(&self) -> bool {
        self.driver.contains(&DriverKind::Simulated)
    }
}

/// An address to connect to, for one that may stand for all interfaces.
fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let (workers, is_simulated) = (options.workers, options.is_simulated());
    let mut fleet = tokio::select! {
        fleet = LocalFleet::start(options, global.region().unwrap_or_default(), global.security()) => fleet?,
        _ = signals.next() => return Ok(()),
    };
    fleet.get_e2b_tokens().await?;
    let (path, DevFile { url, token, regions, e2b, .. }) = (fleet.advertise()?, fleet.describe());
    for (name, region) in regions.iter().filter(|_| !global.json) {
        let _ = output::line(format_args!("Region {name} is at {}.", region.url));
    }
    let variables: Vec<_> = e2b.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let _ = if global.json {
        output::json(&serde_json::json!({"url": url, "dev_file": path}))
    } else {
        output::line(format_args!(
            "sandfleet is ready at {url}, with {workers} {}worker{}{}.\n\
             The token and the NATS URL are in {}.\n\
             This link signs in to the dashboard, as admin: {url}/ui/#token={token}\n\
             For the E2B SDKs: export {}\n\
             In another terminal, try: sandfleet {}",
            if is_simulated { "simulated " } else { "" },
            if workers == 1 { "" } else { "s" },
            if regions.is_empty() { "" } else { " in each region" },
            path.display(),
            variables.join(" "),
            if is_simulated { "sandbox create" } else { "run -- echo hello" },
        ))
    };
    tokio::select! {
        Err(error) = fleet.supervise() => return Err(error),
        _ = signals.next() => {}
    }
    if !is_simulated {
        mention_survivors(&fleet).await;
    }
    fleet.stop().await;
    Ok(())
}

/// No restart ends a sandbox, and that of `dev` is no exception.
async fn mention_survivors(fleet: &LocalFleet) {
    let call = Call::get("sandboxes")
        .with("state", [SandboxState::Running, SandboxState::Paused])
        .with("stale", [true]);
    let listings =
        join_all(fleet.clients().map(|client| timeout(Duration::from_secs(1), client.all::<Sandbox>(&call))));
    let survivors: Vec<_> =
        listings.await.into_iter().flatten().flatten().flat_map(|page| page.items).collect();
    if let Some(last) = survivors.iter().filter_map(|sandbox| sandbox.status.deadline).max() {
        output::note(format_args!(
            "sandboxes still running: {}. They end with their leases, the last {}. The next `sandfleet dev` adopts them",
            survivors.len(),
            output::relative(last)
        ));
    }
}
