//! `/v1/builds`, `/v1/build-files`, `/v1/build-cache`, and a template's `…/tags`

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use sandfleet_events::{
    Build, BuildCache, BuildFiles, BuildId, BuildLog, BuildPlan, Digest, NewBuild, NewTags, Page, Template,
    TemplateId, TemplateKey,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, json, ok};
use super::parameters::{AsTenant, BuildInPath, DigestInPath, Paged, Stale, TemplateInPath};
use super::request::{Id, Query, State, read_json};
use crate::api::key_of;
use crate::state::{Api, Freshness};

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(create, list))
        .routes(routes!(get, cancel))
        .routes(routes!(start))
        .routes(routes!(log))
        .routes(routes!(get_files, put_files))
        .routes(routes!(get_cache, clear_cache))
        .routes(routes!(list_tags, assign_tags))
}

/// Build a template in the tenant's own sandboxes
#[utoipa::path(post, path = "/v1/builds", operation_id = "create_build", tag = "builds",
    request_body = NewBuild, params(AsTenant),
    responses((status = 201, body = Build, description = "It has begun, or waits for its plan")))]
async fn create(api: State, query: Query, body: Body) -> Answer {
    let wanted: NewBuild = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::CREATED, &api.create_build(&query.caller, query.acting_tenant(), wanted).await?))
}

/// List builds, newest first
#[utoipa::path(get, path = "/v1/builds", operation_id = "list_builds", tag = "builds",
    params(AsTenant, Paged, Stale, ("name" = Option<TemplateId>, Query, description = "Only those of this template, with any tag")),
    responses((status = 200, body = Page<Build>, description = "One page")))]
async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    let name: Option<TemplateId> = query.take("name")?;
    let view = api.read(query.finish()?).await?;
    ok(&view.list_builds(query.tenant.as_ref(), name.as_ref(), size, token.as_deref())?)
}

/// Read a build
#[utoipa::path(get, path = "/v1/builds/{id}", operation_id = "get_build", tag = "builds",
    params(BuildInPath, AsTenant, Stale), responses((status = 200, body = Build, description = "The build")))]
async fn get(api: State, Id(id): Id<BuildId>, query: Query) -> Answer {
    let view = api.read(query.finish()?).await?;
    ok(&view.build(&api.tenant_of_build(&query.caller, query.acting_tenant(), id), id)?)
}

/// Cancel a build. One that has ended stays as it is
#[utoipa::path(delete, path = "/v1/builds/{id}", operation_id = "cancel_build", tag = "builds",
    params(BuildInPath, AsTenant), responses((status = 200, body = Build, description = "The build")))]
async fn cancel(api: State, Id(id): Id<BuildId>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.cancel_build(&query.caller, query.acting_tenant(), id).await?)
}

/// Give a build that waits its plan
#[utoipa::path(post, path = "/v1/builds/{id}/start", operation_id = "start_build", tag = "builds",
    request_body = BuildPlan, params(BuildInPath, AsTenant),
    responses((status = 202, body = Build, description = "It has begun")))]
async fn start(api: State, Id(id): Id<BuildId>, query: Query, body: Body) -> Answer {
    let plan: BuildPlan = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::ACCEPTED, &api.start_build(&query.caller, query.acting_tenant(), id, plan).await?))
}

/// Read a build's log
#[utoipa::path(get, path = "/v1/builds/{id}/logs", operation_id = "read_build_log", tag = "builds",
    params(BuildInPath, AsTenant,
        ("offset" = Option<u64>, Query, description = "How many entries to pass over"),
        ("wait" = Option<String>, Query, format = "humantime", description = "How long to wait for one while the build goes on, up to `1m`")),
    responses((status = 200, body = BuildLog, description = "Some entries, and the build")))]
async fn log(api: State, Id(id): Id<BuildId>, mut query: Query) -> Answer {
    let offset = query.number("offset")?.unwrap_or(0);
    let wait = query.duration("wait")?.unwrap_or_default();
    query.finish()?;
    if query.caller.is_admin {
        // A standby may not know yet that the build is a shared one.
        api.read(Freshness::Fresh).await?;
    }
    let tenant = api.tenant_of_build(&query.caller, query.acting_tenant(), id);
    ok(&api.build_log(&tenant, id, offset, wait).await?)
}

/// Learn whether the tenant has uploaded files under this hash
#[utoipa::path(get, path = "/v1/build-files/{id}", operation_id = "get_build_files", tag = "builds",
    params(DigestInPath, AsTenant, Stale), responses((status = 200, body = BuildFiles, description = "It has")))]
async fn get_files(api: State, Id(hash): Id<Digest>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.build_files(&query.acting_tenant(), hash)?)
}

/// Upload files for the tenant's builds to copy, under a hash of your own choice
#[utoipa::path(put, path = "/v1/build-files/{id}", operation_id = "put_build_files", tag = "builds",
    request_body(description = "Plain, gzip or zstd, and up to 4 GiB", content_type = "application/x-tar"),
    params(DigestInPath, AsTenant), responses((status = 201, body = BuildFiles, description = "They are stored")))]
async fn put_files(api: State, Id(hash): Id<Digest>, query: Query, body: Body) -> Answer {
    query.finish()?;
    Ok(json(
        StatusCode::CREATED,
        &api.store_build_files(&query.caller, &query.acting_tenant(), hash, body).await?,
    ))
}

/// Measure the tenant's cache of steps and uploaded files
#[utoipa::path(get, path = "/v1/build-cache", operation_id = "get_build_cache", tag = "builds",
    params(AsTenant, Stale), responses((status = 200, body = BuildCache, description = "What it holds")))]
async fn get_cache(api: State, query: Query) -> Answer {
    api.read(query.finish()?).await?;
    ok(&api.build_cache(&query.acting_tenant()))
}

/// Clear the tenant's cache. No template loses anything
#[utoipa::path(delete, path = "/v1/build-cache", operation_id = "clear_build_cache", tag = "builds",
    params(AsTenant),
    responses((status = 200, body = BuildCache, description = "What is left: the files that builds under way need")))]
async fn clear_cache(api: State, query: Query) -> Answer {
    query.finish()?;
    ok(&api.clear_build_cache(&query.caller, query.acting_tenant()).await?)
}

/// List a name's tags, each as the template `name:tag`
#[utoipa::path(get, path = "/v1/templates/{id}/tags", operation_id = "list_tags", tag = "templates",
    params(TemplateInPath, AsTenant, Stale), responses((status = 200, body = Page<Template>, description = "All of them")))]
async fn list_tags(api: State, Id(name): Id<TemplateId>, query: Query) -> Answer {
    let freshness = query.finish()?;
    ok(&api.list_tags(TemplateKey { name, tenant: query.tenant }, freshness).await?)
}

/// Give a template further tags, in place of whatever has had them. A tenant tags only its own
#[utoipa::path(post, path = "/v1/templates/{id}/tags", operation_id = "assign_tags", tag = "templates",
    request_body = NewTags, params(TemplateInPath, AsTenant),
    responses((status = 201, body = Page<Template>, description = "The templates that the tags now name")))]
async fn assign_tags(api: State, Id(name): Id<TemplateId>, query: Query, body: Body) -> Answer {
    let wanted: NewTags = read_json(body).await?;
    query.finish()?;
    let key = key_of(&api.view, query.tenant, name);
    Ok(json(StatusCode::CREATED, &api.assign_tags(&query.caller, key, wanted).await?))
}
