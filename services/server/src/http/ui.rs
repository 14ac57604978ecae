//! The dashboard's files, which are built into the binary and open to all. They hold no data.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS, X_FRAME_OPTIONS,
};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use sandfleet_events::Digest;

/// With Trusted Types and no policy, the browser itself refuses to turn any text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 7] = [
    (CONTENT_SECURITY_POLICY, POLICY),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (X_FRAME_OPTIONS, "DENY"),
    (REFERRER_POLICY, "no-referrer"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    // A browser asks each time, so an upgrade never leaves it with files of two releases.
    (CACHE_CONTROL, "no-cache"),
];

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../ui/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "core/actions.js",
    "core/api.js",
    "core/confirm.js",
    "core/dom.js",
    "core/format.js",
    "core/notices.js",
    "core/parts.js",
    "core/place.js",
    "core/poller.js",
    "core/session.js",
    "core/theme.js",
    "frame/chart.js",
    "frame/dashboard.js",
    "frame/header.js",
    "frame/sign-in.js",
    "frame/summary.js",
    "frame/time-travel.js",
    "icon.svg",
    "index.html",
    "main.js",
    "map/layout.js",
    "map/machines.js",
    "map/map.js",
    "map/paint.js",
    "style/frame.css",
    "style/graphics.css",
    "style/parts.css",
    "style/theme.css",
    "views/decisions.js",
    "views/fleet.js",
    "views/health.js",
    "views/sandboxes.js",
    "views/timeline.js",
    "views/waiting.js",
    "views/worker.js",
];

pub(super) fn owns(path: &str) -> bool {
    path == "/" || path.strip_prefix("/ui").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(super) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // Every address is relative, so the dashboard also works under a proxy's prefix.
    let router = Router::new().route("/ui", get(async || Redirect::permanent("ui/")));
    let router = router.route("/", get(async || Redirect::temporary("ui/")));
    FILES.iter().fold(router, |router, &(name, text)| {
        let tag = format!("\"{}\"", Digest::of(&[text.as_bytes()]));
        let path = format!("/ui/{}", name.trim_end_matches("index.html"));
        router.route(&path, get(async move |asked: HeaderMap| file(name, text, &tag, &asked)))
    })
}

fn file(name: &str, text: &'static str, tag: &str, asked: &HeaderMap) -> Response {
    if asked.get(IF_NONE_MATCH).is_some_and(|held| held == tag) {
        return (StatusCode::NOT_MODIFIED, HEADERS, [(ETAG, tag)]).into_response();
    }
    let content_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    (HEADERS, [(ETAG, tag), (CONTENT_TYPE, content_type)], text).into_response()
}
