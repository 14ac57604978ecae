//! `/v1/operator`, but for backups.

use axum::body::Body;
use axum::http::StatusCode;
use sandfleet_events::{
    ApiError, AutopilotSettings, Health, Peer, RaftConfiguration, SchedulerSettings, Versioned,
};
use sandfleet_model::Control;

use super::answer::{Answer, json, ok};
use super::parameters::{Cas, Stale};
use super::request::{Query, State, read_json};

/// Read the scheduler's configuration
#[utoipa::path(get, path = "/v1/operator/scheduler/configuration", operation_id = "get_scheduler", tag = "operator",
    params(Stale), responses((status = 200, body = Versioned<SchedulerSettings>, description = "The configuration")))]
pub(super) async fn scheduler(api: State, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.scheduler())
}

/// Change the scheduler's configuration. Omitted fields keep their values
#[utoipa::path(put, path = "/v1/operator/scheduler/configuration", tag = "operator", request_body = SchedulerSettings,
    params(Cas), responses((status = 200, body = Versioned<SchedulerSettings>, description = "The configuration")))]
pub(super) async fn configure_scheduler(api: State, mut query: Query, body: Body) -> Answer {
    let changes = read_json(body).await?;
    let cas = query.number("cas")?;
    query.finish()?;
    api.fleet(&query.caller).await?.control(Control::ConfigureScheduler { changes, cas }).await?;
    ok(&api.view.scheduler())
}

/// The same as PUT
#[utoipa::path(post, path = "/v1/operator/scheduler/configuration", tag = "operator", request_body = SchedulerSettings,
    params(Cas), responses((status = 200, body = Versioned<SchedulerSettings>, description = "The configuration")))]
pub(super) async fn post_scheduler(api: State, query: Query, body: Body) -> Answer {
    configure_scheduler(api, query, body).await
}

/// Read autopilot's configuration
#[utoipa::path(get, path = "/v1/operator/autopilot/configuration", operation_id = "get_autopilot", tag = "operator",
    params(Stale), responses((status = 200, body = Versioned<AutopilotSettings>, description = "The configuration")))]
pub(super) async fn autopilot(api: State, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.autopilot())
}

/// Change autopilot's configuration. Omitted fields keep their values
#[utoipa::path(put, path = "/v1/operator/autopilot/configuration", tag = "operator", request_body = AutopilotSettings,
    params(Cas), responses((status = 200, body = Versioned<AutopilotSettings>, description = "The configuration")))]
pub(super) async fn configure_autopilot(api: State, mut query: Query, body: Body) -> Answer {
    let changes = read_json(body).await?;
    let cas = query.number("cas")?;
    query.finish()?;
    api.configure_autopilot(&query.caller, changes, cas).await?;
    ok(&api.view.autopilot())
}

/// Read the health of NATS's peers and of the servers. It answers with no leader too
#[utoipa::path(get, path = "/v1/operator/autopilot/health", operation_id = "get_health", tag = "operator",
    responses((status = 200, body = Health, description = "All are healthy"), (status = 429, body = Health, description = "Some are not")))]
pub(super) async fn health(api: State, query: Query) -> Answer {
    query.finish()?;
    let health = api.new_survey().await.health(&api.view.autopilot().settings);
    Ok(json(if health.healthy { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }, &health))
}

/// List NATS's peers
#[utoipa::path(get, path = "/v1/operator/raft/configuration", operation_id = "list_peers", tag = "operator",
    params(Stale), responses((status = 200, body = RaftConfiguration, description = "The peers")))]
pub(super) async fn peers(api: State, query: Query) -> Answer {
    ok(&api.raft_configuration(query.finish()?).await?)
}

/// Remove a NATS peer for good, or forget a dead server
#[utoipa::path(delete, path = "/v1/operator/raft/peer", tag = "operator",
    params(("id" = Option<String>, Query, description = "Its id, or its name"), ("address" = Option<String>, Query)),
    responses((status = 200, body = Peer, description = "The peer as it was last")))]
pub(super) async fn remove_peer(api: State, mut query: Query) -> Answer {
    let mut given = |name| {
        query.text(name).map(|text| text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()))
    };
    let id = given("id")?;
    let address = given("address")?;
    query.finish()?;
    if id.is_some() == address.is_some() {
        return Err(ApiError::invalid("name the peer by exactly one of ?id and ?address").into());
    }
    ok(&api.remove_peer(&query.caller, id, address).await?)
}
