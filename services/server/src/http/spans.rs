//! The span of an HTTP request. A span is named for its route, since a path or a query may hold a secret.

use axum::http::{HeaderMap, HeaderValue, Request, StatusCode};
use sandfleet_telemetry::{TRACEPARENT_HEADER, TraceParent, continue_trace, mark_failed};
use tracing::Span;
use tracing::field::Empty;

/// `route` is asked only if spans are exported. With none, the request has no span.
pub(super) fn of_request<B>(request: &Request<B>, route: impl FnOnce() -> Option<&'static str>) -> Span {
    let Some(route) = tracing::span_enabled!(tracing::Level::INFO).then(route).flatten() else {
        return Span::none();
    };
    let span = tracing::info_span!(
        "request",
        otel.name = format!("{:.7} {route}", request.method().as_str()),
        otel.kind = "server",
        http.route = route,
        http.response.status_code = Empty,
    );
    continue_trace(span, || TraceParent::parse(request.headers().get(TRACEPARENT_HEADER)?.to_str().ok()?))
}

pub(super) fn note_status(span: &Span, status: StatusCode) {
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        mark_failed(span, status.as_u16());
    }
}

/// Makes the current span the parent of the next server's. With no span, the caller's own header goes on.
pub(super) fn pass_on(headers: &mut HeaderMap) {
    let parent = TraceParent::of(&Span::current());
    if let Some(value) = parent.and_then(|parent| HeaderValue::try_from(parent.to_string()).ok()) {
        headers.insert(TRACEPARENT_HEADER, value);
    }
}
