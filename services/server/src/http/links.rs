//! `/v1/sandboxes/{id}/links` and `…/ports/{port}/links`

use std::num::NonZeroU16;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri};
use sandfleet_events::{ApiError, IssuedLink, Link, LinkId, NewLink, Page, SandboxId};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, json, ok};
use super::parameters::{AsTenant, InPath, Paged, Stale};
use super::ports::port_and_path;
use super::request::{Id, Query, State, may_name_region, read_json};
use crate::state::{Api, Approach};

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(create))
        .routes(routes!(list))
        .routes(routes!(revoke))
        .routes(routes!(revoke_at_port))
}

/// Make a link, at which a browser reaches a port with no token
#[utoipa::path(post, path = "/v1/sandboxes/{id}/ports/{port}/links", operation_id = "create_link", tag = "sandboxes",
    request_body = NewLink, params(InPath, AsTenant, ("port" = u16, Path, minimum = 1, maximum = 65535)),
    responses((status = 201, body = IssuedLink, description = "The link, with its URL")))]
async fn create(
    api: State,
    Id(id): Id<SandboxId>,
    query: Query,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let wanted = read_json(body).await?;
    query.finish()?;
    let (port, _) = port_and_path(&uri)?;
    let approach = Approach {
        host: headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()),
        names_region: may_name_region(&uri),
    };
    let link = api.create_link(&query.caller, &query.key(id), port, &wanted, &approach).await?;
    Ok(json(StatusCode::CREATED, &link))
}

/// List a sandbox's links that still work, by id
#[utoipa::path(get, path = "/v1/sandboxes/{id}/links", operation_id = "list_links", tag = "sandboxes",
    params(InPath, AsTenant, Paged, Stale), responses((status = 200, body = Page<Link>, description = "One page")))]
async fn list(api: State, Id(id): Id<SandboxId>, mut query: Query) -> Answer {
    let page = query.page()?;
    ok(&api.links(&query.key(id), page, query.finish()?).await?)
}

/// Revoke a link, and close its connections
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/links/{link}", operation_id = "revoke_link", tag = "sandboxes",
    params(InPath, AsTenant, ("link" = LinkId, Path)),
    responses((status = 200, body = Link, description = "The link as it was")))]
async fn revoke(api: State, Id(id): Id<SandboxId>, query: Query, uri: Uri) -> Answer {
    query.finish()?;
    ok(&revoke_last_in(&api, &query, id, None, &uri).await?)
}

/// Revoke a link, by the path at which it was made
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/ports/{port}/links/{link}", operation_id = "revoke_link_to_port",
    tag = "sandboxes",
    params(InPath, AsTenant, ("port" = u16, Path, minimum = 1, maximum = 65535), ("link" = LinkId, Path)),
    responses((status = 200, body = Link, description = "The link as it was")))]
async fn revoke_at_port(api: State, Id(id): Id<SandboxId>, query: Query, uri: Uri) -> Answer {
    query.finish()?;
    let (port, _) = port_and_path(&uri)?;
    ok(&revoke_last_in(&api, &query, id, Some(port), &uri).await?)
}

async fn revoke_last_in(
    api: &Api,
    query: &Query,
    sandbox: SandboxId,
    port: Option<NonZeroU16>,
    uri: &Uri,
) -> Result<Link, ApiError> {
    let link = uri.path().rsplit('/').next().unwrap_or_default().parse()?;
    api.revoke_link(&query.caller, &query.key(sandbox), port, &link).await
}
