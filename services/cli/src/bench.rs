//! `sandfleet bench`: how fast claims are placed and committed, over HTTP.

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hdrhistogram::Histogram;
use hyper::StatusCode;
use sandfleet_agent::{DRIVER_LABEL, DriverKind, MAX_COUNT};
use sandfleet_events::{Claim, Labels, ReleasedCount, Resources, Uid, Wait, Worker, WorkerState};
use serde::Serialize;
use tokio::task::{JoinSet, LocalSet};

use crate::arguments::Global;
use crate::client::{self, Call, Client};
use crate::dev::{self, LocalFleet};
use crate::output::{self, Shown};
use crate::signals::Signals;
use crate::target::state_folder;

const LONE_CLAIMS: u64 = 200;
/// Lets the stops of one round finish before the next is timed.
const REST: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(
    after_help = "It starts a throwaway fleet with fsync on, unless --url or --attach names a running one."
)]
pub struct Options {
    /// Simulated workers in the throwaway fleet. Each holds 64 of the sandboxes
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_COUNT as i64))]
    workers: u32,
    /// HTTP connections, each with one claim under way
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = value_parser!(u64).range(1..=8192))]
    clients: u64,
    /// Claims in each round [default: 50000, or as many as fit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    sandboxes: Option<u64>,
    /// Rounds. The sandboxes are released after each, and the rate is over all of them
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u64).range(1..=1000))]
    rounds: u64,
    /// The throwaway server's settings, in TOML
    #[arg(long, value_name = "FILE", conflicts_with = "attach")]
    config: Option<PathBuf>,
    /// Measure the running local fleet, on its simulated workers
    #[arg(long)]
    attach: bool,
}

#[derive(Serialize)]
struct Figures {
    driver: String,
    workers: u64,
    clients: u64,
    sandboxes: u64,
    rounds: u64,
    placed_per_s: u64,
    slowest_round_per_s: u64,
    serial_p50_ms: f64,
    loaded_p50_ms: f64,
    loaded_p99_ms: f64,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let measuring = async {
        if options.attach || global.url.is_some() {
            return measure(&global.client()?, &options).await;
        }
        // Not in /tmp, which may be in memory, where fsync costs nothing.
        let state = state_folder()?;
        std::fs::create_dir_all(&state)?;
        let data = tempfile::Builder::new().prefix("bench-").tempdir_in(state)?;
        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let fleet = dev::Options {
            data: Some(data.path().to_owned()),
            listen: any_port,
            nats_listen: any_port,
            config: options.config.clone(),
            workers: options.workers,
            driver: vec![DriverKind::Simulated],
            regions: Vec::new(),
        };
        let mut fleet = LocalFleet::start(fleet, Default::default(), Default::default()).await?;
        let client = fleet.client().clone();
        let figures = fleet.unless_a_child_exits(measure(&client, &options)).await;
        fleet.stop().await;
        figures
    };
    let clients = LocalSet::new();
    tokio::select! {
        figures = clients.run_until(measuring) => Ok(output::one(global, &figures?)?),
        _ = signals.next() => anyhow::bail!("the benchmark was stopped"),
    }
}

async fn measure(client: &Client, options: &Options) -> anyhow::Result<Figures> {
    let label = format!("bench={}", Uid(rand::random()));
    let mut claim = Claim::default();
    claim.labels = Some(Labels::from_pairs(&[&label])?);
    // A fleet may have real workers too, and they must not be flooded.
    claim.selector = Some(Labels::new([(DRIVER_LABEL, DriverKind::Simulated.to_string())])?);
    let (workers, room) = count_room(client, &claim).await?;
    ensure!(
        workers > 0,
        "the fleet has no simulated workers: start `sandfleet dev --driver simulated --workers 1000`"
    );
    let sandboxes = options.sandboxes.unwrap_or(room.min(50_000));
    ensure!(
        (1..=room).contains(&sandboxes),
        "the workers have room for {room} sandboxes: lower --sandboxes, or add workers"
    );

    let call = Call::post("sandboxes", &claim).with("wait", [Wait::Placed]);
    let round = async |name: String, clients: u64, claims: u64, latencies: &mut Histogram<u64>| {
        let outcome = load(client, &call, name, clients, claims, latencies).await;
        let ReleasedCount { released, .. } =
            client.call(&Call::delete("sandboxes").with("label", [&label])).await?;
        let took = outcome?;
        ensure!(
            released == claims,
            "{claims} claims were acknowledged, but {released} sandboxes were there to release"
        );
        tokio::time::sleep(REST).await;
        Ok(took)
    };
    let (mut lone, mut loaded, mut times) = (Histogram::new(3)?, Histogram::new(3)?, Vec::new());
    round("lone claims".to_owned(), 1, LONE_CLAIMS.min(room), &mut lone).await?;
    for number in 1..=options.rounds {
        times.push(
            round(format!("round {number} of {}", options.rounds), options.clients, sandboxes, &mut loaded)
                .await?,
        );
    }
    let rate = |claims: u64, time: Duration| (claims as f64 / time.as_secs_f64()) as u64;
    let millis = |latencies: &Histogram<u64>, quantile| {
        (latencies.value_at_quantile(quantile) as f64 / 10.0).round() / 100.0
    };
    Ok(Figures {
        driver: DriverKind::Simulated.to_string(),
        workers,
        clients: options.clients,
        sandboxes,
        rounds: options.rounds,
        placed_per_s: rate(sandboxes * options.rounds, times.iter().sum()),
        slowest_round_per_s: rate(sandboxes, times.into_iter().max().unwrap_or_default()),
        serial_p50_ms: millis(&lone, 0.5),
        loaded_p50_ms: millis(&loaded, 0.5),
        loaded_p99_ms: millis(&loaded, 0.99),
    })
}

/// How many workers could take `claim`, and how many times in all.
async fn count_room(client: &Client, claim: &Claim) -> anyhow::Result<(u64, u64)> {
    let spec = claim.clone().validate()?.spec;
    let workers = client.all::<Worker>(&Call::get("workers").with("pool", [&spec.pool])).await?.items;
    let open = workers.into_iter().map(|worker| worker.status);
    let open = open.filter(|status| {
        status.ready && status.state == WorkerState::Active && status.labels.satisfy(&spec.selector)
    });
    let fitting = |free: Resources| {
        (free.cpu_millis / spec.cpu_millis).min(free.memory_mib / spec.memory_mib).min(free.slots)
    };
    Ok(open.fold((0, 0), |(count, room), status| {
        (count + 1, room + u64::from(fitting(status.capacity - status.allocated)))
    }))
}

/// The clock stops when the last placement is acknowledged. Latencies are in microseconds.
async fn load(
    client: &Client,
    call: &Call,
    name: String,
    clients: u64,
    claims: u64,
    latencies: &mut Histogram<u64>,
) -> anyhow::Result<Duration> {
    let (request, bar) = (client.request(call)?, output::progress(name, Some(claims)));
    let shared = Rc::new((Cell::new(claims), RefCell::new(Histogram::<u64>::new(3)?)));
    let connections = futures::future::try_join_all((0..clients).map(|_| client.connect())).await?;
    let (began, mut tasks) = (Instant::now(), JoinSet::new());
    for mut connection in connections {
        let (request, bar, shared) = (request.clone(), bar.clone(), Rc::clone(&shared));
        tasks.spawn_local(async move {
            let (left, latencies) = &*shared;
            while let Some(fewer) = left.get().checked_sub(1) {
                left.set(fewer);
                let sent = Instant::now();
                connection.ready().await?;
                let answer = connection.send_request(request.clone()).await?;
                let status = answer.status();
                client::read(client::accepted(answer).await?).await?;
                ensure!(status == StatusCode::CREATED, "a claim was answered with {status}, and not placed");
                latencies.borrow_mut().record(sent.elapsed().as_micros().try_into()?)?;
                bar.inc(1);
            }
            Ok(())
        });
    }
    while let Some(outcome) = tasks.join_next().await {
        outcome?.context("the benchmark failed")?;
    }
    let took = began.elapsed();
    latencies.add(&*shared.1.borrow())?;
    Ok(took)
}

impl Shown for Figures {
    const COLUMNS: &[&str] = &["fleet", "load", "placed", "lone claim", "under load"];

    fn row(&self) -> Vec<String> {
        vec![
            format!("{} {} workers", self.workers, self.driver),
            format!(
                "{} rounds of {} claims, from {} HTTP clients",
                self.rounds, self.sandboxes, self.clients
            ),
            format!("{} a second ({} in the slowest round)", self.placed_per_s, self.slowest_round_per_s),
            format!("p50 {} ms", self.serial_p50_ms),
            format!("p50 {} ms, p99 {} ms", self.loaded_p50_ms, self.loaded_p99_ms),
        ]
    }
}
