//! The node agent: it makes a machine a worker. Private to the project.
//!
//! `node` talks to the server, `ledger` decides what each order means, and `tend` sees one sandbox
//! through its life on a `driver`. Sandboxes outlive the agent, which adopts them when it starts again.

mod capacity;
mod data_folder;
mod drain;
mod driver;
mod identity;
mod images;
mod ledger;
mod login;
mod metrics;
mod network;
mod node;
mod outputs;
mod tend;
mod warm;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use futures::future::try_join_all;
use sandfleet_bus::internal::{Bus, NatsUrl};
use sandfleet_events::{Epoch, GroupId, Labels, PoolId, RegionId, Resources, WorkerId};
use secrecy::SecretString;

pub use capacity::CapacityOverrides;
pub use data_folder::{LOCK_FILE, create_private, lock_folder};
pub use drain::DrainRequest;
use driver::bubblewrap::Bubblewrap;
pub use driver::bubblewrap::{Cgroups, probe as probe_bubblewrap};
use driver::simulated::{SIMULATED_CAPACITY, Simulated};
use driver::{Driver, Sandbox, Survivors};
use identity::Identity;
pub use metrics::register_metrics;
pub use network::{Link, Options as NetworkOptions, Outbound, RESOLV_CONF, run_uplink};
use node::{Node, Profile};

/// The most simulated workers in one agent.
pub const MAX_COUNT: u32 = 50_000;
/// The label that names a worker's driver.
pub const DRIVER_LABEL: &str = "sandfleet/driver";
const SANDBOXES_FOLDER: &str = "sandboxes";

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub enum DriverKind {
    #[default]
    Bubblewrap,
    Simulated,
}

#[derive(Debug)]
pub struct Options {
    pub nats: NatsUrl,
    pub join_token: Option<SecretString>,
    pub region: RegionId,
    /// With none, the id in the data folder, or else the host's name.
    pub id: Option<WorkerId>,
    pub pool: PoolId,
    pub group: Option<GroupId>,
    pub labels: Labels,
    pub data: PathBuf,
    pub driver: DriverKind,
    /// Simulates this many workers, named `<id>-1` and so on.
    pub count: Option<u32>,
    pub capacity: CapacityOverrides,
    /// Where the sandboxes' cgroups are made, as `/proc/PID/cgroup` would name it. With none, in its own.
    pub cgroup: Option<PathBuf>,
    pub drain: DrainRequest,
}

/// Runs until it fails, or has drained. Dropping it leaves real sandboxes running.
/// `connected` is told the worker's id and epoch once NATS has answered.
pub async fn run(options: Options, connected: impl FnOnce(&WorkerId, Epoch)) -> anyhow::Result<()> {
    if options.count.is_some() && options.driver != DriverKind::Simulated {
        bail!(
            "--count is for the simulated driver: add --driver simulated, or start one agent for each worker"
        );
    }
    let identity = Identity::open(&options.data, options.id.clone())?;
    match options.driver {
        DriverKind::Simulated => {
            let capacity = options.capacity.apply_to(SIMULATED_CAPACITY)?;
            serve(options, identity, Simulated, capacity, Survivors::default(), connected).await
        }
        DriverKind::Bubblewrap => {
            let capacity = options.capacity.apply_to(capacity::detect(options.cgroup.as_deref())?)?;
            let driver = Bubblewrap::new(&options.data.join(SANDBOXES_FOLDER), options.cgroup.as_deref())?;
            let survivors = driver.adopt().await?;
            driver.self_test().await?;
            if let Some(why) = driver.why_unlimited() {
                tracing::warn!("sandboxes get no CPU, memory or process limits: {why}");
            }
            serve(options, identity, driver, capacity, survivors, connected).await
        }
    }
}

/// Ends and removes whatever sandboxes are in the data folder of an agent that has stopped for good.
pub async fn remove_sandboxes(data: &Path) -> anyhow::Result<()> {
    let root = data.join(SANDBOXES_FOLDER);
    if root.read_dir().is_ok_and(|mut folders| folders.next().is_some()) {
        for (_, _, sandbox) in Bubblewrap::new(&root, None)?.adopt().await?.living {
            sandbox.remove().await;
        }
    }
    Ok(())
}

async fn serve<D: Driver>(
    options: Options,
    identity: Identity,
    driver: D,
    capacity: Resources,
    mut survivors: Survivors<D::Sandbox>,
    connected: impl FnOnce(&WorkerId, Epoch),
) -> anyhow::Result<()> {
    let own_labels = [(DRIVER_LABEL, options.driver.to_string())].into_iter().chain(driver.labels());
    let given_labels = options.labels.iter().map(|(key, value)| (key, value.to_owned()));
    let labels = Labels::new(given_labels.chain(own_labels)).context("--label")?;
    let workers = match options.count {
        None => vec![identity.id()],
        Some(count) => (1..=count)
            .map(|number| format!("{}-{number}", identity.id()).parse())
            .collect::<Result<_, _>>()?,
    };

    if survivors.living.is_empty() {
        identity.raise_epoch(identity.epoch().next())?;
    }
    let (id, epoch, adopted) = (identity.id(), identity.epoch(), survivors.living.len());
    tracing::info!(%id, driver = %options.driver, workers = workers.len(), %epoch, adopted, "the agent has started, with {capacity} for each worker");

    // Until NATS answers, each guest enforces its own deadline.
    let mut drain = options.drain.clone();
    let bus = tokio::select! {
        bus = login::connect(&options, &identity) => bus?,
        _ = drain::requested(&mut drain) => return Ok(()),
    };
    connected(&id, epoch);
    tokio::spawn(warn_if_leaderless(bus.clone()));
    let (identity, driver) = (Arc::new(identity), Arc::new(driver));
    let nodes = workers.iter().enumerate().map(|(position, worker)| {
        let profile = Profile {
            worker: worker.clone(),
            pool: options.pool.clone(),
            group: options.group.clone(),
            labels: labels.clone(),
            capacity,
            phase: position as f64 / workers.len() as f64,
        };
        let node = Node::new(profile, bus.clone(), Arc::clone(&identity), Arc::clone(&driver));
        let task = tokio::spawn(node.run(std::mem::take(&mut survivors), drain.clone()));
        async { task.await? }
    });
    try_join_all(nodes).await.map(drop)
}

/// A wrong region looks just like a healthy one from here, since heartbeats get no answer.
async fn warn_if_leaderless(bus: Bus) {
    if bus.nats.request(bus.subjects.leader(), Default::default()).await.is_err() {
        tracing::warn!(
            "no server leads region {} on this NATS: the worker joins once one does",
            bus.subjects.0
        );
    }
}

fn now() -> sandfleet_events::Timestamp {
    chrono::Utc::now().into()
}
