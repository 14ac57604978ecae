//! Why a build cannot go on.

use sandfleet_events::{ApiError, BuildFailure, ErrorCode};

const MAX_MESSAGE_CHARS: usize = 2048;

#[derive(Default)]
pub(super) struct Fault {
    pub message: String,
    pub exit_code: Option<i32>,
    pub unknown_user: Option<String>,
    /// The fleet is at fault and not the plan, so another attempt may succeed.
    pub is_transient: bool,
}

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub fn at(self, step: String, label: String) -> BuildFailure {
        let mut failure = BuildFailure::default();
        failure.step = step;
        failure.label = label;
        failure.message = self.message.chars().take(MAX_MESSAGE_CHARS).collect();
        failure.exit_code = self.exit_code;
        failure.unknown_user = self.unknown_user;
        failure
    }
}

impl From<ApiError> for Fault {
    fn from(error: ApiError) -> Self {
        let is_transient = error.code.is_transient() || error.code == ErrorCode::SandboxUnreachable;
        Self { is_transient, ..Self::new(error.message) }
    }
}
