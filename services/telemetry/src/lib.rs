//! Carries a trace from a caller through the servers to an agent. Private to the project.
//!
//! Spans are those of `tracing`. Unless the process exports them, each is disabled, and nothing here does any work.
//! A span's fields are ids, sizes and codes: never a secret, an `env` value, a query or a message's text.

mod claims;
mod starts;
mod trace_parent;

pub use claims::{ClaimTraces, PendingClaim};
pub use starts::{START_TRACES_HEADER, StartTraces};
pub use trace_parent::{TRACEPARENT_HEADER, TraceParent, continue_trace, mark_failed};
