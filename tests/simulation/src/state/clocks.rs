//! How far each clock is from the true time.

use std::fmt::Debug;
use std::time::Duration;

use sandfleet_events::Timestamp;

/// How many milliseconds a clock is ahead of the true time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offset(pub i64);

impl Offset {
    pub fn between(truth: Timestamp, shown: Timestamp) -> Self {
        Self(shown.as_millis().cast_signed() - truth.as_millis().cast_signed())
    }

    pub fn size(self) -> Duration {
        Duration::from_millis(self.0.unsigned_abs())
    }
}

/// The clocks that have a vote on the log's time.
#[derive(Default)]
pub struct Clocks {
    pub servers: Vec<Offset>,
    /// Of one node, or of three. The first leads the log.
    pub nats: Vec<Offset>,
    pub last_frame: Option<Stamp>,
}

/// What is stored with a frame.
#[derive(Clone, Copy)]
pub struct Stamp {
    /// None once the writer's machine has rebooted.
    pub writer: Option<usize>,
    pub log_time: Offset,
    /// By NATS's clock.
    pub stored_at: Timestamp,
}
