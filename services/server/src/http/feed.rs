//! `/v1/events`

use std::time::Duration;

use axum::body::Body;
use axum::http::header::CACHE_CONTROL;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use futures::{StreamExt, stream};
use sandfleet_bus::internal::BusError;
use sandfleet_events::{ApiError, Encoding, FeedFilter, FeedItem, PoolId, SandboxId, TenantId, WorkerId};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::answer::{Answer, typed};
use super::merged_feed::{FeedRequest, merged_feed};
use super::parameters::Stale;
use super::paths::FEED_PATH;
use super::request::{Query, State};

/// A comment goes out after this much quiet, so that proxies keep the stream open.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const COMMENT: &[u8] = b":\n\n";

/// Follow every change, as server-sent events
#[utoipa::path(get, path = FEED_PATH, tag = "events",
    params(Stale,
        ("from" = Option<String>, Query, description = "Start after this index. 0 gives all that the log keeps. The default is now. With `region=*` it is as in `eu:812,us:40`."),
        ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "The same as `from`, and it wins"),
        ("follow" = Option<bool>, Query, description = "With `false`, stop at the log's present end"),
        ("type" = Option<Vec<String>>, Query, description = "Any of these, such as `SandboxBound`"),
        ("tenant" = Option<TenantId>, Query), ("sandbox" = Option<SandboxId>, Query),
        ("worker" = Option<WorkerId>, Query), ("pool" = Option<PoolId>, Query)),
    responses((status = 200, body = FeedItem, content_type = "text/event-stream", description = "Each `data` line is one event")))]
pub(super) async fn events(api: State, mut query: Query, headers: HeaderMap) -> Answer {
    let mut filter = FeedFilter::default();
    query.words("type").iter().try_for_each(|kind| filter.allow_kind(kind))?;
    filter.sandbox = query.take("sandbox")?;
    filter.worker = query.take("worker")?;
    filter.pool = query.take("pool")?;
    filter.tenant = query.tenant.clone();
    let resumed = headers.get("last-event-id").map(|value| value.to_str().unwrap_or_default().trim());
    let follow = query.flag("follow")?.unwrap_or(true);
    if query.text("region")?.is_some_and(|region| region.trim() == "*") {
        let from = resumed.map(str::to_owned).or(query.text("from")?);
        let from = from.map(|text| text.parse().map_err(|error| ApiError::invalid(format!("from: {error}"))));
        let wanted =
            FeedRequest { token: query.token.id.clone(), filter, follow, freshness: query.finish()? };
        let (messages, following) = merged_feed(&api, &headers, wanted, from.transpose()?).await?;
        return Ok(respond(messages, std::convert::identity, following));
    }
    let resumed = resumed.map(str::parse).transpose();
    let resumed = resumed.map_err(|_| ApiError::invalid("Last-Event-ID: must be the index of an event"))?;
    let after = resumed.or(query.number("from")?);
    let (batches, following) =
        api.feed(query.token.id.clone(), after, filter, follow, query.finish()?).await?;
    Ok(respond(batches, |items| items.iter().flat_map(message).collect(), following))
}

fn respond<T: Send + 'static>(
    batches: mpsc::Receiver<T>,
    write: fn(T) -> Vec<u8>,
    following: JoinHandle<Result<(), BusError>>,
) -> Response {
    let chunks = stream::unfold(batches, move |mut batches| async move {
        let chunk = match tokio::time::timeout(KEEPALIVE_INTERVAL, batches.recv()).await {
            Ok(batch) => write(batch?),
            Err(_) => COMMENT.to_vec(),
        };
        Some((Ok(chunk), batches))
    });
    // A feed that broke ends in an error, so that it cannot pass for a whole one.
    let ending = stream::once(following).filter_map(async |outcome| outcome.ok()?.err().map(Err));
    let body = Body::from_stream(stream::iter([Ok(COMMENT.to_vec())]).chain(chunks).chain(ending));
    let mut response = typed(StatusCode::OK, "text/event-stream", body);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}

/// JSON escapes line breaks, so no user's text can end the message.
fn message(item: &FeedItem) -> Vec<u8> {
    [format!("id: {}\ndata: ", item.index).as_bytes(), &Encoding::Json.encode(item), b"\n\n"].concat()
}
