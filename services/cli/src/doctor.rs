//! `sandfleet doctor`

use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_bus::internal::{Bus, System};
use sandfleet_events::{
    Driver, PeerKind, Plan, Pool, Region, SchedulerSettings, ServerStatus, Versioned, Worker, WorkerState,
};
use sandfleet_model::CLOCK_TOLERANCE;
use secrecy::SecretString;
use serde::Serialize;

use crate::arguments::Global;
use crate::client::{Call, Client};
use crate::dev::{check_maintained, find_nats_server};
use crate::dev_file::DevFile;
use crate::output::{self, Shown};

#[derive(Args)]
#[command(after_help = "The exit status is 1 if any check fails.")]
pub struct Options {
    /// NATS as a user of its system account, which can read whether fsync is on
    #[arg(long, env = "SANDFLEET_NATS_SYSTEM", hide_env_values = true, value_name = "URL")]
    nats_system: Option<SecretString>,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Verdict {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Check {
    check: String,
    verdict: Verdict,
    detail: String,
}

impl Check {
    fn of(check: &str, outcome: anyhow::Result<String>, if_not: Verdict) -> Self {
        let check = check.to_owned();
        match outcome {
            Ok(detail) => Self { check, verdict: Verdict::Ok, detail },
            Err(error) => Self { check, verdict: if_not, detail: format!("{error:#}") },
        }
    }
}

impl Shown for Check {
    const COLUMNS: &[&str] = &["check", "verdict", "detail"];

    fn row(&self) -> Vec<String> {
        vec![self.check.clone(), self.verdict.to_string(), self.detail.clone()]
    }
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<ExitCode> {
    let is_remote = global.url.is_some() || global.nats.is_some();
    // A machine that only talks to a fleet elsewhere needs neither nats-server nor sandboxes.
    let mut checks = check_machine(if is_remote { Verdict::Warning } else { Verdict::Failed }).await;
    match global.client() {
        Ok(client) => checks.extend(check_server(&client).await),
        Err(error) => checks.push(Check::of(
            "server",
            Err(error),
            if global.url.is_some() { Verdict::Failed } else { Verdict::Skipped },
        )),
    }
    if global.nats.is_some() || (!is_remote && DevFile::find().is_some()) {
        checks.push(Check::of("nats", check_nats(global).await, Verdict::Failed));
    }
    let of_dev = || DevFile::find().filter(|_| !is_remote).map(|dev| dev.nats_system_url.into());
    checks.push(match options.nats_system.or_else(of_dev) {
        Some(url) => Check::of("fsync", check_fsync(global, &url).await, Verdict::Failed),
        None => Check {
            check: "fsync".to_owned(),
            verdict: if is_remote { Verdict::Warning } else { Verdict::Skipped },
            detail: "not checked: set SANDFLEET_NATS_SYSTEM to NATS's URL with a user of its system account"
                .to_owned(),
        },
    });
    if global.json { output::json(&serde_json::json!({"checks": checks})) } else { output::rows(&checks) }?;
    Ok(if checks.iter().any(|check| check.verdict == Verdict::Failed) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

async fn check_machine(if_missing: Verdict) -> Vec<Check> {
    let mut checks = vec![match find_nats_server().await {
        Ok((path, version)) => {
            let outcome = check_maintained(&path.to_string_lossy(), &version);
            Check::of(
                "nats-server",
                outcome.map(|()| format!("{version} at {}", path.display())),
                Verdict::Warning,
            )
        }
        Err(error) => Check::of("nats-server", Err(error), if_missing),
    }];
    let probed = match async { sandfleet_agent::probe(tempfile::tempdir()?.path()).await }.await {
        Ok(probed) => probed,
        Err(error) => {
            checks.push(Check::of("sandbox", Err(error), if_missing));
            return checks;
        }
    };
    for (driver, verdict) in probed.drivers {
        // An agent runs without the others, but then runs no images.
        let (check, if_not) = if driver == Driver::Bubblewrap {
            ("sandbox", if_missing)
        } else {
            (driver.into(), Verdict::Warning)
        };
        checks.push(Check::of(check, verdict.map(|()| format!("{driver} started one")), if_not));
    }
    for (driver, verdict) in probed.memory.into_iter().filter(|(driver, _)| *driver != Driver::Bubblewrap) {
        let outcome = verdict
            .map(|()| format!("{driver} saved and restored one"))
            .map_err(|why| anyhow!("its sandboxes keep only their files when they leave a worker: {why}"));
        checks.push(Check::of(&format!("{driver} memory"), outcome, Verdict::Warning));
    }
    for (check, verdict, detail) in [
        ("limits", probed.limits, "cgroups limit CPU, memory and processes"),
        ("pause", probed.freezer, "the cgroup freezer holds paused sandboxes"),
        ("outbound", probed.outbound, "sandboxes can have the network outbound"),
    ] {
        let outcome = verdict.map(|()| detail.to_owned()).map_err(anyhow::Error::msg);
        checks.push(Check::of(check, outcome, Verdict::Warning));
    }
    checks
}

async fn check_server(client: &Client) -> Vec<Check> {
    let leading = async {
        let status: ServerStatus = client.call(&Call::get("status")).await?;
        let leader = status.leader.context("no server leads: the server's log says why")?;
        Ok(format!("server {leader} leads region {}, at event {}", status.region, status.index))
    };
    let server = Check::of("server", leading.await, Verdict::Failed);
    if server.verdict != Verdict::Ok {
        return vec![server];
    }
    let counting = async {
        let workers = client.all::<Worker>(&Call::get("workers")).await?.items;
        let open = workers
            .iter()
            .filter(|worker| worker.status.ready && worker.status.state == WorkerState::Active)
            .count();
        ensure!(
            open > 0,
            "none of {} is ready and active: start `sandfleet agent`, or uncordon one",
            workers.len()
        );
        Ok(format!("{open} of {} ready and active", workers.len()))
    };
    vec![
        server,
        Check::of("workers", counting.await, Verdict::Warning),
        Check::of("clock", check_clock(client).await, Verdict::Warning),
        Check::of("cluster", check_cluster(client).await, Verdict::Warning),
        Check::of("regions", check_regions(client).await, Verdict::Warning),
        Check::of("scheduler", check_scheduler(client).await, Verdict::Warning),
        Check::of("scaling", check_plans(client).await, Verdict::Warning),
    ]
}

/// The cluster's health names the servers, NATS nodes and workers whose clocks are wrong.
async fn check_clock(client: &Client) -> anyhow::Result<String> {
    let before = SystemClock.now();
    let status: ServerStatus = client.call(&Call::get("status")).await?;
    let time = status.time.context("the server does not tell its time: upgrade it")?;
    let after = SystemClock.now();
    ensure!(
        (before - CLOCK_TOLERANCE..=after + CLOCK_TOLERANCE).contains(&time),
        "this machine's clock shows {after}, and the log's time is {time}: check this machine's NTP"
    );
    Ok("this machine's clock agrees with the log's time".to_owned())
}

async fn check_regions(client: &Client) -> anyhow::Result<String> {
    let regions = client.all::<Region>(&Call::get("regions")).await?.items;
    let fault = |region: &Region| Some(format!("{}: {}", region.name, region.message.as_ref()?));
    let faults: Vec<_> = regions.iter().filter_map(fault).collect();
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(match regions.len() {
        1 => "there is no other".to_owned(),
        count => format!("all {count} can be reached, and their copies are up to date"),
    })
}

async fn check_cluster(client: &Client) -> anyhow::Result<String> {
    let health = crate::operator::read_health(client).await?;
    let unhealthy = health
        .servers
        .iter()
        .filter(|peer| !peer.healthy)
        .map(|peer| format!("{} is not healthy", peer.name));
    let nodes = health.servers.iter().filter(|peer| peer.kind == PeerKind::Nats);
    let outdated = nodes.filter_map(|node| check_maintained(&node.name, node.version.as_ref()?).err());
    let faults: Vec<_> =
        unhealthy.chain(outdated.map(|advice| advice.to_string())).chain(health.warnings).collect();
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(format!("all are healthy, and {} of NATS's nodes may fail", health.failure_tolerance))
}

async fn check_scheduler(client: &Client) -> anyhow::Result<String> {
    let Versioned::<SchedulerSettings> { settings, .. } =
        client.call(&Call::get("operator/scheduler/configuration")).await?;
    for (key, is_set) in
        [("pause_placement", settings.pause_placement), ("reject_claims", settings.reject_claims)]
    {
        ensure!(!is_set, "{key} is on: lift it with `sandfleet operator scheduler set {key}=false`");
    }
    Ok(format!("it places by {}", settings.algorithm))
}

async fn check_plans(client: &Client) -> anyhow::Result<String> {
    let pools = client.all::<Pool>(&Call::get("pools")).await?.items;
    for Pool { id, .. } in &pools {
        let plan: Plan = client.call(&Call::get(format_args!("pools/{id}/plan"))).await?;
        ensure!(plan.warnings.is_empty(), "pool {id}: {}", plan.warnings.join("; "));
    }
    let scaled = pools.iter().filter(|pool| !pool.settings.groups.is_empty()).count();
    Ok(format!("{scaled} of {} pools are scaled, and no plan has a warning", pools.len()))
}

async fn check_nats(global: &Global) -> anyhow::Result<String> {
    let (url, region) = global.bus_with_token()?;
    let bus = Bus::connect(&url, region, "sandfleet doctor").await?;
    if let Some(token) = &bus.token {
        return Ok(format!("version {} at {url} accepts token {token}", bus.nats.server_info().version));
    }
    let account = bus
        .jetstream()
        .query_account()
        .await
        .context("JetStream does not answer: turn it on for this account")?;
    Ok(format!(
        "version {} at {url}, with {} MiB stored",
        bus.nats.server_info().version,
        account.storage >> 20
    ))
}

async fn check_fsync(global: &Global, url: &SecretString) -> anyhow::Result<String> {
    let url = global.nats_url(url)?;
    let bus = Bus::connect(&url, Default::default(), "sandfleet doctor").await?;
    let unsynced = System(bus).nodes_without_fsync().await?;
    ensure!(
        unsynced.is_empty(),
        "NATS acknowledges writes before they are on disk, on {}: set `sync_interval: always` in its jetstream block",
        unsynced.join(" and ")
    );
    Ok("NATS syncs every write before it acknowledges it".to_owned())
}
