//! `/v1/sandboxes/{id}/exec`, `…/logs`, `…/usage` and `…/process`

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderMap, Request, StatusCode, Uri};
use futures::StreamExt;
use sandfleet_bus::internal::LogFollower;
use sandfleet_events::{ApiError, Exec, ExecId, ExecResult, Logs, SandboxId, SandboxUsage};
use sandfleet_guest_protocol::{
    Connect, Method, OFFSET_HEADER, PREFIX_BYTES, RpcCode, RpcError, STREAM_TYPE, TIMEOUT_HEADER,
    last_message,
};

use super::answer::{Answer, ok, typed};
use super::exec_result;
use super::parameters::{AsTenant, InPath};
use super::request::{Id, Query, State, read_bytes, read_json, word};
use crate::data_plane::Guest;

/// Run a command to its end
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "sandboxes", request_body = Exec,
    params(InPath, AsTenant), responses((status = 200, body = ExecResult, description = "The command has ended")))]
pub(super) async fn exec(api: State, Id(id): Id<SandboxId>, query: Query, body: Body) -> Answer {
    let exec = read_json(body).await?;
    query.finish()?;
    let key = query.key(id);
    let answer = exec_result::answer(api.data_plane.exec(&key, exec, query.token.id.clone()).await?);
    Ok(answer.map(|body| api.data_plane.charge_unread(&key.tenant, body)))
}

/// Read the last 64 KiB of the main command's output
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", tag = "sandboxes",
    params(InPath, AsTenant,
        ("follower" = Option<ExecId>, Query, description = "A name of your own. While you ask again within 3 s, the command waits rather than overwrite output that you have not read."),
        ("offset" = Option<u64>, Query, description = "With `follower`: the `written` of your last answer. The default is 0.")),
    responses((status = 200, body = Logs, description = "Both outputs together")))]
pub(super) async fn logs(api: State, Id(id): Id<SandboxId>, mut query: Query) -> Answer {
    let name = query.text("follower")?.map(|name| name.parse()).transpose();
    let name = name.map_err(|_| ApiError::invalid("follower: use 1 to 128 letters, digits, `-` and `_`"))?;
    let follower = match (name, query.number("offset")?) {
        (None, Some(_)) => return Err(ApiError::invalid("offset: needs a `follower`: name one").into()),
        (id, offset) => id.map(|id| LogFollower { id, offset: offset.unwrap_or(0) }),
    };
    query.finish()?;
    let logs = api.logs(&query.key(id), follower).await?;
    match logs.offset.filter(|&offset| offset > logs.written) {
        Some(offset) => Err(ApiError::invalid(format!(
            "offset: {offset} is past the output's end: use at most {}",
            logs.written
        ))
        .into()),
        None => ok(&logs),
    }
}

/// Read how much CPU, memory and disk a sandbox uses
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", tag = "sandboxes",
    params(InPath, AsTenant), responses((status = 200, body = SandboxUsage, description = "As its worker measures it now. A hibernated one has only its disk")))]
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
    let mut request = Request::post(method.path());
    if let Some(millis) = headers.get(TIMEOUT_HEADER) {
        let millis = millis.to_str().unwrap_or_default().parse::<u64>();
        let millis =
            millis.map_err(|_| ApiError::invalid(format!("{TIMEOUT_HEADER}: must be a whole number")))?;
        request = request.header(TIMEOUT_HEADER, millis);
    }
    let is_resumption = || {
        let connect = body.get(PREFIX_BYTES..).and_then(|json| serde_json::from_slice::<Connect>(json).ok());
        connect.is_some_and(|connect| connect.reader.is_some() && connect.offset.is_some())
    };
    // A command that runs already still takes input and signals, and keeps its readers. They wait for the resumption.
    let sandbox = match method {
        Method::Connect if is_resumption() => api.data_plane.once_started(&query.key(id)).await?,
        Method::Start | Method::Connect | Method::List => api.data_plane.awake(&query.key(id)).await?,
        _ => api.data_plane.once_started(&query.key(id)).await?,
    };
    let request = request.body(body.into()).expect("the path and header are well-formed");
    relay_rpc(&query.guest(sandbox), request, method.is_stream()).await
}

/// The guest runs beside the user's code, so none of its headers is passed on as it came.
pub(super) async fn relay_rpc(guest: &Guest, request: Request<Body>, is_stream: bool) -> Answer {
    if !is_stream {
        let (head, body) = guest.relay(request).await?.into_parts();
        return Ok(typed(head.status, "application/json", body));
    }
    let stream = guest.open_stream(request).await?;
    let offset = stream.offset;
    let failed = |error: ApiError| last_message(Some(RpcError::new(RpcCode::Unavailable, error.message)));
    let messages =
        stream.into_messages().map(move |message| Ok::<_, Infallible>(message.unwrap_or_else(failed)));
    let mut response = typed(StatusCode::OK, STREAM_TYPE, guest.charge_unread(Body::from_stream(messages)));
    if let Some(offset) = offset {
        response.headers_mut().insert(OFFSET_HEADER, offset.into());
    }
    Ok(response)
}
