//! What a request's path says of where it is answered.

use axum::http::{Method, Request};
use sandfleet_model::{JOBS_REVISION, View};

/// These need no token.
pub(super) const OPEN_PATHS: [&str; 3] = ["/healthz", "/readyz", "/openapi.json"];
pub(super) const FEED_PATH: &str = "/v1/events";

/// Those after `/v1/`.
fn segments(path: &str) -> Vec<&str> {
    path.split('/').skip(2).collect()
}

/// Whether the request makes or revokes a link, though its path is under a port's.
pub(super) fn changes_link_at_port(method: &Method, path: &str) -> bool {
    match segments(path)[..] {
        ["sandboxes", _, "ports", _, "links"] => method == Method::POST,
        ["sandboxes", _, "ports", _, "links", _] => method == Method::DELETE,
        _ => false,
    }
}

/// Whether the route's bodies may be too large to keep.
pub(super) fn is_streamed(path: &str) -> bool {
    !changes_link_at_port(&Method::POST, path)
        && matches!(
            segments(path)[..],
            ["operator", "snapshot"]
                | ["volumes", _, "files"]
                | ["blobs" | "build-files", _]
                | ["sandboxes", _, "files" | "archive" | "ports", ..]
        )
}

pub(super) fn is_for_data_plane(path: &str) -> bool {
    matches!(
        segments(path)[..],
        [
            "sandboxes",
            _,
            "exec" | "process" | "logs" | "usage" | "metrics" | "filesystem" | "files" | "archive" | "ports",
            ..
        ] | ["volumes", _, _]
    )
}

/// Every server reads the view and reaches sandboxes by itself.
pub(super) fn is_for_leader<B>(request: &Request<B>, view: &View) -> bool {
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    match segments(request.uri().path())[..] {
        ["pools", _, "plan"] => true,
        ["build-files", _] => false,
        ["sandboxes", _, "ports", ..] => changes_link_at_port(request.method(), request.uri().path()),
        // Any server runs a job, once the log can tell the leader of it.
        ["blobs", _, ..] | ["sandboxes", _, "snapshot" | "fork"] => view.revision() < JOBS_REVISION,
        _ => !is_read && !is_for_data_plane(request.uri().path()),
    }
}
