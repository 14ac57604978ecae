//! `sandfleet dev`: a whole fleet on this machine.

mod child;
mod fleet;
mod folder;
mod nats;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use sandfleet_agent::{DriverKind, MAX_COUNT};
use sandfleet_events::{Sandbox, SandboxState};

pub use fleet::LocalFleet;
pub use folder::DevFile;
pub use nats::find_nats_server;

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
    /// What makes the sandboxes. The simulated driver runs nothing
    #[arg(long, default_value_t, value_parser = word::<DriverKind>())]
    pub driver: DriverKind,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let (workers, driver) = (options.workers, options.driver);
    let mut fleet = tokio::select! {
        fleet = LocalFleet::start(options, global.region.clone().unwrap_or_default(), global.security()) => fleet?,
        _ = signals.next() => return Ok(()),
    };
    let (path, url) = (fleet.advertise()?, fleet.url());
    let _ = if global.json {
        output::json(&serde_json::json!({"url": url, "dev_file": path}))
    } else {
        output::line(format_args!(
            "sandfleet is ready at {url}, with {workers} {driver} worker{}.\n\
             The token and the NATS URL are in {}.\n\
             In another terminal, try: sandfleet {}",
            if workers == 1 { "" } else { "s" },
            path.display(),
            if driver == DriverKind::Simulated { "sandbox create" } else { "run -- echo hello" },
        ))
    };
    tokio::select! {
        Err(error) = fleet.supervise() => return Err(error),
        _ = signals.next() => {}
    }
    if driver != DriverKind::Simulated {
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
    let listing =
        tokio::time::timeout(std::time::Duration::from_secs(1), fleet.client().all::<Sandbox>(&call));
    if let Ok(Ok(page)) = listing.await
        && let Some(last) = page.items.iter().filter_map(|sandbox| sandbox.status.deadline).max()
    {
        output::note(format_args!(
            "sandboxes still running: {}. They end with their leases, the last {}. The next `sandfleet dev` adopts them",
            page.items.len(),
            output::relative(last)
        ));
    }
}
