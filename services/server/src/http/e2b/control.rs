//! The routes of the control plane.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::{Method, Request, StatusCode};
use sandfleet_events::{ApiError, excerpt};

use super::adapter::Adapter;
use super::call::{Call, KEY_HEADER, finish};
use super::failure::{Failure, Outcome};
use super::{create, lifecycle, listing, network, snapshots};
use crate::http::request::Query;

const PREFIXES: [&str; 4] = ["/sandboxes", "/v2/sandboxes", "/snapshots", "/templates"];

/// With a key it is an SDK's call, which must be refused in E2B's form even if the route is unknown.
pub(super) fn owns<B>(request: &Request<B>) -> bool {
    let path = request.uri().path();
    !path.starts_with("/v1/")
        && (request.headers().contains_key(KEY_HEADER)
            || path.starts_with("/volume")
            || PREFIXES.iter().any(|prefix| path.starts_with(prefix)))
}

pub(super) async fn answer(adapter: Arc<Adapter>, request: Request<Body>) -> Outcome {
    if super::templates::is_upload(&request) {
        return super::templates::receive(&adapter.routes.api, request).await;
    }
    let (mut head, body) = request.into_parts();
    if super::volumes::is_content(&head.uri) {
        return super::volumes::content(&adapter.routes.api, head, body).await;
    }
    let call = Call::admit(adapter, &head.headers).await?;
    call.may(Method::GET, "sandboxes")?;
    head.extensions.insert(call.token.clone());
    let query = Query::from_request_parts(&mut head, call.api()).await?;
    if query.names_tenant {
        return Err(ApiError::invalid("tenant: is no parameter of E2B's: use a key of that tenant").into());
    }
    let method = head.method.as_str();
    let path = head.uri.path();
    let segments: Vec<_> = path.split('/').skip(1).collect();
    if method != "GET" && segments.contains(&"sandboxes") {
        finish(&query)?;
    }
    match (method, &segments[..]) {
        ("POST", ["sandboxes"] | ["v2", "sandboxes"]) => create::create(call, body).await,
        ("GET", ["v2", "sandboxes"]) => listing::list(&call, query).await,
        ("GET", ["sandboxes", "metrics"]) => super::metrics::latest(&call, query).await,
        ("GET", ["sandboxes", id]) => listing::inspect(&call, id, query).await,
        ("GET", ["sandboxes", id, "metrics"]) => super::metrics::history(&call, id, query).await,
        ("GET", ["sandboxes", id, "logs"]) => super::logs::list(&call, id, query).await,
        ("GET", ["v2", "sandboxes", id, "logs"]) => super::logs::search(&call, id, query).await,
        ("DELETE", ["sandboxes", id]) => lifecycle::kill(&call, id).await,
        ("POST", ["sandboxes", id, "connect"] | ["v2", "sandboxes", id, "connect"]) => {
            lifecycle::connect(&call, id, body).await
        }
        ("POST", ["sandboxes", id, "timeout"]) => lifecycle::set_timeout(&call, id, body).await,
        ("POST", ["sandboxes", id, "pause"]) => lifecycle::pause(&call, id, body).await,
        ("PUT", ["sandboxes", id, "network"]) => network::update(&call, id, body).await,
        ("POST", ["sandboxes", id, "fork"]) => snapshots::fork(&call, id, body).await,
        ("POST", ["sandboxes", id, "snapshots"]) => snapshots::take(&call, id, body).await,
        (_, ["secrets", rest @ ..]) => super::secrets::answer(&call, method, rest, query, body).await,
        ("GET", ["events", "sandboxes"]) => super::events::list(&call, None, query).await,
        ("GET", ["events", "sandboxes", id]) => super::events::list(&call, Some(id), query).await,
        ("POST", ["events", "webhooks"]) => super::events::create_webhook(&call, query, body).await,
        ("GET", ["events", "webhooks"]) => super::events::list_webhooks(&call, query).await,
        ("GET" | "PATCH" | "DELETE", ["events", "webhooks", id]) => {
            super::events::use_webhook(&call, method, id, query, body).await
        }
        (_, ["volumes", rest @ ..]) => super::volumes::answer(&call, method, rest, query, body).await,
        ("GET", ["snapshots"]) => snapshots::list(&call, query).await,
        (_, ["templates", ..] | ["v2" | "v3", "templates", ..]) => {
            Box::pin(super::templates::answer(&call, &head, query, body)).await
        }
        _ => {
            let advice = match segments[..] {
                [.., "paused-retention"] => lifecycle::RETENTION_ADVICE,
                _ => "docs/e2b.md lists what is",
            };
            let route = excerpt(&format!("{method} {path}"));
            // Not 404, which the SDKs would take to mean that the volume or template is missing.
            Err(Failure::new(
                StatusCode::NOT_IMPLEMENTED,
                format!("{route} is not supported by sandfleet: {advice}"),
            ))
        }
    }
}
