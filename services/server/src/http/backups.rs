//! `/v1/operator/snapshot`, and `/v1/operator/held` for what a restore has held back.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, stream};
use sandfleet_events::{ApiError, Approval, Held, Restored};
use sandfleet_model::{Control, View};
use sha2::Digest as _;
use tracing::Instrument;

use super::answer::{Answer, ok, typed};
use super::parameters::Stale;
use super::request::{Query, State, discard, read_json};
use crate::backup::{self, RestoreOptions, SaveOptions};
use crate::errors::try_again;

const PATH: &str = "/v1/operator/snapshot";
const DIGEST: &str = "digest";
const WANT_DIGEST: &str = "want-digest";
const MISSING_BLOBS: &str = "sandfleet-missing-blobs";
const PINNED_UNTIL: &str = "sandfleet-pinned-until";

/// Stream a backup of the state, with the layers of its templates and snapshots. `env` values are in it only under the region's key
#[utoipa::path(get, path = PATH, operation_id = "save_snapshot", tag = "operator",
    params(Stale,
        ("blobs" = Option<bool>, Query, description = "Whether the backup holds the layers. By default it does, once the log is at revision 2. Otherwise it pins them, for `images.keep_pinned`."),
        ("allow_missing" = Option<bool>, Query, description = "Leave out a layer that the blob store gives back damaged, instead of failing."),
        ("Want-Digest" = Option<String>, Header, nullable = false,
            description = "With `sha-256;q=0`, a backup that holds layers has no `Digest`, and begins at once. Otherwise the server first reads every layer. The file has a checksum of its own.")),
    responses((status = 200, description = "The backup", content_type = "application/octet-stream",
        headers(("Digest" = Option<String>, description = "`sha-256=BASE64`"),
            ("Sandfleet-Missing-Blobs" = Option<String>, description = "With `Digest`, how many blobs the state names and the backup lacks, or `all`"),
            ("Sandfleet-Pinned-Until" = Option<String>, description = "Until when the blob store keeps the layers and checkpoints that the backup leaves out")))))]
pub(super) async fn save(api: State, mut query: Query, headers: HeaderMap) -> Answer {
    let with_blobs = query.flag("blobs")?;
    let allows_missing = query.flag("allow_missing")?.unwrap_or(false);
    let wants_digest = headers.get(WANT_DIGEST).is_none_or(|wanted| wanted != "sha-256;q=0");
    let options = SaveOptions { freshness: query.finish()?, with_blobs, allows_missing, wants_digest };
    let backup = backup::save(&api, options).await?;
    let mut pieces = backup.pieces;
    let body = stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok::<_, Infallible>);
    let mut response = typed(StatusCode::OK, "application/octet-stream", Body::from_stream(body));
    if let Some(until) = backup.pinned_until {
        let until = until.to_string().parse().expect("a time is a valid header value");
        response.headers_mut().insert(PINNED_UNTIL, until);
    }
    if let Some(measure) = backup.measure {
        let digest = format!("sha-256={}", BASE64_STANDARD.encode(measure.sum.finalize()));
        let missing = match backup.leaves_out_blobs {
            true => HeaderValue::from_static("all"),
            false => measure.missing_blobs.into(),
        };
        let headers = response.headers_mut();
        headers.insert(CONTENT_LENGTH, measure.length.into());
        headers.insert(DIGEST, digest.parse().expect("base64 is a valid header value"));
        headers.insert(MISSING_BLOBS, missing);
    }
    Ok(response)
}

/// Store a backup's layers, and lay its state over the present one
#[utoipa::path(put, path = PATH, operation_id = "restore_snapshot", tag = "operator",
    request_body(description = "The backup", content_type = "application/octet-stream"),
    params(("force" = Option<bool>, Query, description = "Even while sandboxes live"),
        ("blobs" = Option<bool>, Query, description = "With false, the backup's layers are not stored."),
        ("Digest" = Option<String>, Header, nullable = false, description = "`sha-256=BASE64`. The file has a checksum of its own too.")),
    responses((status = 200, body = Restored, description = "The backup is restored")))]
pub(super) async fn restore(api: State, mut query: Query, headers: HeaderMap, body: Body) -> Answer {
    let is_forced = query.flag("force")?.unwrap_or(false);
    let with_blobs = query.flag("blobs")?.unwrap_or(true);
    query.finish()?;
    let promised = headers.get(DIGEST).map(|value| {
        let parts = value.to_str().ok().and_then(|text| text.split_once('='));
        let digits = parts.filter(|(name, _)| name.eq_ignore_ascii_case("sha-256"));
        digits
            .and_then(|(_, digits)| BASE64_STANDARD.decode(digits).ok())
            .ok_or_else(|| ApiError::invalid("Digest: write sha-256=BASE64"))
    });
    let options = RestoreOptions { is_forced, with_blobs, sha256: promised.transpose()? };
    let data_threads = api.link()?.bulk.runtime.clone();
    let restoring = async move {
        let mut chunks = body.into_data_stream();
        let restored = backup::restore(&api, &query.caller, &mut chunks, options).await;
        if restored.is_err() {
            discard(Body::from_stream(chunks));
        }
        restored
    };
    ok(&data_threads
        .spawn(restoring.instrument(tracing::info_span!("restore")))
        .await
        .map_err(try_again)??)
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
