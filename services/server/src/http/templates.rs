//! `/v1/templates`, `/v1/blobs`, and a sandbox's `…/snapshot` and `…/fork`

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, StatusCode};
use futures::StreamExt;
use sandfleet_blobs::{BlobEntry, StoreKind};
use sandfleet_events::{
    ApiError, Digest, Fields, Fork, Forks, NewSnapshot, Page, SandboxId, StoredBlob, Template,
    TemplateChanges, TemplateId, TemplateKey,
};
use sandfleet_model::page_size;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, json, ok};
use super::parameters::{AsTenant, DigestInPath, InPath, Paged, Stale, TemplateInPath};
use super::request::{Id, Query, State, read_json, word};
use crate::api::key_of;
use crate::errors::try_again;
use crate::state::Api;

/// A refused upload is read on for this long, since a connection that closes takes the refusal with it.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(list))
        .routes(routes!(get, change, delete))
        .routes(routes!(list_blobs))
        .routes(routes!(get_blob, put_blob))
        .routes(routes!(copy_blob))
        .routes(routes!(snapshot))
        .routes(routes!(fork))
}

/// List templates, by name. A tenant sees its own and the shared ones
#[utoipa::path(get, path = "/v1/templates", operation_id = "list_templates", tag = "templates",
    params(AsTenant, Paged, Stale), responses((status = 200, body = Page<Template>, description = "One page")))]
async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_templates(query.tenant.as_ref(), size, token.as_deref())?)
}

/// Read a template
#[utoipa::path(get, path = "/v1/templates/{id}", operation_id = "get_template", tag = "templates",
    params(TemplateInPath, AsTenant, Stale), responses((status = 200, body = Template, description = "The template")))]
async fn get(api: State, Id(name): Id<TemplateId>, query: Query) -> Answer {
    let view = api.read(query.finish()?).await?;
    ok(&match &query.tenant {
        Some(tenant) => view.template(tenant, &name),
        None => view.template_at(&key_of(view, None, name)),
    }?)
}

/// Add a template, or change its image or settings. Without `tenant`, every tenant may use it
#[utoipa::path(put, path = "/v1/templates/{id}", operation_id = "change_template", tag = "templates",
    request_body = TemplateChanges, params(TemplateInPath, AsTenant),
    responses((status = 201, body = Template, description = "It is new"),
        (status = 200, body = Template, description = "It is changed. Sandboxes that were claimed before keep their image.")))]
async fn change(api: State, Id(name): Id<TemplateId>, query: Query, body: Body) -> Answer {
    let changes: TemplateChanges = read_json(body).await?;
    query.finish()?;
    let key = match changes.image {
        Some(_) => TemplateKey { name, tenant: query.tenant },
        None => key_of(&api.view, query.tenant, name),
    };
    let (template, is_new) = api.change_template(&query.caller, key, changes).await?;
    Ok(json(if is_new { StatusCode::CREATED } else { StatusCode::OK }, &template))
}

/// Delete a template. Its sandboxes run on. A tenant deletes only its own
#[utoipa::path(delete, path = "/v1/templates/{id}", operation_id = "delete_template", tag = "templates",
    params(TemplateInPath, AsTenant), responses((status = 200, body = Template, description = "The template as it was")))]
async fn delete(api: State, Id(name): Id<TemplateId>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.delete_template(&query.caller, key_of(&api.view, query.tenant, name)).await?)
}

/// List the stored blobs, by digest, with the store that has each
#[utoipa::path(get, path = "/v1/blobs", operation_id = "list_blobs", tag = "templates",
    params(Paged), responses((status = 200, body = Page<BlobEntry>, description = "One page")))]
async fn list_blobs(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    query.finish()?;
    ok(&api.list_blobs(page_size(size), token.as_deref()).await?)
}

/// Copy a blob to the other store, verify it there, and use it from there. The old copy is collected later
#[utoipa::path(post, path = "/v1/blobs/{id}/copy", operation_id = "copy_blob", tag = "templates",
    params(DigestInPath, ("to" = StoreKind, Query, description = "The store that is to have the blob")),
    responses((status = 200, body = BlobEntry, description = "The blob is in that store, or was there already")))]
async fn copy_blob(api: State, Id(digest): Id<Digest>, mut query: Query) -> Answer {
    let to = query.text("to")?.ok_or_else(|| ApiError::invalid("to: is missing: name s3 or jetstream"))?;
    let to = word("to", &to)?;
    query.finish()?;
    let data_threads = api.link()?.bulk.runtime.clone();
    ok(&data_threads.spawn(async move { api.copy_blob(digest, to).await }).await.map_err(try_again)??)
}

/// Learn whether the blob with this SHA-256 is stored, and if so have it kept for an hour
#[utoipa::path(get, path = "/v1/blobs/{id}", operation_id = "get_blob", tag = "templates",
    params(DigestInPath), responses((status = 200, body = StoredBlob, description = "It is stored")))]
async fn get_blob(api: State, Id(digest): Id<Digest>, query: Query) -> Answer {
    query.finish()?;
    let missing = || ApiError::not_found(format!("blob {digest} is not stored: PUT it"));
    let bytes = api.keep_for_template(digest).await?.ok_or_else(missing)?;
    ok(&StoredBlob::from(Fields::<StoredBlob> { digest, bytes }))
}

/// Store a layer under its SHA-256. It is kept for an hour, and then for as long as a template or a sandbox needs it
#[utoipa::path(put, path = "/v1/blobs/{id}", operation_id = "put_blob", tag = "templates", params(DigestInPath),
    request_body(description = "The bytes, with a `Content-Length`", content_type = "application/octet-stream"),
    responses((status = 201, body = StoredBlob, description = "It is stored")))]
async fn put_blob(
    api: State,
    Id(digest): Id<Digest>,
    query: Query,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let length = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let length = length.ok_or_else(|| ApiError::invalid("Content-Length: is missing: send the blob's size"));
    let length = query.finish().and(length);
    let data_threads = api.link()?.bulk.runtime.clone();
    let storing = async move {
        let mut body = body.into_data_stream();
        let stored = match length {
            Ok(bytes) => api.store_layer(digest, bytes, &mut body).await.map(|()| bytes),
            Err(refusal) => Err(refusal),
        };
        if stored.is_err() {
            let discarding = async move { while let Some(Ok(_)) = body.next().await {} };
            tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, discarding));
        }
        stored
    };
    let bytes = data_threads.spawn(storing).await.map_err(try_again)??;
    Ok(json(StatusCode::CREATED, &StoredBlob::from(Fields::<StoredBlob> { digest, bytes })))
}

/// Save a sandbox's files, and perhaps its memory, as a template of its tenant. It replaces one of that name
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshot", operation_id = "snapshot_sandbox", tag = "templates",
    request_body = NewSnapshot, params(InPath, AsTenant),
    responses((status = 201, body = Template, description = "The template")))]
async fn snapshot(api: State, Id(id): Id<SandboxId>, query: Query, body: Body) -> Answer {
    let request: NewSnapshot = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::CREATED, &api.snapshot(&query.caller, &query.key(id), request).await?))
}

/// Claim copies of a sandbox: its files and its claim, and perhaps its memory
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", operation_id = "fork_sandbox", tag = "templates",
    request_body = Fork,
    params(InPath, AsTenant, ("timeout" = Option<String>, Query, format = "humantime", description = "How long to wait for the copies to run, as for a claim")),
    responses((status = 200, body = Forks, description = "Each copy, or why it was refused")))]
async fn fork(api: State, Id(id): Id<SandboxId>, mut query: Query, body: Body) -> Answer {
    let request = read_json(body).await?;
    let timeout = query.duration("timeout")?;
    query.finish()?;
    let copies = api.fork(&query.caller, &query.key(id), request, timeout).await?;
    ok(&Forks::from(Fields::<Forks> { items: copies.into_iter().map(Into::into).collect() }))
}
