//! Which lane each route is in. E2B's control routes have the same shapes as the native ones.

use axum::http::{Method, Uri};

use super::paths::changes_link_at_port;
use crate::admission::Queue;
use crate::lane::Lane;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Class {
    pub lane: Lane,
    pub queue: Option<Queue>,
    pub body: BodyKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BodyKind {
    /// The body is read into memory.
    Whole,
    /// The body is passed on as it comes.
    Upload,
    /// The body is passed on as it comes, and may be silent for long unless it has a length.
    Duplex,
}

impl Class {
    pub const fn call(body: BodyKind) -> Self {
        Self { lane: Lane::Calls, queue: None, body }
    }

    pub fn of(method: &Method, uri: &Uri, is_tenant: bool) -> Self {
        let path = uri.path();
        let mut segments =
            path.strip_prefix("/v1").or(path.strip_prefix("/v2")).unwrap_or(path).split('/').skip(1);
        let segments = [segments.next(), segments.next(), segments.next()];
        let is_past =
            || uri.query().is_some_and(|query| !query.split('&').all(|pair| pair.starts_with("stale")));
        let (lane, queue) = match (method.as_str(), segments) {
            (
                "POST",
                [Some("sandboxes"), None, _]
                | [Some("sandboxes"), _, Some("fork" | "move" | "snapshot" | "snapshots")],
            ) => (Lane::Claims, None),
            ("DELETE", [Some("sandboxes"), None, _]) => (Lane::Leases, Some(Queue::Releases)),
            ("DELETE", [Some("sandboxes"), _, None])
            | ("POST", [Some("sandboxes"), _, Some("renew" | "pause" | "resume" | "timeout" | "connect")]) => {
                (Lane::Leases, None)
            }
            (_, [Some("sandboxes"), _, Some("files" | "archive")]) => return Self::call(BodyKind::Upload),
            // A flood of visitors must not keep their link from being revoked.
            ("DELETE", [Some("sandboxes"), _, Some("links")]) => (Lane::Leases, None),
            (_, [Some("sandboxes"), _, Some("ports")]) if changes_link_at_port(method, path) => {
                (if method == Method::DELETE { Lane::Leases } else { Lane::Claims }, None)
            }
            (_, [Some("sandboxes"), _, Some("ports")]) => return Self::call(BodyKind::Duplex),
            (_, [Some("sandboxes"), _, Some("timeline")] | [Some("history"), ..]) => {
                (Lane::History, Some(Queue::History))
            }
            // E2B's logs have the timeline in them.
            (_, [Some("sandboxes"), _, Some("logs")]) if !path.starts_with("/v1") => {
                (Lane::History, Some(Queue::History))
            }
            (_, [Some("fleet"), ..]) if is_past() => (Lane::History, Some(Queue::History)),
            (_, [Some("sandboxes" | "templates" | "snapshots"), None, _] | [Some("fleet"), ..]) => {
                (Lane::History, Some(Queue::Lists))
            }
            ("POST", [Some("v3"), Some("templates"), _] | [Some("templates"), _, Some("builds")]) => {
                (Lane::Claims, None)
            }
            ("GET", [Some("manifests"), _, None]) => (Lane::History, Some(Queue::Lists)),
            ("GET", [Some("manifests"), ..]) => (Lane::Calls, None),
            ("PUT" | "DELETE", [Some("manifests"), Some("sandbox"), _]) => (Lane::Leases, None),
            (_, [Some("manifests"), ..]) => (Lane::Claims, None),
            (_, [Some("manifest-changes"), ..]) => (Lane::History, None),
            (_, [Some("build-files"), ..]) => return Self::call(BodyKind::Upload),
            ("POST", [Some("builds"), ..]) => (Lane::Claims, None),
            (_, [Some("builds"), None, _]) => (Lane::History, Some(Queue::Lists)),
            (_, [Some("builds"), ..]) => (Lane::Calls, None),
            (_, [Some("usage"), ..] | [Some("events"), Some("sandboxes"), _]) => {
                (Lane::History, Some(Queue::History))
            }
            (_, [Some("events"), Some("webhooks"), _]) => (Lane::Calls, None),
            (_, [Some("volumes"), _, Some("files")] | [Some("volumecontent"), _, Some("file")]) => {
                return Self::call(BodyKind::Upload);
            }
            ("GET", [Some("volumes"), None, _]) => (Lane::History, Some(Queue::Lists)),
            (_, [Some("volumes"), ..]) => (Lane::Calls, None),
            (_, [Some("events"), ..]) => (Lane::History, None),
            (_, [Some("blobs"), ..] | [Some("operator"), Some("snapshot"), _]) if !is_tenant => {
                return Self { lane: Lane::Operator, queue: None, body: BodyKind::Upload };
            }
            (_, [first, ..]) if is_tenant || first == Some("sandboxes") => (Lane::Calls, None),
            _ => (Lane::Operator, None),
        };
        Self { lane, queue, body: BodyKind::Whole }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_and_its_e2b_twin_share_a_lane_and_no_tenant_gets_into_the_operators() {
        for (lane, routes) in [
            (
                Lane::Claims,
                "POST /v1/sandboxes,POST /v2/sandboxes,POST /sandboxes,POST /v1/sandboxes/a/fork,POST /v1/sandboxes/a/move",
            ),
            (
                Lane::Leases,
                "DELETE /v1/sandboxes/a/links/b,DELETE /v1/sandboxes/a/ports/80/links/b,DELETE /v1/sandboxes/a,DELETE /sandboxes/a,POST /v1/sandboxes/a/renew,POST /sandboxes/a/timeout",
            ),
            (
                Lane::History,
                "GET /v1/sandboxes,GET /v2/sandboxes,GET /v1/events,GET /v1/sandboxes/a/timeline",
            ),
            (
                Lane::Calls,
                "GET /v1/sandboxes/a,POST /v1/sandboxes/a/ports/80/renew,GET /v1/status,PUT /v1/blobs/a,GET /",
            ),
        ] {
            for (method, path) in routes.split(',').filter_map(|route| route.split_once(' ')) {
                let class = Class::of(&method.parse().unwrap(), &path.parse().unwrap(), true);
                assert_eq!(class.lane, lane, "{method} {path}");
            }
        }
        assert_eq!(
            Class::of(&Method::POST, &Uri::from_static("/v1/workers/a/drain"), false).lane,
            Lane::Operator
        );
    }
}
