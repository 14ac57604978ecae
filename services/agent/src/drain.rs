//! Emptying a worker before its agent stops, for where sandboxes cannot outlive the agent, as in a container.
//!
//! The agent offers no slots, says when it will stop, and waits while the server moves or hibernates what can be saved.
//! That takes no right beyond its own heartbeats, leaves an operator's cordon as it is, and is undone by
//! the next agent's first heartbeat.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// How long an empty worker waits to hear that no start is on its way, and for its last messages to leave.
pub(crate) const SERVER_TIMEOUT: Duration = Duration::from_secs(5);

/// Once this has a value, the agent gives its sandboxes that long to end, ends the rest, and returns.
pub type DrainRequest = watch::Receiver<Option<Duration>>;

pub(crate) async fn requested(request: &mut DrainRequest) -> Duration {
    match request.wait_for(Option::is_some).await.ok().and_then(|limit| *limit) {
        Some(limit) => limit,
        None => std::future::pending().await,
    }
}

pub(crate) struct Drain {
    began: Instant,
    limit: Duration,
    /// Whether a server has answered a heartbeat without slots. Every start comes before that answer.
    pub is_heard: bool,
}

impl Drain {
    pub fn begin(limit: Duration) -> Self {
        Self { began: Instant::now(), limit, is_heard: false }
    }

    pub fn millis_left(&self) -> u64 {
        self.limit.saturating_sub(self.began.elapsed()).as_millis().try_into().unwrap_or(u64::MAX)
    }

    pub fn is_out_of_time(&self) -> bool {
        self.began.elapsed() >= self.limit
    }

    pub fn expects_starts(&self) -> bool {
        !self.is_heard && self.began.elapsed() < SERVER_TIMEOUT
    }

    /// Returns when one of those two changes by time alone.
    pub async fn next_change(&self) {
        let elapsed = self.began.elapsed();
        match [self.limit, SERVER_TIMEOUT].into_iter().filter(|&after| after > elapsed).min() {
            Some(after) => tokio::time::sleep(after - elapsed).await,
            None => std::future::pending().await,
        }
    }
}
