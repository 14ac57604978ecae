//! Notices a client that has stopped sending its request, or reading its answer.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs only while the server waits for the client.
#[derive(Default)]
pub(super) struct StallTimer(Option<Pin<Box<Sleep>>>);

impl StallTimer {
    pub fn reset(&mut self) {
        self.0 = None;
    }

    pub fn poll_stalled(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.0.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT))).as_mut().poll(context)
    }
}
