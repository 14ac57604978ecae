//! How long a lease is asked for.

use std::time::Duration;

use crate::Timestamp;

/// What a claim or a renewal asks of a lease, before any limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::exhaustive_enums)]
pub enum LeaseRequest {
    Default,
    For(Duration),
    /// As it was sent. A grant rounds it up to a whole second.
    Until(Timestamp),
}

impl LeaseRequest {
    pub fn new(ttl_seconds: Option<u64>, shutdown_time: Option<Timestamp>) -> Self {
        match (shutdown_time, ttl_seconds) {
            (Some(time), _) => Self::Until(time),
            (None, None | Some(0)) => Self::Default,
            (None, Some(seconds)) => Self::For(Duration::from_secs(seconds)),
        }
    }
}
