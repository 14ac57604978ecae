//! A view at a glance. Workers come as columns, so that ten thousand are cheap to poll.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Binding, PoolId, Resources, Sandbox, SandboxId, TenantId, Timestamp, Worker, WorkerId,
    WorkerState, WorkerStatus,
};
use sandfleet_model::{SandboxRecord, View};
use serde::Serialize;
use utoipa::ToSchema;

use super::json::Json;
use super::totals::Totals;

const MAX_LISTED_CLAIMS: usize = 200;
const MAX_REASONS: usize = 100;

pub(crate) enum Subject {
    Fleet,
    Worker(WorkerId),
}

impl Subject {
    /// May look at every worker and sandbox, so call this where blocking is allowed.
    pub fn describe(&self, view: &View) -> Result<Json, ApiError> {
        Ok(match self {
            Self::Fleet => Json::of(&Overview::of(view)),
            Self::Worker(id) => Json::of(&WorkerReport {
                worker: view.worker(id)?,
                sandboxes: view.list_bindings(id, None, None)?.items,
            }),
        })
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct WorkerReport {
    worker: Worker,
    /// The first 1,000.
    sandboxes: Vec<Binding>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Census)]
pub(crate) struct Overview {
    /// The last event that it has, and when that was written.
    index: u64,
    at: Timestamp,
    is_placement_paused: bool,
    totals: Totals,
    /// Each capacity that some worker has.
    shapes: Vec<Resources>,
    /// Those that have workers, by name.
    pools: Vec<PoolColumns>,
    /// Why claims wait: the first 100 reasons met, the most common first.
    waiting_reasons: Vec<WaitingReason>,
    /// The 200 that have waited longest.
    waiting_claims: Vec<WaitingClaim>,
}

/// Each list has one entry for each worker, in the same order.
#[derive(Default, Serialize, ToSchema)]
pub(crate) struct PoolColumns {
    pool: PoolId,
    /// Shorter ones first, so that numbered workers are in order.
    ids: Vec<WorkerId>,
    conditions: Vec<Condition>,
    /// Its capacity, as a place in `shapes`.
    shapes: Vec<usize>,
    /// These three are what is allocated.
    cpu_millis: Vec<u32>,
    memory_mib: Vec<u32>,
    slots: Vec<u32>,
}

/// The one thing most worth knowing of a worker.
#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Condition {
    Active,
    SetAside,
    Cordoned,
    Draining,
    NotReady,
    Lost,
    Retired,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct WaitingReason {
    pool: PoolId,
    /// Null for claims that the planner has yet to look at.
    message: Option<String>,
    count: u64,
    /// When the longest wait began.
    since: Timestamp,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct WaitingClaim {
    id: SandboxId,
    tenant: TenantId,
    pool: PoolId,
    priority: u32,
    size: Resources,
    created_at: Timestamp,
    /// When it was claimed, or else resumed.
    since: Timestamp,
    message: Option<String>,
}

impl Condition {
    fn of(status: &WorkerStatus) -> Self {
        match status.state {
            WorkerState::Retired => Self::Retired,
            _ if status.lost => Self::Lost,
            _ if !status.ready => Self::NotReady,
            WorkerState::Draining => Self::Draining,
            WorkerState::Cordoned => Self::Cordoned,
            _ if status.set_aside_until.is_some() => Self::SetAside,
            _ => Self::Active,
        }
    }
}

impl Overview {
    fn of(view: &View) -> Self {
        let head = view.position().head;
        let mut workers = view.workers().collect::<Vec<_>>();
        workers.sort_by_key(|worker| worker.id.as_str().len());
        let totals = workers.iter().map(Totals::of).reduce(|sum, one| sum.combine(one, u64::saturating_add));
        let totals = totals.unwrap_or_default().with_demand_of(view);
        let (shapes, pools) = columns(workers);
        // Finding them takes a pass over all sandboxes.
        let (waiting_reasons, waiting_claims) =
            if totals.waiting > 0 { waiting(view.waiting_claims()) } else { Default::default() };
        Self {
            index: head.index,
            at: head.at,
            is_placement_paused: view.scheduler().settings.pause_placement,
            totals,
            shapes,
            pools,
            waiting_reasons,
            waiting_claims,
        }
    }
}

fn columns(workers: Vec<Worker>) -> (Vec<Resources>, Vec<PoolColumns>) {
    let mut shapes = Vec::new();
    let mut places = HashMap::new();
    let mut pools = BTreeMap::new();
    for Worker { id, pool, status, .. } in workers {
        let columns = pools.entry(pool.clone()).or_insert_with(|| PoolColumns { pool, ..Default::default() });
        columns.ids.push(id);
        columns.conditions.push(Condition::of(&status));
        columns.shapes.push(*places.entry(status.capacity).or_insert_with(|| {
            shapes.push(status.capacity);
            shapes.len() - 1
        }));
        columns.cpu_millis.push(status.allocated.cpu_millis);
        columns.memory_mib.push(status.allocated.memory_mib);
        columns.slots.push(status.allocated.slots);
    }
    (shapes, pools.into_values().collect())
}

fn waiting(oldest_first: Vec<Arc<SandboxRecord>>) -> (Vec<WaitingReason>, Vec<WaitingClaim>) {
    let mut reasons = Vec::<WaitingReason>::new();
    let mut claims = Vec::new();
    for record in oldest_first {
        let since = record.waiting_since();
        let Sandbox { id, tenant, created_at, spec, status, .. } = record.show();
        let pool = spec.pool.clone();
        let message = status.message;
        match reasons.iter().position(|reason| reason.pool == pool && reason.message == message) {
            Some(place) => reasons[place].count += 1,
            None if reasons.len() < MAX_REASONS => {
                let pool = pool.clone();
                let message = message.clone();
                reasons.push(WaitingReason { pool, message, count: 1, since });
            }
            None => {}
        }
        if claims.len() < MAX_LISTED_CLAIMS {
            let priority = spec.priority;
            let size = spec.size();
            claims.push(WaitingClaim { id, tenant, pool, priority, size, created_at, since, message });
        }
    }
    reasons.sort_by_key(|reason| Reverse(reason.count));
    (reasons, claims)
}
