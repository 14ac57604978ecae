//! `/v1/sandboxes/{id}/files`, `…/archive` and `…/filesystem`

use axum::body::Body;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{Method, Request, StatusCode, Uri};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::{BodyExt, Limited};
use sandfleet_events::{ApiError, ErrorCode, SandboxId, excerpt};
use sandfleet_guest_protocol::{ARCHIVE_PATH, FILES_PATH, FileQuery, FilesystemMethod, HttpError};

use super::answer::{Answer, typed};
use super::commands::relay_rpc;
use super::parameters::{AsTenant, InPath, InSandbox};
use super::request::{Id, Query, State, read_bytes, word};

const BYTES_TYPE: &str = "application/octet-stream";
const MAX_REFUSAL_BYTES: usize = 16 << 10;

/// Read a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", operation_id = "read_file", tag = "files",
    params(InPath, AsTenant, InSandbox),
    responses((status = 200, description = "Its bytes, streamed", content_type = "application/octet-stream")))]
pub(super) async fn read(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    let bytes = transfer(api, id, query, (Method::GET, FILES_PATH), Body::empty()).await?;
    Ok(typed(StatusCode::OK, BYTES_TYPE, bytes))
}

/// Write a file, and make its folders
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", operation_id = "write_file", tag = "files",
    request_body(description = "Its bytes, streamed", content_type = "application/octet-stream"),
    params(InPath, AsTenant, InSandbox), responses((status = 200, body = Object, description = "It is written")))]
pub(super) async fn write(api: State, Id(id): Id<SandboxId>, query: Query, body: Body) -> Answer {
    drop(transfer(api, id, query, (Method::POST, FILES_PATH), body).await?);
    Ok(typed(StatusCode::OK, "application/json", "{}".into()))
}

/// Read a file or folder as a tar archive
#[utoipa::path(get, path = "/v1/sandboxes/{id}/archive", operation_id = "read_archive", tag = "files",
    params(InPath, AsTenant, InSandbox),
    responses((status = 200, description = "Names start with the path's last part", content_type = "application/x-tar")))]
pub(super) async fn pack(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    let bytes = transfer(api, id, query, (Method::GET, ARCHIVE_PATH), Body::empty()).await?;
    Ok(typed(StatusCode::OK, "application/x-tar", bytes))
}

/// Unpack a tar archive into a folder
#[utoipa::path(put, path = "/v1/sandboxes/{id}/archive", operation_id = "write_archive", tag = "files",
    request_body(description = "Streamed, and not compressed", content_type = "application/x-tar"),
    params(InPath, AsTenant, InSandbox), responses((status = 200, body = Object, description = "It is unpacked")))]
pub(super) async fn unpack(api: State, Id(id): Id<SandboxId>, query: Query, body: Body) -> Answer {
    drop(transfer(api, id, query, (Method::PUT, ARCHIVE_PATH), body).await?);
    Ok(typed(StatusCode::OK, "application/json", "{}".into()))
}

async fn transfer(
    api: State,
    id: SandboxId,
    mut query: Query,
    (method, route): (Method, &str),
    body: Body,
) -> Result<Body, ApiError> {
    let path = query.text("path")?.ok_or_else(|| ApiError::invalid("path: is missing: add ?path="))?;
    let asked = FileQuery { path: Some(path), username: query.text("user")?, ..FileQuery::default() };
    query.finish()?;

    let request =
        Request::builder().method(method).uri(asked.at(route)).header(CONTENT_TYPE, BYTES_TYPE).body(body);
    let request = request.map_err(|_| ApiError::invalid("path: is too long"))?;
    let (head, body) =
        query.guest(api.data_plane.awake(&query.key(id)).await?).relay(request).await?.into_parts();
    if head.status.is_success() { Ok(body) } else { Err(refusal(head.status, body).await) }
}

async fn refusal(status: StatusCode, body: Body) -> ApiError {
    let bytes =
        Limited::new(body, MAX_REFUSAL_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let message = serde_json::from_slice(&bytes).map(|HttpError { message, .. }| message);
    let code = match status {
        StatusCode::NOT_FOUND => ErrorCode::NotFound,
        StatusCode::INSUFFICIENT_STORAGE => ErrorCode::TooLarge,
        StatusCode::TOO_MANY_REQUESTS => ErrorCode::Overloaded,
        _ => ErrorCode::Invalid,
    };
    ApiError::new(code, message.unwrap_or_else(|_| excerpt(&String::from_utf8_lossy(&bytes))))
}

/// List, inspect, move, remove or watch files: call the guest's filesystem service
#[utoipa::path(post, path = "/v1/sandboxes/{id}/filesystem/{method}", tag = "files",
    request_body(description = "A Connect RPC request", content(("application/connect+json"), ("application/json"))),
    params(InPath, AsTenant, ("method" = String, Path, description = "Such as `Stat`, `ListDir` or `WatchDir`"),
        ("user" = Option<String>, Query, description = "Whose home a relative path starts from")),
    responses((status = 200, description = "The guest's answer", content(("application/connect+json"), ("application/json")))))]
pub(super) async fn filesystem(
    api: State,
    Id(id): Id<SandboxId>,
    mut query: Query,
    uri: Uri,
    body: Body,
) -> Answer {
    let body = read_bytes(body).await?;
    let user = query.text("user")?;
    query.finish()?;
    let method: FilesystemMethod = word("method", uri.path().rsplit('/').next().unwrap_or_default())?;
    let mut request = Request::post(method.path());
    if let Some(user) = user {
        request = request.header(AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(user + ":")));
    }
    let request = request.body(body.into()).expect("the path and header are well-formed");
    relay_rpc(&query.guest(api.data_plane.awake(&query.key(id)).await?), request, method.is_stream()).await
}
