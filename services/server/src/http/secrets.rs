//! `/v1/secrets`

use std::sync::Arc;

use axum::body::Body;
use sandfleet_events::{NewSecret, Page, Secret, SecretName, TenantId};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, ok};
use super::parameters::{AsTenant, InPath, Paged, Stale};
use super::request::{Id, Query, State, read_json};
use crate::state::Api;

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new().routes(routes!(list)).routes(routes!(get, save, delete))
}

/// List one tenant's secrets by name, without their values
#[utoipa::path(get, path = "/v1/secrets", operation_id = "list_secrets", tag = "secrets",
    params(("tenant" = Option<TenantId>, Query, description = "Act as this tenant, and not as `default`."), Paged, Stale),
    responses((status = 200, body = Page<Secret>, description = "One page")))]
async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_secrets(&query.acting_tenant(), size, token.as_deref())?)
}

/// Read when a secret was set. No route gives its value
#[utoipa::path(get, path = "/v1/secrets/{id}", operation_id = "get_secret", tag = "secrets",
    params(InPath, AsTenant, Stale), responses((status = 200, body = Secret, description = "The secret")))]
async fn get(api: State, Id(name): Id<SecretName>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.secret(&query.acting_tenant(), &name)?)
}

/// Store a secret, or give it a new value
///
/// The workers of running sandboxes that use it are sent the value at once.
#[utoipa::path(put, path = "/v1/secrets/{id}", operation_id = "save_secret", tag = "secrets", request_body = NewSecret,
    params(InPath, AsTenant,
        ("cas" = Option<u64>, Query, description = "Act only if this is its present `version`. With 0, it must be new.")),
    responses((status = 200, body = Secret, description = "The secret, without its value")))]
async fn save(api: State, Id(name): Id<SecretName>, mut query: Query, body: Body) -> Answer {
    let secret: NewSecret = read_json(body).await?;
    let cas = query.number("cas")?;
    query.finish()?;
    ok(&api.save_secret(&query.caller, query.acting_tenant(), name, secret, cas).await?)
}

/// Delete a secret
///
/// Sandboxes that use it run on, and their requests go without its header.
#[utoipa::path(delete, path = "/v1/secrets/{id}", operation_id = "delete_secret", tag = "secrets",
    params(InPath, AsTenant), responses((status = 200, body = Secret, description = "The secret as it was")))]
async fn delete(api: State, Id(name): Id<SecretName>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.delete_secret(&query.caller, query.acting_tenant(), name).await?)
}
