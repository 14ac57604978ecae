//! What can be asked about the past.

use std::sync::Arc;

use sandfleet_events::{SandboxKey, Timestamp};

use super::decisions::DecisionQuery;
use super::lifecycle::StepQuery;
use super::metering::Metering;
use super::overview::Subject;
use super::series::Window;

pub(crate) enum Question {
    State(Subject, Timestamp),
    Series(Window),
    Decisions(DecisionQuery),
    Steps(StepQuery),
    /// One turn of it. The answer is empty, and the metering has the result.
    Usage(Arc<Metering>),
    /// Only the events after this index.
    Timeline(SandboxKey, u64),
}
