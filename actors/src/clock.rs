//! Injected time.

use std::time::UNIX_EPOCH;

use sandfleet_events::Timestamp;
use tokio::time::Instant;

pub trait Clock: Send + Sync {
    fn now(&self) -> Timestamp;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp::MIN + UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}

/// Follows tokio's clock. When that is paused, time leaps from one timer to the next.
pub struct VirtualClock {
    start: Timestamp,
    started: Instant,
}

impl VirtualClock {
    pub fn starting_at(start: Timestamp) -> Self {
        Self { start, started: Instant::now() }
    }
}

impl Clock for VirtualClock {
    fn now(&self) -> Timestamp {
        self.start + self.started.elapsed()
    }
}
