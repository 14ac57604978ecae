//! What can be asked about the past.

use sandfleet_events::{SandboxKey, Timestamp};

use super::decisions::DecisionQuery;
use super::overview::Subject;
use super::series::Window;

pub(crate) enum Question {
    State(Subject, Timestamp),
    Series(Window),
    Decisions(DecisionQuery),
    /// Only the events after this index.
    Timeline(SandboxKey, u64),
}
