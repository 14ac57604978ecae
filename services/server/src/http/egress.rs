//! `/v1/sandboxes/{id}/egress`

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use sandfleet_events::{ApiError, Egress, EgressStatus, Encoding, SandboxId};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, json, ok};
use super::parameters::{AsTenant, Confirmation, InPath, Stale};
use super::request::{Id, Query, State, read_bytes};
use crate::state::Api;

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new().routes(routes!(get, change))
}

/// Read what a sandbox may reach, and what it was refused
#[utoipa::path(get, path = "/v1/sandboxes/{id}/egress", operation_id = "get_egress", tag = "sandboxes",
    params(InPath, AsTenant, Stale),
    responses((status = 200, body = EgressStatus, description = "With the network `none`, it is denied everything")))]
async fn get(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    ok(&api.egress(&query.key(id), query.finish()?).await?)
}

/// Replace a sandbox's lists and headers
///
/// What is left out is cleared, so `{}` lifts all its own limits. It needs the network `outbound`. A paused sandbox
/// stays paused.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/egress", operation_id = "change_egress", tag = "sandboxes",
    request_body = Egress, params(InPath, AsTenant, Confirmation),
    responses(
        (status = 200, body = EgressStatus, description = "It cannot run under the earlier lists any more"),
        (status = 202, body = EgressStatus, description = "It is recorded, and the worker has not confirmed it yet")))]
async fn change(api: State, Id(id): Id<SandboxId>, mut query: Query, body: Body) -> Answer {
    let body = read_bytes(body).await?;
    // Elsewhere no body counts as `{}`. Here a script's empty variable would open the sandbox.
    if body.trim_ascii().is_empty() {
        return Err(ApiError::invalid("the body is empty: send the lists, or {} to clear them").into());
    }
    let egress: Egress = Encoding::Json.decode(&body)?;
    let timeout = query.duration("timeout")?;
    query.finish()?;
    let status = api.change_egress(&query.caller, query.key(id), egress, timeout).await?;
    Ok(json(if status.confirmed { StatusCode::OK } else { StatusCode::ACCEPTED }, &status))
}
