//! `/v1/pools`

use axum::body::Body;
use sandfleet_events::executor::{Inventory, Machine, MachineState};
use sandfleet_events::{GroupId, Page, Plan, Pool, PoolId, PoolSettings, WorkerId};
use serde::Deserialize;
use utoipa::ToSchema;

use super::answer::{Answer, ok};
use super::parameters::{Cas, Paged, PoolInPath, Stale};
use super::request::{Id, Query, State, read_json, read_no_fields};

/// List pools, by name
#[utoipa::path(get, path = "/v1/pools", operation_id = "list_pools", tag = "pools",
    params(Paged, Stale), responses((status = 200, body = Page<Pool>, description = "One page")))]
pub(super) async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_pools(size, token.as_deref())?)
}

/// Read a pool's settings and groups
#[utoipa::path(get, path = "/v1/pools/{pool}", operation_id = "get_pool", tag = "pools",
    params(PoolInPath, Stale), responses((status = 200, body = Pool, description = "The pool")))]
pub(super) async fn get(api: State, Id(pool): Id<PoolId>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.pool(&pool)?)
}

/// Create a pool, or change its settings. Omitted fields keep their values, and `groups` replaces all groups
#[utoipa::path(put, path = "/v1/pools/{pool}", operation_id = "configure_pool", tag = "pools", request_body = PoolSettings,
    params(PoolInPath, Cas),
    responses((status = 200, body = Pool, description = "The pool")))]
pub(super) async fn configure(api: State, Id(pool): Id<PoolId>, mut query: Query, body: Body) -> Answer {
    let changes = read_json(body).await?;
    let cas = query.number("cas")?;
    query.finish()?;
    api.fleet(&query.caller).await?.configure(pool.clone(), changes, cas).await?;
    ok(&api.view.pool(&pool)?)
}

/// Read a pool's present plan
#[utoipa::path(get, path = "/v1/pools/{pool}/plan", operation_id = "get_plan", tag = "pools",
    params(PoolInPath), responses((status = 200, body = Plan, description = "The plan")))]
pub(super) async fn plan(api: State, Id(pool): Id<PoolId>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.fleet(&query.caller).await?.plan(pool).await?)
}

/// Report every machine that the pool has
#[utoipa::path(put, path = "/v1/pools/{pool}/machines", operation_id = "report_machines", tag = "pools", request_body = StrictInventory,
    params(PoolInPath), responses((status = 200, body = Plan, description = "The plan that follows from it")))]
pub(super) async fn machines(api: State, Id(pool): Id<PoolId>, query: Query, body: Body) -> Answer {
    let inventory: StrictInventory = read_json(body).await?;
    query.finish()?;
    api.report_machines(&query.caller, pool.clone(), inventory.into()).await?;
    ok(&api.fleet(&query.caller).await?.plan(pool).await?)
}

/// Replace every machine that the pool has now, and end no sandbox
#[utoipa::path(post, path = "/v1/pools/{pool}/roll", operation_id = "roll_pool", tag = "pools",
    params(PoolInPath), responses((status = 200, body = Plan, description = "The plan, as the roll begins")))]
pub(super) async fn roll(api: State, Id(pool): Id<PoolId>, query: Query, body: Body) -> Answer {
    read_no_fields(body).await?;
    query.finish()?;
    ok(&api.fleet(&query.caller).await?.roll(pool).await?)
}

/// Every machine that an executor has made for a pool, and that still exists.
// The bus passes over unknown fields and states. A request is told of them.
#[derive(Deserialize, ToSchema)]
#[schema(as = Inventory)]
#[serde(deny_unknown_fields)]
struct StrictInventory {
    machines: Vec<StrictMachine>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = Machine)]
#[serde(deny_unknown_fields)]
struct StrictMachine {
    /// Also its worker's id.
    id: WorkerId,
    group: GroupId,
    state: KnownState,
    /// Why it is `failed`, such as a type that is sold out. The plan shows the first 240 characters, and the log
    /// keeps them.
    reason: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = MachineState)]
#[serde(rename_all = "snake_case")]
enum KnownState {
    Booting,
    Running,
    /// It could not be created, or has stopped.
    Failed,
}

impl From<StrictInventory> for Inventory {
    fn from(inventory: StrictInventory) -> Self {
        let machines = inventory.machines.into_iter().map(|StrictMachine { id, group, state, reason }| {
            let state = match state {
                KnownState::Booting => MachineState::Booting,
                KnownState::Running => MachineState::Running,
                KnownState::Failed => return Machine::failed(id, group, &reason.unwrap_or_default()),
            };
            Machine::new(id, group, state)
        });
        Self::new(machines.collect())
    }
}
