//! Templates, their builds and their tags. A template's `templateID` is its name.

mod builds;
mod files;
mod ids;
mod names;
mod plan;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;
use sandfleet_events::excerpt;

use super::call::Call;
use super::failure::{Failure, Outcome};
use crate::http::request::Query;
pub(super) use files::{is_upload, receive, uploader};

pub(super) async fn answer(call: &Call, head: &Parts, query: Query, body: Body) -> Outcome {
    let decoded: Vec<_> =
        head.uri.path().split('/').skip(1).map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let segments: Vec<&str> = decoded.iter().map(|part| &**part).collect();
    match (head.method.as_str(), &segments[..]) {
        ("POST", ["v3", "templates"]) => builds::create(call, body).await,
        ("POST", ["v2", "templates", _, "builds", id]) => builds::start(call, id, body).await,
        ("GET", ["templates", _, "builds", id, "status"]) => builds::status(call, id, query).await,
        ("GET", ["templates", _, "builds", id, "logs"]) => builds::logs(call, id, query).await,
        ("GET", ["templates", name]) => names::show(call, name, query).await,
        ("GET", ["templates", _, "files", hash]) => files::offer(call, &head.headers, hash).await,
        ("GET", ["templates"]) => names::list(call, query, false).await,
        ("GET", ["v2", "templates"]) => names::list(call, query, true).await,
        ("GET", ["templates", "aliases", name]) => names::find(call, name).await,
        ("GET", ["templates", name, "tags"]) => names::tags(call, name).await,
        ("POST", ["templates", "tags"]) => names::assign_tags(call, body).await,
        ("DELETE", ["templates", "tags"]) => names::remove_tags(call, body).await,
        ("DELETE", ["templates", name]) => names::delete(call, name, query).await,
        (method, _) => {
            let route = excerpt(&format!("{method} {}", head.uri.path()));
            // Not 404, which the SDKs would take to mean that the template is missing.
            let message = format!("{route} is not supported by sandfleet: docs/e2b.md lists what is");
            Err(Failure::new(StatusCode::NOT_IMPLEMENTED, message))
        }
    }
}
