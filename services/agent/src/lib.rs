//! The node agent: it makes a machine a worker. Private to the project.
//!
//! `node` talks to the server, `ledger` decides what each order means, and `tend` sees one sandbox
//! through its life on a `driver`. Sandboxes outlive the agent, which adopts them when it starts again.

mod capacity;
mod data_folder;
mod drain;
mod driver;
mod followers;
mod guest;
mod host_users;
mod identity;
mod images;
mod lease;
mod ledger;
mod link;
mod login;
mod metrics;
mod netlink;
mod network;
mod node;
mod outputs;
mod space;
mod start;
mod tend;
mod warm;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use sandfleet_bus::internal::{Bus, Listener, NatsUrl};
use sandfleet_events::{Epoch, GroupId, Labels, PoolId, RegionId, Resources, WorkerId};
use secrecy::SecretString;

pub use capacity::CapacityOverrides;
pub use data_folder::{LOCK_FILE, cannot_use, create_private, take_folder};
pub use drain::DrainRequest;
pub use driver::probe::{Probed, probe};
use driver::real::Real;
pub use driver::remains::{remove_blanks, remove_sandboxes};
use driver::simulated::{SIMULATED_CAPACITY, Simulated};
pub use driver::{Cgroups, run_monitor};
use driver::{Guests, Survivors};
use identity::Identity;
pub use images::DEFAULT_CACHE_MIB;
use images::Images;
use link::NatsLink;
pub use metrics::register_metrics;
use network::Outbound;
pub use network::{Options as NetworkOptions, Verdict as FrameVerdict, judge as judge_frame, run_uplink};
use node::{Node, Profile};
use space::Space;

/// One worker's logic, for the fault simulation to run on a link and a driver of its own.
pub mod internal {
    pub use crate::driver::{Blank, Driver, Exit, Prepared, Sandbox, Survivors, Tag};
    pub use crate::lease::Lease;
    pub use crate::link::{Incoming, Link};
    pub use crate::node::{Node, Profile};
}

/// The most simulated workers in one agent.
pub const MAX_COUNT: u32 = 50_000;
/// The label that names a worker's first driver.
pub const DRIVER_LABEL: &str = "sandfleet/driver";
const IMAGES_FOLDER: &str = "images";

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub enum DriverKind {
    #[default]
    Bubblewrap,
    Runc,
    Runsc,
    Simulated,
}

impl DriverKind {
    fn real(self) -> Option<sandfleet_events::Driver> {
        self.to_string().parse().ok()
    }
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
    /// In order of preference. With none, every real one that works here.
    pub drivers: Vec<DriverKind>,
    /// Simulates this many workers, named `<id>-1` and so on.
    pub count: Option<u32>,
    pub capacity: CapacityOverrides,
    pub image_cache_mib: u64,
    pub network: NetworkOptions,
    /// Where the sandboxes' cgroups are made, as `/proc/PID/cgroup` would name it. With none, in its own.
    pub cgroup: Option<PathBuf>,
    pub drain: DrainRequest,
}

/// Runs until it fails, or has drained. Dropping it leaves real sandboxes running.
/// `connected` is told the worker's id and epoch once NATS has answered.
pub async fn run(options: Options, connected: impl FnOnce(&WorkerId, Epoch)) -> anyhow::Result<()> {
    let is_simulated = options.drivers.contains(&DriverKind::Simulated);
    ensure!(
        !is_simulated || options.drivers.len() == 1,
        "--driver simulated goes with no other: name it alone"
    );
    ensure!(
        is_simulated || options.count.is_none(),
        "--count is for the simulated driver: add --driver simulated, or start one agent for each worker"
    );
    space::release_ballast_if_full(&options.data);
    let identity = Identity::open(&options.data, options.id.clone())?;
    if is_simulated {
        let capacity = options.capacity.apply_to(SIMULATED_CAPACITY)?;
        return serve(options, identity, Simulated, capacity, Survivors::default(), connected).await;
    }
    let capacity = options.capacity.apply_to(capacity::detect(options.cgroup.as_deref())?)?;
    let mut driver = open_real(&options).await?;
    let survivors = Survivors { attempted_since: identity.first_epoch_of_boot(), ..driver.adopt().await? };
    let named: Vec<_> = options.drivers.iter().filter_map(|kind| kind.real()).collect();
    for (position, (kind, verdict)) in driver.offer(&named).await?.into_iter().enumerate() {
        match verdict {
            Err(error) if position == 0 || !named.is_empty() => return Err(error),
            Err(error) => tracing::info!("the driver {kind} is not offered: {error:#}"),
            Ok(()) => {}
        }
    }
    driver.offer_slots();
    serve(options, identity, driver, capacity, survivors, connected).await
}

async fn open_real(options: &Options) -> anyhow::Result<Real> {
    let cgroups = options.cgroup.as_deref().map_or_else(Cgroups::prepare, Cgroups::prepare_named);
    if let Err(why) = Cgroups::check_cpu_limit(&cgroups) {
        tracing::warn!("{why}");
    }
    let outbound = Outbound::probe(&options.network, &options.data).await;
    if let Err(why) = &outbound {
        tracing::info!("the network outbound is not offered: {why}");
    }
    let space = Space::open(&options.data, options.capacity.min_disk_mib)?;
    let cache_bytes = options.image_cache_mib.saturating_mul(1 << 20);
    let images = Images::open(&options.data.join(IMAGES_FOLDER), cache_bytes, Arc::clone(&space))?;
    Real::new(&options.data, cgroups, space, images, outbound)
}

async fn serve<D: Guests>(
    options: Options,
    identity: Identity,
    driver: D,
    capacity: Resources,
    mut survivors: Survivors<D::Sandbox>,
    connected: impl FnOnce(&WorkerId, Epoch),
) -> anyhow::Result<()> {
    let given_labels = options.labels.iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
    let labels = Labels::new(given_labels.chain(driver.labels())).context("--label")?;
    let workers = match options.count {
        None => vec![identity.id()],
        Some(count) => (1..=count)
            .map(|number| format!("{}-{number}", identity.id()).parse())
            .collect::<Result<_, _>>()?,
    };

    identity.raise_epoch(survivors.epoch_after(identity.epoch()))?;
    let (id, epoch, adopted) = (identity.id(), identity.epoch(), survivors.living.len());
    tracing::info!(%id, driver = %labels.get(DRIVER_LABEL).unwrap_or_default(), workers = workers.len(), %epoch, adopted, "the agent has started, with {capacity} for each worker");

    // Until NATS answers, each guest holds its sandbox to its lease.
    let mut drain = options.drain.clone();
    let connecting = async {
        let bus = login::connect(&options, &identity).await?;
        // Tunnels have a connection of their own, so that no heartbeat or order waits behind their bytes.
        let tunnels = if D::HAS_GUEST { Some(bus.sibling_patiently("tunnels").await?) } else { None };
        anyhow::Ok((bus, tunnels))
    };
    let (bus, tunnels) = tokio::select! {
        connections = connecting => connections?,
        _ = drain::requested(&mut drain) => return Ok(()),
    };
    connected(&id, epoch);
    if D::HAS_GUEST {
        network::follow_fleet(&bus, &options.nats, &id, &options.data).await;
    }
    driver.images().inspect(|images| images.connect(bus.clone(), id));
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
        let (identity, driver, survivors) =
            (Arc::clone(&identity), Arc::clone(&driver), std::mem::take(&mut survivors));
        let task = tokio::spawn(run_node(
            profile,
            bus.clone(),
            tunnels.clone(),
            identity,
            driver,
            survivors,
            drain.clone(),
        ));
        async { task.await? }
    });
    try_join_all(nodes).await.map(drop)
}

async fn run_node<D: Guests>(
    profile: Profile,
    bus: Bus,
    tunnels: Option<Bus>,
    identity: Arc<Identity>,
    driver: Arc<D>,
    survivors: Survivors<D::Sandbox>,
    drain: DrainRequest,
) -> anyhow::Result<()> {
    let (worker, instance) = (profile.worker.clone(), identity.instance());
    let link = NatsLink::open(bus, worker.clone(), identity).await?;
    let node = Node::new(profile, link, Arc::clone(&driver));
    if let Some(bus) = tunnels {
        let (listener, outputs) = (Listener::bind(&bus, worker, &instance).await?, Arc::clone(&node.outputs));
        tokio::spawn(
            listener.serve(move |request| Arc::clone(&outputs).connect(Arc::clone(&driver), request)),
        );
    }
    node.run(survivors, drain).await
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
