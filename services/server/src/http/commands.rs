//! `/v1/sandboxes/{id}/exec`, `…/logs`, `…/usage` and `…/process`

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use hyper::body::Incoming;
use sandfleet_events::{ApiError, Exec, ExecResult, Logs, SandboxId, SandboxUsage};
use sandfleet_guest::protocol::{Method, STREAM_TYPE, TIMEOUT_HEADER};

use super::State;
use super::answer::{Answer, ok, typed};
use super::parameters::{AsTenant, InPath};
use super::request::{Id, Query, read_bytes, read_json, word};

/// For each output of `exec`.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// Run a command to its end
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "sandboxes", request_body = Exec,
    params(InPath, AsTenant), responses((status = 200, body = ExecResult, description = "The command has ended")))]
pub(super) async fn exec(api: State, Id(id): Id<SandboxId>, query: Query, body: Body) -> Answer {
    let exec = read_json(body).await?;
    query.finish()?;
    ok(&api.exec(&query.key(id), exec, MAX_OUTPUT_BYTES).await?)
}

/// Read the last 64 KiB of the main command's output
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", tag = "sandboxes",
    params(InPath, AsTenant), responses((status = 200, body = Logs, description = "Both outputs together")))]
pub(super) async fn logs(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.logs(&query.key(id)).await?)
}

/// Read how much CPU, memory and disk a sandbox uses
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", tag = "sandboxes",
    params(InPath, AsTenant), responses((status = 200, body = SandboxUsage, description = "As its worker measures it now")))]
pub(super) async fn usage(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    query.finish()?;
    ok(&api.usage(&query.key(id)).await?)
}

/// Stream a command: call the guest's process service
#[utoipa::path(post, path = "/v1/sandboxes/{id}/process/{method}", tag = "sandboxes",
    request_body(description = "A Connect RPC request", content(("application/connect+json"), ("application/json"))),
    params(InPath, AsTenant, ("method" = String, Path, description = "Such as `Start`, `Connect`, `SendInput` or `SendSignal`")),
    responses((status = 200, description = "The guest's answer", content(("application/connect+json"), ("application/json")))))]
pub(super) async fn process(
    api: State,
    Id(id): Id<SandboxId>,
    query: Query,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let body = read_bytes(body).await?;
    query.finish()?;
    let method: Method = word("method", uri.path().rsplit('/').next().unwrap_or_default())?;
    let millis =
        headers.get(TIMEOUT_HEADER).map(|value| value.to_str().unwrap_or_default().parse()).transpose();
    let millis =
        millis.map_err(|_| ApiError::invalid(format!("{TIMEOUT_HEADER}: must be a whole number")))?;
    let answer = api.call_guest(&query.key(id), method, body, millis.map(Duration::from_millis)).await?;
    Ok(rpc_answer(answer, method.is_stream()))
}

/// The guest runs beside the user's code, so none of its headers is passed on.
pub(super) fn rpc_answer(answer: Response<Incoming>, is_stream: bool) -> Response {
    let (head, body) = answer.into_parts();
    let content_type = if is_stream && head.status.is_success() { STREAM_TYPE } else { "application/json" };
    typed(head.status, content_type, Body::new(body))
}
