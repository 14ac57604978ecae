//! `sandfleet bench`: how fast claims are placed and committed, and how fast NATS alone could answer them.

mod bare;
mod figures;
mod http;
mod nats;
mod options;
mod placement;
mod round;

use std::net::{Ipv4Addr, SocketAddr};

use sandfleet_agent::DriverKind;
use tokio::task::LocalSet;

use self::figures::Figures;
pub use self::options::Options;
use self::options::Over;
use self::placement::Carrier;
use crate::arguments::Global;
use crate::dev::{self, LocalFleet};
use crate::output;
use crate::signals::Signals;
use crate::state_folder::state_folder;

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let is_attached = options.attach || global.url.is_some();
    options.check(global, is_attached)?;
    let mut signals = Signals::catch()?;
    let measuring =
        async { if is_attached { attached(global, &options).await } else { throwaway(&options).await } };
    let clients = LocalSet::new();
    tokio::select! {
        figures = clients.run_until(measuring) => Ok(output::one(global, &figures?)?),
        _ = signals.next() => {
            let left = ". The round's sandboxes, which have the label `bench`, stay until their leases end";
            anyhow::bail!("the benchmark was stopped{}", if is_attached { left } else { "" })
        }
    }
}

async fn attached(global: &Global, options: &Options) -> anyhow::Result<Figures> {
    let carrier = match options.over {
        Over::Http => Carrier::Http,
        _ => {
            let (url, region) = global.bus_with_token()?;
            let tenant = global.tenant.clone().unwrap_or_default();
            Carrier::Nats(nats::Clients::connect(&url, &region, &tenant, options).await?)
        }
    };
    placement::measure(&global.client()?, &carrier, options).await
}

async fn throwaway(options: &Options) -> anyhow::Result<Figures> {
    // Not in /tmp, which may be in memory, where fsync costs nothing.
    let state = state_folder()?;
    std::fs::create_dir_all(&state)?;
    let data = tempfile::Builder::new().prefix("bench-").tempdir_in(state)?;
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let fleet = dev::Options {
        data: Some(data.path().to_owned()),
        listen: any_port,
        nats_listen: any_port,
        kubernetes_listen: None,
        config: options.config.clone(),
        workers: if options.over == Over::BareBus { 0 } else { options.workers },
        slots: None,
        driver: vec![DriverKind::Simulated],
        regions: Vec::new(),
    };
    let mut fleet = LocalFleet::start(fleet, Default::default(), Default::default()).await?;
    let client = fleet.client().clone();
    let about = fleet.describe();
    let measuring = async {
        let url = about.nats_url.parse()?;
        let carrier = match options.over {
            Over::BareBus => return bare::measure(&url, options).await,
            Over::Http => Carrier::Http,
            Over::Nats => Carrier::Nats(
                nats::Clients::connect(&url, &about.region, &Default::default(), options).await?,
            ),
        };
        placement::measure(&client, &carrier, options).await
    };
    let figures = fleet.unless_a_child_exits(measuring).await;
    fleet.stop().await;
    figures
}
