//! The warm sandboxes of one template, and when to try again after a failure.

use std::collections::VecDeque;
use std::time::Duration;

use sandfleet_events::{WarmShare, backoff};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::driver::{Blank, Prepared};
use crate::metrics::METRICS;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_mins(5);

pub(super) struct Shelf<P> {
    pub id: u64,
    pub share: WarmShare,
    pub ready: VecDeque<P>,
    pub booting: u32,
    pub image: Fetch,
    pub short_since: Option<Instant>,
    pub failures: u32,
    /// Why the last one failed, and when to try again.
    pub trouble: Option<(String, Instant)>,
}

/// An image can take minutes to come, and must not hold up the other shelves.
pub(super) enum Fetch {
    Due,
    UnderWay(AbortHandle),
    Done,
}

impl<P: Prepared> Shelf<P> {
    pub fn new(id: u64, share: WarmShare) -> Self {
        let (ready, booting, short_since, failures, trouble) = Default::default();
        Self { id, share, ready, booting, image: Fetch::Due, short_since, failures, trouble }
    }

    pub fn blank(&self) -> Blank {
        Blank { pin: Some(self.share.pin), limits: self.share.size }
    }

    pub fn stock(&self) -> u32 {
        self.ready.len() as u32
    }

    pub fn fail(&mut self, why: String) {
        METRICS.warm_failures.inc();
        tracing::warn!(template = %self.share.template, "cannot keep a sandbox warm: {why}");
        let retry_at = Instant::now() + backoff(FIRST_RETRY, self.failures, LONGEST_RETRY);
        self.trouble = Some((format!("template {}: {why}", self.share.template), retry_at));
        self.failures = self.failures.saturating_add(1);
    }

    pub fn take_living(&mut self) -> Option<P> {
        let position = self.ready.iter().position(Prepared::is_alive)?;
        self.ready.remove(position)
    }

    /// Those that have ended while they waited, which counts as a failure.
    pub fn take_dead(&mut self) -> VecDeque<P> {
        let (living, dead): (VecDeque<_>, VecDeque<_>) = self.ready.drain(..).partition(Prepared::is_alive);
        self.ready = living;
        if !dead.is_empty() {
            self.fail("its guest ended while it waited".to_owned());
        } else if self.stock() > 0 && self.trouble.is_none() {
            self.failures = 0;
        }
        dead
    }
}
