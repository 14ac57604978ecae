//! `sandfleet dev`: a whole fleet on this machine.

mod child;
mod e2b;
mod fleet;
mod folder;
mod kubernetes;
mod nats;
mod options;
mod readiness;
mod region;

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use sandfleet_events::{Sandbox, SandboxState};
use tokio::time::timeout;

pub use fleet::LocalFleet;
pub use nats::{check_maintained, find_nats_server};
pub use options::Options;

use crate::arguments::Global;
use crate::client::Call;
use crate::dev_file::DevFile;
use crate::output;
use crate::signals::Signals;

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let workers = options.workers;
    let is_simulated = options.is_simulated();
    let kubernetes_listen = options.kubernetes_listen.unwrap_or(SocketAddr::new(options.listen.ip(), 0));
    let mut fleet = tokio::select! {
        fleet = LocalFleet::start(options, global.region().unwrap_or_default(), global.security()) => fleet?,
        _ = signals.next() => return Ok(()),
    };
    fleet.get_e2b_tokens().await?;
    let kubeconfig = fleet.start_kubernetes(kubernetes_listen, &global.security()).await?;
    let path = fleet.advertise()?;
    let DevFile { url, token, regions, e2b, .. } = fleet.describe();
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
             For kubectl: export KUBECONFIG={}\n\
             In another terminal, try: sandfleet {}",
            if is_simulated { "simulated " } else { "" },
            if workers == 1 { "" } else { "s" },
            if regions.is_empty() { "" } else { " in each region" },
            path.display(),
            variables.join(" "),
            kubeconfig.display(),
            if is_simulated { "sandbox create" } else { "run -- echo hello" },
        ))
    };
    tokio::select! {
        Err(error) = fleet.supervise() => return Err(error),
        _ = signals.next() => {}
    }
    if !is_simulated {
        report_running_sandboxes(&fleet).await;
    }
    fleet.stop().await;
    Ok(())
}

/// No restart ends a sandbox, and that of `dev` is no exception.
async fn report_running_sandboxes(fleet: &LocalFleet) {
    let call = Call::get("sandboxes")
        .with("state", [SandboxState::Running, SandboxState::Paused])
        .with("stale", [true]);
    let listings =
        join_all(fleet.clients().map(|client| timeout(Duration::from_secs(1), client.all::<Sandbox>(&call))));
    let living = listings.await.into_iter().flatten().flatten().flat_map(|page| page.items);
    // A hibernated sandbox has no process.
    let survivors: Vec<_> = living.filter(|sandbox| sandbox.status.worker.is_some()).collect();
    if let Some(last) = survivors.iter().filter_map(|sandbox| sandbox.status.deadline).max() {
        output::note(format_args!(
            "sandboxes still running: {}. They end with their leases, the last {}. The next `sandfleet dev` adopts them",
            survivors.len(),
            output::relative(last)
        ));
    }
}
