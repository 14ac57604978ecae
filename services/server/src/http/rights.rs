//! Which routes each role may use. What is not listed here is for admins alone.

use axum::http::Method;
use sandfleet_events::{ApiError, ErrorCode, Role, TenantId, Token, excerpt};

/// The tenant whose sandboxes and events a caller is kept to: its token's own, or else the one that it names.
pub(super) fn tenant_of(token: &Token, named: Option<TenantId>) -> Result<Option<TenantId>, ApiError> {
    if let Some((own, other)) = token.tenant.as_ref().zip(named.as_ref()).filter(|(own, named)| own != named)
    {
        let message = format!("tenant: this token is for tenant {own}, not {other}: leave it out");
        return Err(ApiError::new(ErrorCode::Forbidden, message));
    }
    Ok(token.tenant.clone().or(named))
}

pub(super) fn check(token: &Token, method: &Method, path: &str) -> Result<(), ApiError> {
    if token.role == Role::Admin {
        return Ok(());
    }
    let segments: Vec<_> = path.strip_prefix("/v1/").unwrap_or_default().split('/').collect();
    let is_read = [Method::GET, Method::HEAD].contains(method);
    let is_own_pool = |pool: &str| token.pool.as_ref().is_some_and(|own| own.as_str() == pool);
    let is_own_tenant = |tenant: &str| token.tenant.as_ref().is_none_or(|own| own.as_str() == tenant);
    let is_allowed = match (token.role, &segments[..]) {
        (Role::Join | Role::Agent, _) => false,
        (_, ["status"]) | (Role::Tenant, ["sandboxes", ..]) => true,
        (_, ["regions" | "whoami"]) => is_read,
        (Role::Viewer, _) if path == "/metrics" => is_read && token.tenant.is_none(),
        (Role::Tenant | Role::Viewer, ["events"] | ["sandboxes"] | ["sandboxes", _]) => is_read,
        (Role::Viewer, ["sandboxes", _, "timeline" | "usage" | "metrics" | "links"]) => is_read,
        (Role::Tenant, ["builds" | "build-files" | "build-cache", ..] | ["templates", _, "tags"]) => true,
        (Role::Viewer, ["builds" | "build-cache"] | ["builds", _]) => is_read,
        (Role::Tenant, ["templates", ..]) => is_read || method == Method::DELETE,
        (Role::Viewer, ["templates", ..]) => is_read,
        (Role::Tenant, ["volumes", ..]) => true,
        (Role::Viewer, ["volumes"] | ["volumes", _] | ["volumes", _, "usage"]) => is_read,
        (Role::Tenant, ["webhooks", ..]) => true,
        (Role::Viewer, ["webhooks", ..]) | (Role::Tenant | Role::Viewer, ["usage"]) => is_read,
        (Role::Tenant, ["manifests" | "manifest-changes", ..]) => true,
        (Role::Viewer, ["manifests" | "manifest-changes", ..]) => is_read,
        (Role::Tenant, ["secrets", ..]) => true,
        (Role::Viewer, ["secrets", ..]) => is_read,
        (Role::Tenant | Role::Viewer, ["tenants", tenant]) => is_read && is_own_tenant(tenant),
        (
            Role::Viewer,
            ["workers" | "pools" | "tenants" | "fleet" | "history", ..]
            | ["operator", "scheduler" | "autopilot" | "raft", _]
            | ["operator", "keys" | "store"],
        ) => is_read && token.tenant.is_none(),
        (Role::Executor, ["pools", pool] | ["pools", pool, "plan"]) => is_read && is_own_pool(pool),
        (Role::Executor, ["pools", pool, "machines"]) => is_own_pool(pool),
        _ => false,
    };
    if is_allowed {
        return Ok(());
    }
    let id = &token.id;
    let role = token.role;
    let route = excerpt(&format!("{method} {path}"));
    let scope = token.tenant.as_ref().map(|tenant| format!(" in tenant {tenant}"));
    let scope =
        scope.or_else(|| token.pool.as_ref().map(|pool| format!(" in pool {pool}"))).unwrap_or_default();
    let message = format!("token {id} has role {role}{scope}, which may not {route}: use a token that may");
    Err(ApiError::new(ErrorCode::Forbidden, message))
}
