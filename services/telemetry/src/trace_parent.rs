//! W3C's `traceparent`, which names a span of another process.

use std::collections::HashMap;
use std::fmt;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId, TraceState};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use serde::Serialize;
use serde_json::json;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub const TRACEPARENT_HEADER: &str = "traceparent";
/// Version 0 has 55. A later one may have more.
const MAX_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    trace: TraceId,
    span: SpanId,
    flags: TraceFlags,
}

impl TraceParent {
    pub fn parse(header: &str) -> Option<Self> {
        let header = (header.len() <= MAX_BYTES).then(|| header.to_owned())?;
        let headers = HashMap::from([(TRACEPARENT_HEADER.to_owned(), header)]);
        Self::of_context(&TraceContextPropagator::new().extract_with_context(&Context::new(), &headers))
    }

    /// None unless spans are exported.
    pub fn of(span: &Span) -> Option<Self> {
        if span.is_disabled() { None } else { Self::of_context(&span.context()) }
    }

    fn of_context(context: &Context) -> Option<Self> {
        let span = context.span();
        let ids = span.span_context();
        ids.is_valid().then(|| Self { trace: ids.trace_id(), span: ids.span_id(), flags: ids.trace_flags() })
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{}-{:02x}", self.trace, self.span, self.flags)
    }
}

/// Gives a new span its parent, if `parent` finds one. A disabled span does not even ask.
pub fn continue_trace(span: Span, parent: impl FnOnce() -> Option<TraceParent>) -> Span {
    if !span.is_disabled()
        && let Some(parent) = parent()
    {
        let ids = SpanContext::new(parent.trace, parent.span, parent.flags, true, TraceState::NONE);
        // This fails only for a span that has been entered, which then stays in its own trace.
        let _ = span.set_parent(Context::new().with_remote_span_context(ids));
    }
    span
}

/// `kind` is a code or a status, written as the API writes it. An error's message may quote a user's input, and so stays out of spans.
pub fn mark_failed(span: &Span, kind: impl Serialize) {
    if !span.is_disabled() {
        span.set_attribute("error.type", json!(kind).to_string().trim_matches('"').to_owned());
        span.set_status(Status::error(""));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_written_as_it_was_read_and_a_bad_one_is_no_parent() {
        let header = "00-000102030405060708090a0b0c0d0e0f-0001020304050607-01";
        assert_eq!(TraceParent::parse(header).unwrap().to_string(), header);
        for bad in ["", "00-0-0-01", "é-é-é-é", &header[3..], &header.replace("00-", "ff-")] {
            assert_eq!(TraceParent::parse(bad), None, "{bad}");
        }
    }
}
