//! `/v1/operator/snapshot`, and `/v1/operator/held` for what a restore has held back.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, stream};
use sandfleet_events::{ApiError, Approval, Held, Restored};
use sandfleet_model::{Control, View};

use super::State;
use super::answer::{Answer, ok, typed};
use super::parameters::Stale;
use super::request::{Query, read_json};

const PATH: &str = "/v1/operator/snapshot";
const DIGEST: &str = "digest";

/// Save the whole state. `env` values are in it only under the region's key
#[utoipa::path(get, path = PATH, operation_id = "save_snapshot", tag = "operator", params(Stale),
    responses((status = 200, description = "The backup", content_type = "application/octet-stream",
        headers(("Digest" = String, description = "`sha-256=BASE64`")))))]
pub(super) async fn save(api: State, query: Query) -> Answer {
    let mut backup = api.back_up(query.finish()?).await?;
    let digest = format!("sha-256={}", BASE64_STANDARD.encode(backup.sha256));
    let pieces = stream::poll_fn(move |context| backup.pieces.poll_recv(context)).map(Ok::<_, Infallible>);
    let mut response = typed(StatusCode::OK, "application/octet-stream", Body::from_stream(pieces));
    response.headers_mut().insert(CONTENT_LENGTH, backup.length.into());
    response.headers_mut().insert(DIGEST, digest.parse().expect("base64 is a valid header value"));
    Ok(response)
}

/// Replace the state with that of a backup
#[utoipa::path(put, path = PATH, operation_id = "restore_snapshot", tag = "operator",
    request_body(description = "The backup", content_type = "application/octet-stream"),
    params(("force" = Option<bool>, Query, description = "Even while sandboxes live"),
        ("Digest" = Option<String>, Header, nullable = false, description = "`sha-256=BASE64`. The file has a checksum of its own too.")),
    responses((status = 200, body = Restored, description = "It is restored")))]
pub(super) async fn restore(api: State, mut query: Query, headers: HeaderMap, body: Body) -> Answer {
    let is_forced = query.flag("force")?.unwrap_or(false);
    query.finish()?;
    let promised = headers.get(DIGEST).map(|value| {
        let parts = value.to_str().ok().and_then(|text| text.split_once('='));
        let digits = parts.filter(|(name, _)| name.eq_ignore_ascii_case("sha-256"));
        digits
            .and_then(|(_, digits)| BASE64_STANDARD.decode(digits).ok())
            .ok_or_else(|| ApiError::invalid("Digest: write sha-256=BASE64"))
    });
    ok(&api.restore(&query.caller, body.into_data_stream(), promised.transpose()?, is_forced).await?)
}

/// List the tokens and waiting claims that a restore has held back
#[utoipa::path(get, path = "/v1/operator/held", operation_id = "list_held", tag = "operator", params(Stale),
    responses((status = 200, body = Held, description = "What is held")))]
pub(super) async fn held(api: State, query: Query) -> Answer {
    ok(&api.scan(query.finish()?, View::held).await?)
}

/// Let held tokens be used, and held claims be placed
#[utoipa::path(post, path = "/v1/operator/held/approve", operation_id = "approve_held", tag = "operator",
    request_body = Approval, responses((status = 200, body = Held, description = "What is still held")))]
pub(super) async fn approve(api: State, query: Query, body: Body) -> Answer {
    let approval = read_json(body).await?;
    let freshness = query.finish()?;
    api.fleet(&query.caller).await?.control(Control::Approve(approval)).await?;
    ok(&api.scan(freshness, View::held).await?)
}
