//! `/v1/webhooks`

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use sandfleet_events::{IssuedWebhook, NewWebhook, Page, Webhook, WebhookChanges, WebhookId, WebhookKey};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, json, ok};
use super::parameters::{AsTenant, InPath, Paged, Stale};
use super::request::{Id, Query, State, read_json};
use crate::state::Api;

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new().routes(routes!(create, list)).routes(routes!(get, update, delete))
}

/// Create a webhook. An admin's gets every tenant's events and the fleet's, unless it names a tenant
#[utoipa::path(post, path = "/v1/webhooks", operation_id = "create_webhook", tag = "webhooks", request_body = NewWebhook,
    params(AsTenant), responses((status = 201, body = IssuedWebhook, description = "The webhook, with its secret")))]
async fn create(api: State, query: Query, body: Body) -> Answer {
    let wanted = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::CREATED, &api.create_webhook(&query.caller, query.tenant.clone(), wanted).await?))
}

/// List webhooks, by id
#[utoipa::path(get, path = "/v1/webhooks", operation_id = "list_webhooks", tag = "webhooks",
    params(AsTenant, Paged, Stale), responses((status = 200, body = Page<Webhook>, description = "One page")))]
async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_webhooks(query.tenant.as_ref(), size, token.as_deref())?)
}

/// Read a webhook, and how its deliveries have gone
#[utoipa::path(get, path = "/v1/webhooks/{id}", operation_id = "get_webhook", tag = "webhooks",
    params(InPath, AsTenant, Stale), responses((status = 200, body = Webhook, description = "The webhook")))]
async fn get(api: State, Id(id): Id<WebhookId>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.webhook(query.tenant.as_ref(), &id)?)
}

/// Change a webhook, and try what waits again at once
#[utoipa::path(put, path = "/v1/webhooks/{id}", operation_id = "update_webhook", tag = "webhooks",
    request_body = WebhookChanges, params(InPath, AsTenant),
    responses((status = 200, body = Webhook, description = "The webhook")))]
async fn update(api: State, Id(id): Id<WebhookId>, query: Query, body: Body) -> Answer {
    let changes = read_json(body).await?;
    query.finish()?;
    ok(&api.update_webhook(&query.caller, WebhookKey { tenant: query.tenant.clone(), id }, changes).await?)
}

/// Delete a webhook, with the events that wait for it
#[utoipa::path(delete, path = "/v1/webhooks/{id}", operation_id = "delete_webhook", tag = "webhooks",
    params(InPath, AsTenant), responses((status = 200, body = Webhook, description = "The webhook as it was")))]
async fn delete(api: State, Id(id): Id<WebhookId>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.delete_webhook(&query.caller, WebhookKey { tenant: query.tenant.clone(), id }).await?)
}
