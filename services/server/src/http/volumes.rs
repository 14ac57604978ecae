//! `/v1/volumes`

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use sandfleet_events::{
    ApiError, EntryAttributes, NewVolume, Page, Volume, VolumeEntry, VolumeName, VolumeUsage,
};
use sandfleet_model::page_size;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::answer::{Answer, json, ok, typed};
use super::parameters::{AsTenant, InPath, Paged, Stale};
use super::request::{Id, Query, State, discard, read_json, read_no_fields};
use crate::data_plane::VolumeFiles;
use crate::state::Api;

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(create, list))
        .routes(routes!(get, delete))
        .routes(routes!(usage))
        .routes(routes!(read_file, write_file, delete_file))
        .routes(routes!(list_folder, make_folder))
        .routes(routes!(stat, change))
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "only the derive reads the fields")]
struct InVolume {
    /// From the top of the volume. No `..` or link may lead out of it.
    path: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "only the derive reads the fields")]
struct Attributes {
    /// As sandboxes see it. What is new belongs to 1000.
    #[param(maximum = 65535)]
    uid: Option<u32>,
    #[param(maximum = 65535)]
    gid: Option<u32>,
    /// In decimal, such as 493 for 0755.
    #[param(maximum = 4095)]
    mode: Option<u32>,
}

pub(super) fn path_in(query: &mut Query) -> Result<String, ApiError> {
    query.text("path")?.ok_or_else(|| ApiError::invalid("path: is missing: add ?path="))
}

pub(super) fn attributes_in(query: &mut Query) -> Result<EntryAttributes, ApiError> {
    let mut attributes = EntryAttributes::default();
    attributes.uid = query.take("uid")?;
    attributes.gid = query.take("gid")?;
    attributes.mode = query.take("mode")?;
    Ok(attributes)
}

/// A browser takes it for a download, whatever is in it.
pub(super) fn download((entry, bytes): (VolumeEntry, Body)) -> Response {
    let mut response = typed(StatusCode::OK, "application/octet-stream", bytes);
    let nosniff = HeaderValue::from_static("nosniff");
    response.headers_mut().extend([(CONTENT_LENGTH, entry.bytes.into()), (X_CONTENT_TYPE_OPTIONS, nosniff)]);
    response
}

/// Call it once the route has taken its parameters.
async fn files(api: &Api, name: &VolumeName, query: &Query) -> Result<VolumeFiles, ApiError> {
    query.finish()?;
    let volume = api.find_volume(|| api.view.volume(&query.acting_tenant(), name)).await?;
    api.files_of(&volume, query.token.id.clone())
}

/// Create a volume
#[utoipa::path(post, path = "/v1/volumes", operation_id = "create_volume", tag = "volumes", request_body = NewVolume,
    params(AsTenant), responses((status = 201, body = Volume, description = "The volume, which is empty")))]
async fn create(api: State, query: Query, body: Body) -> Answer {
    let wanted = read_json(body).await?;
    query.finish()?;
    Ok(json(StatusCode::CREATED, &api.create_volume(&query.caller, query.acting_tenant(), wanted).await?))
}

/// List volumes, by tenant and name
#[utoipa::path(get, path = "/v1/volumes", operation_id = "list_volumes", tag = "volumes",
    params(AsTenant, Paged, Stale), responses((status = 200, body = Page<Volume>, description = "One page")))]
async fn list(api: State, mut query: Query) -> Answer {
    let (size, token) = query.page()?;
    ok(&api.read(query.finish()?).await?.list_volumes(query.tenant.as_ref(), size, token.as_deref())?)
}

/// Read a volume's record
#[utoipa::path(get, path = "/v1/volumes/{id}", operation_id = "get_volume", tag = "volumes",
    params(InPath, AsTenant, Stale), responses((status = 200, body = Volume, description = "The volume")))]
async fn get(api: State, Id(name): Id<VolumeName>, query: Query) -> Answer {
    ok(&api.read(query.finish()?).await?.volume(&query.acting_tenant(), &name)?)
}

/// Delete a volume that no live sandbox has, with all its files
#[utoipa::path(delete, path = "/v1/volumes/{id}", operation_id = "delete_volume", tag = "volumes",
    params(InPath, AsTenant), responses((status = 200, body = Volume, description = "The volume as it was")))]
async fn delete(api: State, Id(name): Id<VolumeName>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.delete_volume(&query.caller, query.acting_tenant(), name).await?)
}

/// Measure what a volume's files take
#[utoipa::path(get, path = "/v1/volumes/{id}/usage", operation_id = "get_volume_usage", tag = "volumes",
    params(InPath, AsTenant), responses((status = 200, body = VolumeUsage, description = "As of now")))]
async fn usage(api: State, Id(name): Id<VolumeName>, query: Query) -> Answer {
    ok(&files(&api, &name, &query).await?.usage().await?)
}

/// Read a file of a volume
#[utoipa::path(get, path = "/v1/volumes/{id}/files", operation_id = "read_volume_file", tag = "volumes",
    params(InPath, AsTenant, InVolume),
    responses((status = 200, description = "Its bytes, streamed", content_type = "application/octet-stream")))]
async fn read_file(api: State, Id(name): Id<VolumeName>, mut query: Query) -> Answer {
    let path = path_in(&mut query)?;
    Ok(download(files(&api, &name, &query).await?.read(&path).await?))
}

/// Write a file of a volume whole or not at all, and make its folders
#[utoipa::path(put, path = "/v1/volumes/{id}/files", operation_id = "write_volume_file", tag = "volumes",
    request_body(description = "Its bytes, streamed", content_type = "application/octet-stream"),
    params(InPath, AsTenant, InVolume, Attributes,
        ("overwrite" = Option<bool>, Query, description = "By default true. With false, a file that exists gets 409")),
    responses((status = 200, body = VolumeEntry, description = "It is on the shared file system")))]
async fn write_file(api: State, Id(name): Id<VolumeName>, mut query: Query, mut body: Body) -> Answer {
    let writing = async {
        let (path, attributes) = (path_in(&mut query)?, attributes_in(&mut query)?);
        let overwrites = query.flag("overwrite")?.unwrap_or(true);
        files(&api, &name, &query).await?.write(&path, attributes, overwrites, &mut body).await
    };
    let written = writing.await;
    ok(&written.inspect_err(|_| discard(body))?)
}

/// Delete a file or a link of a volume, or a folder with all that is in it
#[utoipa::path(delete, path = "/v1/volumes/{id}/files", operation_id = "delete_volume_file", tag = "volumes",
    params(InPath, AsTenant, InVolume), responses((status = 200, body = Object, description = "It is deleted")))]
async fn delete_file(api: State, Id(name): Id<VolumeName>, mut query: Query) -> Answer {
    let path = path_in(&mut query)?;
    files(&api, &name, &query).await?.delete(&path).await?;
    ok(&serde_json::Map::new())
}

/// List a folder of a volume, by name
#[utoipa::path(get, path = "/v1/volumes/{id}/folders", operation_id = "list_volume_folder", tag = "volumes",
    params(InPath, AsTenant, Paged,
        ("path" = Option<String>, Query, description = "The default is the top of the volume"),
        ("depth" = Option<u64>, Query, description = "How many levels to list. The default is 1")),
    responses((status = 200, body = Page<VolumeEntry>, description = "One page")))]
async fn list_folder(api: State, Id(name): Id<VolumeName>, mut query: Query) -> Answer {
    let (path, depth) = (query.text("path")?.unwrap_or_default(), query.number("depth")?);
    let (size, after) = query.page()?;
    let after = after.filter(|after| !after.is_empty());
    let listing = files(&api, &name, &query).await?.list(&path, depth, after, page_size(size)).await?;
    let next = listing.entries.last().filter(|_| listing.has_more).map(|last| last.path.clone());
    ok(&Page::new(listing.entries, next, api.view.position().head.index))
}

/// Make a folder in a volume, and those above it. It may exist
#[utoipa::path(post, path = "/v1/volumes/{id}/folders", operation_id = "make_volume_folder", tag = "volumes",
    params(InPath, AsTenant, InVolume, Attributes), responses((status = 200, body = VolumeEntry, description = "The folder")))]
async fn make_folder(api: State, Id(name): Id<VolumeName>, mut query: Query, body: Body) -> Answer {
    read_no_fields(body).await?;
    let (path, attributes) = (path_in(&mut query)?, attributes_in(&mut query)?);
    ok(&files(&api, &name, &query).await?.make_folder(&path, attributes, true).await?)
}

/// Describe a file, a folder or a link of a volume
#[utoipa::path(get, path = "/v1/volumes/{id}/stat", operation_id = "stat_volume_file", tag = "volumes",
    params(InPath, AsTenant, InVolume), responses((status = 200, body = VolumeEntry, description = "The entry")))]
async fn stat(api: State, Id(name): Id<VolumeName>, mut query: Query) -> Answer {
    let path = path_in(&mut query)?;
    ok(&files(&api, &name, &query).await?.stat(&path).await?)
}

/// Change the owner or mode of a file or folder of a volume
#[utoipa::path(put, path = "/v1/volumes/{id}/stat", operation_id = "change_volume_file", tag = "volumes",
    request_body = EntryAttributes,
    params(InPath, AsTenant, InVolume), responses((status = 200, body = VolumeEntry, description = "The entry")))]
async fn change(api: State, Id(name): Id<VolumeName>, mut query: Query, body: Body) -> Answer {
    let attributes = read_json(body).await?;
    let path = path_in(&mut query)?;
    ok(&files(&api, &name, &query).await?.change(&path, attributes).await?)
}
