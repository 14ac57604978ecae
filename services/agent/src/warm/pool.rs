//! The warm sandboxes of one template, and when to try again after a failure.

use std::collections::VecDeque;
use std::time::Duration;

use sandfleet_events::{WarmShare, backoff};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::metrics::METRICS;
use crate::runtime::{BootSpec, Prepared};

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_mins(5);

pub(super) struct Pool {
    pub id: u64,
    pub share: WarmShare,
    pub ready: VecDeque<Box<dyn Prepared>>,
    pub booting: u32,
    pub image: Fetch,
    pub short_since: Option<Instant>,
    pub failures: u32,
    pub last_failure: Option<Failure>,
}

pub(super) struct Failure {
    pub message: String,
    pub retry_at: Instant,
}

/// An image can take minutes to come, and must not hold up the other templates.
pub(super) enum Fetch {
    Due,
    UnderWay(AbortHandle),
    Done,
}

impl Pool {
    pub fn new(id: u64, share: WarmShare) -> Self {
        Self {
            id,
            share,
            ready: VecDeque::new(),
            booting: 0,
            image: Fetch::Due,
            short_since: None,
            failures: 0,
            last_failure: None,
        }
    }

    pub fn boot_spec(&self) -> BootSpec {
        let mut limits = self.share.size;
        limits.cpu_millis = limits.cpu_millis.max(self.share.cpu_max_millis.unwrap_or(0));
        BootSpec::new(Some(self.share.pin), limits)
    }

    pub fn stock(&self) -> u32 {
        self.ready.len() as u32
    }

    pub fn fail(&mut self, why: String) {
        METRICS.warm_failures.inc();
        tracing::warn!(template = %self.share.template, "cannot keep a sandbox warm: {why}");
        // With no jitter, since the fault simulation runs this and must repeat exactly.
        let retry_at = Instant::now() + backoff(FIRST_RETRY_DELAY, self.failures, LONGEST_RETRY_DELAY);
        self.last_failure =
            Some(Failure { message: format!("template {}: {why}", self.share.template), retry_at });
        self.failures = self.failures.saturating_add(1);
    }

    pub fn take_living(&mut self, wanted: &BootSpec) -> Option<Box<dyn Prepared>> {
        let position = self.ready.iter().position(|it| it.is_alive() && it.has_cpus_for(wanted))?;
        self.ready.remove(position)
    }

    /// The sandboxes that have ended while they waited, which counts as a failure.
    pub fn take_dead(&mut self) -> VecDeque<Box<dyn Prepared>> {
        let (living, dead): (VecDeque<_>, VecDeque<_>) =
            self.ready.drain(..).partition(|prepared| prepared.is_alive());
        self.ready = living;
        if !dead.is_empty() {
            self.fail("its guest ended while it waited".to_owned());
        } else if self.stock() > 0 && self.last_failure.is_none() {
            self.failures = 0;
        }
        dead
    }
}
