//! The life of an agent: it adopts what its last run left, connects, and runs a node for each of its workers.

use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use sandfleet_bus::internal::{Bus, Listener};
use sandfleet_events::{Epoch, Labels, Resources, WorkerId};

use crate::cgroups::Cgroups;
use crate::drain::{self, DrainRequest};
use crate::driver::real::Real;
use crate::driver::simulated::{SIMULATED_CAPACITY, Simulated};
use crate::driver::{DRIVER_LABEL, Driver, Survivors};
use crate::identity::Identity;
use crate::link::NatsLink;
use crate::machine::{CacheSizes, Machine};
use crate::network::{self, Outbound};
use crate::node::{Node, Profile};
use crate::options::{DriverKind, Options};
use crate::tunnels::Tunnels;
use crate::{capacity, login, space};

/// What an agent has made ready before it connects.
struct Offer<D> {
    driver: D,
    labels: Vec<(String, String)>,
    capacity: Resources,
    survivors: Survivors,
    /// None if the sandboxes have no guests, and so move no bytes.
    machine: Option<Arc<Machine>>,
}

/// Guests' streams have a connection to NATS of their own, so that no heartbeat or order waits behind their bytes.
#[derive(Clone)]
struct DataPlane {
    tunnels: Bus,
    machine: Arc<Machine>,
}

/// Runs until the agent fails, or has drained. Dropping the future leaves real sandboxes running.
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
        let (labels, survivors) = (Simulated::labels(), Survivors::default());
        let offer = Offer { driver: Simulated, labels, capacity, survivors, machine: None };
        return serve(options, identity, offer, connected).await;
    }
    let mut detected = capacity::detect(options.cgroup.as_deref())?;
    if options.drivers.contains(&crate::DriverKind::Qemu) {
        detected = capacity::less_room_for_machines(detected);
    }
    let capacity = options.capacity.apply_to(detected)?;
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
    for (kind, verdict) in driver.memory_verdicts() {
        if let Err(why) = verdict {
            tracing::info!("the driver {kind} saves files, and no memory: {why}");
        }
    }
    driver.offer_slots();
    let (labels, machine) = (driver.labels(), Some(Arc::clone(&driver.machine)));
    serve(options, identity, Offer { driver, labels, capacity, survivors, machine }, connected).await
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
    let caches = CacheSizes {
        image_bytes: options.image_cache_mib.saturating_mul(1 << 20),
        chunk_bytes: options.checkpoint_cache_mib.saturating_mul(1 << 20),
    };
    let mut machine = Machine::open(&options.data, cgroups, outbound, options.capacity.min_disk_mib, caches)?;
    if let Some(folder) = &options.volumes {
        // The agent must still look after the sandboxes that it has.
        match crate::volumes::Store::open(folder, &options.data).await {
            Ok(store) => machine.volumes = Some(store),
            Err(error) => {
                tracing::warn!("volumes are not offered: --volumes {}: {error:#}", folder.display())
            }
        }
    }
    Ok(Real::new(machine))
}

async fn serve<D: Driver>(
    options: Options,
    identity: Identity,
    Offer { driver, labels, capacity, mut survivors, machine }: Offer<D>,
    connected: impl FnOnce(&WorkerId, Epoch),
) -> anyhow::Result<()> {
    let given_labels = options.labels.iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
    let labels = Labels::new(given_labels.chain(labels)).context("--label")?;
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
        let Some(machine) = machine else { return anyhow::Ok((bus, None)) };
        // Layers and chunks have a third connection, so that a download holds up no command either.
        let (tunnels, layers) =
            tokio::try_join!(bus.data_connection("tunnels"), bus.data_connection("layers"))?;
        machine.images.connect(layers.clone(), id.clone());
        machine.chunks.connect(layers, id.clone());
        Ok((bus, Some(DataPlane { tunnels, machine })))
    };
    let (bus, data_plane) = tokio::select! {
        connections = connecting => connections?,
        () = drain::stop_requested(&mut drain) => return Ok(()),
    };
    connected(&id, epoch);
    if D::HAS_GUEST {
        network::follow_fleet(&bus, &options.nats, &id, &options.data).await;
    }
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
            data_plane.clone(),
            identity,
            driver,
            survivors,
            drain.clone(),
        ));
        async { task.await? }
    });
    try_join_all(nodes).await.map(drop)
}

async fn run_node<D: Driver>(
    profile: Profile,
    bus: Bus,
    data_plane: Option<DataPlane>,
    identity: Arc<Identity>,
    driver: Arc<D>,
    survivors: Survivors,
    drain: DrainRequest,
) -> anyhow::Result<()> {
    let (worker, instance) = (profile.worker.clone(), identity.instance());
    let link = NatsLink::open(bus, worker.clone(), identity).await?;
    let mut node = Node::new(profile, link, driver);
    node.adopt(survivors);
    if let Some(DataPlane { tunnels: bus, machine }) = data_plane {
        let tunnels = Tunnels::new(Arc::clone(node.supervisor()), machine);
        let listener = Listener::bind(&bus, worker, &instance).await?;
        bus.runtime.spawn(listener.serve(move |request| Arc::clone(&tunnels).connect(request)));
    }
    node.serve(drain).await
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
