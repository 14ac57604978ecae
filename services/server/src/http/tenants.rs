//! `/v1/tenants`

use axum::body::Body;
use sandfleet_events::{Page, Tenant, TenantId, TenantLimits};
use sandfleet_model::Control;

use super::answer::{Answer, ok};
use super::parameters::{Cas, InPath, Paged, Stale};
use super::request::{Id, Query, State, read_json};

/// List tenants, by name
#[utoipa::path(get, path = "/v1/tenants", operation_id = "list_tenants", tag = "tenants",
    params(Paged, Stale), responses((status = 200, body = Page<Tenant>, description = "One page")))]
pub(super) async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_tenants(size, token.as_deref())?)
}

/// Read a tenant's limits and usage
#[utoipa::path(get, path = "/v1/tenants/{id}", operation_id = "get_tenant", tag = "tenants",
    params(InPath, Stale), responses((status = 200, body = Tenant, description = "The tenant")))]
pub(super) async fn get(api: State, Id(id): Id<TenantId>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.tenant(&id)?)
}

/// Create a tenant, or change its limits. Omitted fields keep their values
#[utoipa::path(put, path = "/v1/tenants/{id}", operation_id = "configure_tenant", tag = "tenants", request_body = TenantLimits,
    params(InPath, Cas), responses((status = 200, body = Tenant, description = "The tenant")))]
pub(super) async fn configure(api: State, Id(id): Id<TenantId>, mut query: Query, body: Body) -> Answer {
    let changes = read_json(body).await?;
    let cas = query.number("cas")?;
    query.finish()?;
    api.check_may_create(&id).await?;
    api.fleet(&query.caller)
        .await?
        .control(Control::ConfigureTenant { tenant: id.clone(), changes, cas })
        .await?;
    ok(&api.view.tenant(&id)?)
}

/// Delete a tenant that has no tokens, templates or live sandboxes. Its ended sandboxes go with it
#[utoipa::path(delete, path = "/v1/tenants/{id}", operation_id = "delete_tenant", tag = "tenants",
    params(InPath), responses((status = 200, body = Tenant, description = "The tenant as it was")))]
pub(super) async fn delete(api: State, Id(id): Id<TenantId>, query: Query) -> Answer {
    query.finish()?;
    let fleet = api.fleet(&query.caller).await?;
    let tenant = api.view.tenant(&id);
    api.check_queue_is_empty(&id).await?;
    fleet.control(Control::DeleteTenant(id)).await?;
    ok(&tenant?)
}
