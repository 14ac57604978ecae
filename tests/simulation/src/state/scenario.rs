//! What every seed has in common.

use std::time::Duration;

use sandfleet_events::PoolId;

pub const LOST_AFTER: Duration = Duration::from_secs(30);

pub const MIN_MACHINES: usize = 1;

pub const LONGEST_DELAY_MILLIS: u64 = 8000;

/// The shared template that has a checkpoint.
pub const SNAPSHOT: &str = "snapshot";

/// The value of every `env`.
pub const SECRET: &str = "a-value-that-nobody-may-read";

pub fn scaled_pool() -> PoolId {
    "cloud".parse().expect("the word is an id")
}
