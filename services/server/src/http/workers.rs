//! `/v1/workers`

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use sandfleet_events::{Binding, Drain, NewWorker, Page, PoolId, UidGuard, Worker, WorkerId, WorkerUpdate};
use sandfleet_model::Operation;

use super::answer::{Answer, json, ok};
use super::parameters::{InPath, Paged, Stale};
use super::request::{Id, Query, State, read_json};

/// Register a worker ahead of its first heartbeat
#[utoipa::path(post, path = "/v1/workers", operation_id = "register_worker", tag = "workers", request_body = NewWorker,
    responses((status = 201, body = Worker, description = "Nothing is placed on it until it reports capacity")))]
pub(super) async fn register(api: State, query: Query, body: Body) -> Answer {
    let worker = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::CREATED, &api.fleet(&query.caller).await?.register(worker).await?))
}

/// List workers, by id
#[utoipa::path(get, path = "/v1/workers", operation_id = "list_workers", tag = "workers",
    params(("pool" = Option<PoolId>, Query), Paged, Stale), responses((status = 200, body = Page<Worker>, description = "One page")))]
pub(super) async fn list(api: State, mut query: Query) -> Answer {
    let pool = query.take::<PoolId>("pool")?;
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_workers(pool.as_ref(), size, token.as_deref())?)
}

/// Read a worker
#[utoipa::path(get, path = "/v1/workers/{id}", operation_id = "get_worker", tag = "workers",
    params(InPath, Stale), responses((status = 200, body = Worker, description = "The worker")))]
pub(super) async fn get(api: State, Id(id): Id<WorkerId>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.worker(&id)?)
}

/// List a worker's bindings
#[utoipa::path(get, path = "/v1/workers/{id}/sandboxes", operation_id = "list_bindings", tag = "workers",
    params(InPath, Paged, Stale), responses((status = 200, body = Page<Binding>, description = "One page")))]
pub(super) async fn bindings(api: State, Id(id): Id<WorkerId>, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_bindings(&id, size, token.as_deref())?)
}

/// Change a worker's labels, or raise its epoch
#[utoipa::path(put, path = "/v1/workers/{id}", operation_id = "update_worker", tag = "workers", request_body = WorkerUpdate,
    params(InPath), responses((status = 200, body = Worker, description = "The worker")))]
pub(super) async fn update(api: State, Id(id): Id<WorkerId>, query: Query, body: Body) -> Answer {
    operate(api, id, query, Operation::Update(read_json(body).await?)).await
}

/// Crash a worker's sandboxes, and remove it
#[utoipa::path(delete, path = "/v1/workers/{id}", operation_id = "delete_worker", tag = "workers",
    params(InPath, ("uid" = Option<String>, Query), ("version" = Option<u64>, Query)),
    responses((status = 200, body = Worker, description = "The worker as it was last")))]
pub(super) async fn delete(api: State, Id(id): Id<WorkerId>, mut query: Query) -> Answer {
    let operation = Operation::Delete { uid: query.text("uid")?, version: query.number("version")? };
    operate(api, id, query, operation).await
}

/// Stop placements on a worker
#[utoipa::path(post, path = "/v1/workers/{id}/cordon", tag = "workers", request_body = UidGuard,
    params(InPath), responses((status = 200, body = Worker, description = "The worker")))]
pub(super) async fn cordon(api: State, Id(id): Id<WorkerId>, query: Query, body: Body) -> Answer {
    let UidGuard { uid, .. } = read_json(body).await?;
    operate(api, id, query, Operation::Cordon { uid }).await
}

/// Allow placements on a cordoned, draining or retired worker
#[utoipa::path(post, path = "/v1/workers/{id}/uncordon", tag = "workers", request_body = UidGuard,
    params(InPath), responses((status = 200, body = Worker, description = "The worker")))]
pub(super) async fn uncordon(api: State, Id(id): Id<WorkerId>, query: Query, body: Body) -> Answer {
    let UidGuard { uid, .. } = read_json(body).await?;
    operate(api, id, query, Operation::Uncordon { uid }).await
}

/// Cordon a worker, and retire it once it is empty
#[utoipa::path(post, path = "/v1/workers/{id}/drain", tag = "workers", request_body = Drain,
    params(InPath), responses((status = 200, body = Worker, description = "The worker")))]
pub(super) async fn drain(api: State, Id(id): Id<WorkerId>, query: Query, body: Body) -> Answer {
    let Drain { uid, deadline_seconds, .. } = read_json(body).await?;
    operate(api, id, query, Operation::Drain { uid, within: deadline_seconds.map(Duration::from_secs) }).await
}

async fn operate(api: State, id: WorkerId, query: Query, operation: Operation) -> Answer {
    query.finish()?;
    ok(&api.fleet(&query.caller).await?.operate(id, operation).await?)
}
