//! What `/metrics` shows: the counters, and gauges that are made anew for each scrape. Only the leader shows the fleet,
//! so that no sum counts it twice. No label's value comes from a caller, except the names of at most 64 pools and 64 regions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use prometheus::{GaugeVec, IntCounterVec, Registry, Result, TextEncoder, opts};
use sandfleet_events::{Plan, PoolId, SandboxState, Standing, WarmPool, WorkerState};
use sandfleet_model::{Caller, Occupancy};
use strum::VariantNames;
use tokio::time::timeout;

use crate::metrics::ACTIVITY;
use crate::state::{Api, Freshness};

const MAX_POOLS: usize = 64;
/// No pool's name starts with `_`.
const OTHER_POOLS: &str = "_other";
const RESOURCES: [&str; 3] = ["cpu_millis", "memory_mib", "slots"];
/// A scrape is needed most when something hangs, so it leaves out what takes longer.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(3);

struct Gauges<'a>(&'a Registry);

impl Gauges<'_> {
    /// Gives the function that sets one series.
    fn gauge<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
    ) -> Result<impl Fn([&str; N], f64) + use<N>> {
        let series = GaugeVec::new(opts!(name, help), &labels)?;
        self.0.register(Box::new(series.clone()))?;
        Ok(move |values: [&str; N], value| series.with_label_values(&values).set(value))
    }

    fn value(&self, name: &str, help: &str, value: impl Into<f64>) -> Result<()> {
        self.gauge(name, help, [])?([], value.into());
        Ok(())
    }
}

impl Api {
    /// In Prometheus's text format.
    pub async fn metrics(&self) -> Result<String> {
        let registry =
            Registry::new_custom(None, Some([("region".to_owned(), self.region.to_string())].into()))?;
        ACTIVITY.register(&registry)?;
        describe(self, &registry).await?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

async fn describe(api: &Api, registry: &Registry) -> Result<()> {
    let gauges = Gauges(registry);
    describe_server(api, &gauges)?;
    let (regions, fleet) = tokio::join!(
        timeout(SCRAPE_TIMEOUT, api.describe_regions()),
        timeout(SCRAPE_TIMEOUT, read_fleet(api))
    );
    let reach = gauges.gauge(
        "sandfleet_region_reachable",
        "1 if calls can be forwarded to that region.",
        ["peer"],
    )?;
    let stale = gauges.gauge(
        "sandfleet_region_stale",
        "1 if the copy of that region's log is not up to date.",
        ["peer"],
    )?;
    let seconds = gauges.gauge(
        "sandfleet_replication_lag_seconds",
        "How far the copy of that region's log is behind.",
        ["peer"],
    )?;
    let events = gauges.gauge(
        "sandfleet_replication_lag_events",
        "Events that the copy is known to lack.",
        ["peer"],
    )?;
    for region in regions.unwrap_or_default() {
        let peer = [region.name.as_str()];
        reach(peer, region.reachable.into());
        stale(peer, region.stale.into());
        seconds(peer, region.lag_seconds);
        events(peer, region.lag_events as f64);
    }
    let Ok(Some((pools, plans))) = fleet else { return Ok(()) };
    let is_paused = api.view.scheduler().settings.pause_placement;
    gauges.value("sandfleet_placement_paused", "1 while an operator has paused placement.", is_paused)?;
    describe_storage(api, &gauges)?;
    describe_pools(&pools, &gauges)?;
    describe_plans(&plans, &gauges)
}

fn describe_server(api: &Api, gauges: &Gauges<'_>) -> Result<()> {
    let status = api.status();
    let head = api.view.position().head;
    gauges.gauge("sandfleet_server_info", "Always 1.", ["version"])?([env!("CARGO_PKG_VERSION")], 1.0);
    gauges.value("sandfleet_server_is_leader", "1 if this server leads.", status.is_leader)?;
    gauges.value("sandfleet_log_index", "The last event that this server has applied.", head.index as f64)?;
    gauges.value("sandfleet_log_term", "It rises with each election.", head.term as f64)?;
    if let Some(fill) = api.store.fill() {
        gauges.value("sandfleet_store_used_bytes", "What the fullest NATS node stores.", fill.used as f64)?;
        gauges.value("sandfleet_store_limit_bytes", "What that node may store.", fill.limit as f64)?;
    }
    let is_failing = status.is_leader && api.store.archived.error().is_some();
    gauges.value(
        "sandfleet_archive_failing",
        "1 while the leader cannot archive the log in S3.",
        is_failing,
    )?;
    let survey = api.survey.borrow().clone();
    gauges.value(
        "sandfleet_log_lag_frames",
        "Frames of its own region that this server lacks.",
        survey.own_lag as f64,
    )?;
    if survey.began.is_some() {
        let health = survey.health(&api.view.autopilot().settings);
        gauges.value(
            "sandfleet_cluster_healthy",
            "1 if autopilot finds every peer and server healthy.",
            health.healthy,
        )?;
        gauges.value(
            "sandfleet_cluster_failure_tolerance",
            "NATS nodes that may fail.",
            health.failure_tolerance as f64,
        )?;
    }
    let drops = IntCounterVec::new(
        opts!("sandfleet_dropped_messages_total", "Messages that were dropped."),
        &["kind"],
    )?;
    for (kind, total) in api.link().map(|link| link.bus.drops.totals()).unwrap_or_default() {
        drops.with_label_values(&[kind]).inc_by(total);
    }
    gauges.0.register(Box::new(drops))
}

fn describe_storage(api: &Api, gauges: &Gauges<'_>) -> Result<()> {
    let bytes = api.view.total_checkpoint_bytes();
    gauges.value("sandfleet_checkpoint_bytes", "What checkpoints take in the blob store.", bytes as f64)?;
    let Ok(config) = api.blobs.config() else { return Ok(()) };
    let is_in_nats = config.bucket.is_none() || config.is_draining;
    let share_of_nats = api.store.fill().filter(|_| is_in_nats).map_or(u64::MAX, |fill| fill.limit / 2);
    gauges.value(
        "sandfleet_blob_limit_bytes",
        "What layers and checkpoints may take together.",
        share_of_nats.min(config.limits.max_mib(!is_in_nats) << 20) as f64,
    )
}

type Pools = BTreeMap<Option<PoolId>, Occupancy>;

async fn read_fleet(api: &Api) -> Option<(Pools, Vec<Arc<Plan>>)> {
    api.is_leader().then_some(())?;
    let fleet = api.fleet(&Caller::default()).await.ok()?;
    let pools = api.scan(Freshness::Stale, |view| view.occupancy(MAX_POOLS)).await.ok()?;
    let plans =
        join_all(pools.keys().flatten().map(|pool| timeout(SCRAPE_TIMEOUT / 2, fleet.plan(pool.clone()))))
            .await;
    Some((pools, plans.into_iter().flatten().flatten().collect()))
}

fn describe_pools(pools: &Pools, gauges: &Gauges<'_>) -> Result<()> {
    let waiting = gauges.gauge("sandfleet_claims_waiting", "The depth of the queue.", ["pool"])?;
    let oldest = gauges.gauge(
        "sandfleet_oldest_waiting_claim_seconds",
        "The age of the oldest claim that waits.",
        ["pool"],
    )?;
    let sandboxes =
        gauges.gauge("sandfleet_sandboxes", "Sandboxes that are on a worker.", ["pool", "state"])?;
    let hibernated = gauges.gauge(
        "sandfleet_hibernated_sandboxes",
        "Paused sandboxes that are on no worker.",
        ["pool"],
    )?;
    let unsaved = gauges.gauge(
        "sandfleet_unsaved_sandboxes",
        "Paused sandboxes that are to be saved, and are not yet.",
        ["pool"],
    )?;
    let workers = gauges.gauge("sandfleet_workers", "Workers.", ["pool", "state", "ready"])?;
    let capacity =
        gauges.gauge("sandfleet_capacity", "What the ready workers offer.", ["pool", "resource"])?;
    let allocated = gauges.gauge("sandfleet_allocated", "What is taken of that.", ["pool", "resource"])?;
    for (pool, counts) in pools {
        let pool = pool.as_ref().map_or(OTHER_POOLS, PoolId::as_str);
        let in_state = |state| counts.sandboxes.get(&state).copied().unwrap_or(0) as f64;
        waiting([pool], counts.waiting as f64);
        hibernated([pool], counts.hibernated as f64);
        unsaved([pool], counts.unsaved as f64);
        oldest(
            [pool],
            counts.oldest_waiting.map_or(0.0, |since| crate::clock::now().since(since).as_secs_f64()),
        );
        for state in [SandboxState::Starting, SandboxState::Running, SandboxState::Paused] {
            sandboxes([pool, state.into()], in_state(state));
        }
        for state in WorkerState::VARIANTS.iter().filter_map(|name| name.parse::<WorkerState>().ok()) {
            for is_ready in [true, false] {
                let count = counts.workers.get(&(state, is_ready)).copied().unwrap_or(0);
                workers([pool, state.into(), &is_ready.to_string()], count as f64);
            }
        }
        for (position, resource) in RESOURCES.into_iter().enumerate() {
            capacity([pool, resource], counts.capacity[position] as f64);
            allocated([pool, resource], counts.allocated[position] as f64);
        }
    }
    Ok(())
}

fn describe_plans(plans: &[Arc<Plan>], gauges: &Gauges<'_>) -> Result<()> {
    let desired = gauges.gauge(
        "sandfleet_machines_desired",
        "Machines that the planner wants in service.",
        ["pool"],
    )?;
    let machines =
        gauges.gauge("sandfleet_machines", "Machines that the planner knows.", ["pool", "standing"])?;
    let warnings =
        gauges.gauge("sandfleet_plan_warnings", "What `sandfleet pool plan` warns of.", ["pool"])?;
    let age = gauges.gauge(
        "sandfleet_inventory_age_seconds",
        "Since the executor last reported. 0 if none has.",
        ["pool"],
    )?;
    let warm =
        gauges.gauge("sandfleet_warm_sandboxes", "Warm sandboxes of all templates.", ["pool", "stage"])?;
    for plan in plans {
        let pool = plan.pool.as_str();
        let sum = |count: fn(&WarmPool) -> u32| plan.warm.iter().map(count).sum::<u32>().into();
        warm([pool, "wanted"], sum(|template| template.wanted));
        warm([pool, "placed"], sum(|template| template.placed));
        warm([pool, "ready"], sum(|template| template.ready));
        desired([pool], plan.desired.into());
        warnings([pool], plan.warnings.len() as f64);
        age([pool], plan.inventory_at.map_or(0.0, |at| crate::clock::now().since(at).as_secs_f64()));
        for &standing in Standing::VARIANTS {
            let count =
                plan.machines.iter().filter(|machine| <&str>::from(machine.standing) == standing).count();
            machines([pool, standing], count as f64);
        }
    }
    Ok(())
}
