//! Brings the view up to date for a call to a sandbox, and never makes the call depend on that.
//!
//! A client that one server has just answered may turn to another at once. So a server asks NATS where the log ends,
//! which takes no vote of the replicas, and reads up to there. While NATS does not say, calls go by the view as it is.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use sandfleet_bus::internal::Backoff;
use sandfleet_events::ApiError;
use sandfleet_model::View;
use tokio::time::{Instant, timeout};

use crate::log_end::LogEnd;

/// Once NATS has taken longer, no call waits for it until it has answered again.
const ASK_TIMEOUT: Duration = Duration::from_millis(500);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const CERTAIN_READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A view that is known to be behind may lack a revocation, so it is used for no longer. This outlasts NATS's elections.
const MAX_LAG: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ViewStatus {
    /// The view gets each commit before anyone is answered.
    Complete,
    /// The view has reached the log's end, and gets each commit soon after it is made.
    Following,
    Unknown,
}

pub(super) struct CatchUp {
    view: Arc<View>,
    log_end: OnceLock<LogEnd>,
    is_complete: AtomicBool,
    is_nats_silent: Arc<AtomicBool>,
    /// Set while the view is behind the log.
    usable_until: Mutex<Option<Instant>>,
}

fn behind() -> ApiError {
    ApiError::unavailable("this server cannot catch up with the log: try again, or use another server")
}

impl CatchUp {
    pub fn new(view: Arc<View>) -> Self {
        Self {
            view,
            log_end: OnceLock::new(),
            is_complete: AtomicBool::new(false),
            is_nats_silent: Arc::default(),
            // A server that is still replaying the log may be far in the past.
            usable_until: Mutex::new(Some(Instant::now())),
        }
    }

    pub fn attach(&self, log_end: LogEnd) {
        self.log_end.get_or_init(|| log_end);
    }

    fn usable_until(&self) -> MutexGuard<'_, Option<Instant>> {
        self.usable_until.lock().expect("nothing panics under this lock")
    }

    pub fn set_status(&self, status: ViewStatus) {
        self.is_complete.store(status == ViewStatus::Complete, Relaxed);
        if status != ViewStatus::Unknown {
            *self.usable_until() = None;
        }
    }

    pub async fn if_possible(&self) -> Result<(), ApiError> {
        if self.is_complete.load(Relaxed) {
            return Ok(());
        }
        match self.prompt_log_end().await {
            Some(end) => self.read_or_tolerate(end).await,
            None => Ok(()),
        }
    }

    pub async fn for_certain(&self) -> Result<(), ApiError> {
        let end = self.log_end.get().ok_or_else(behind)?.ask().await.ok_or_else(behind)?;
        self.read_to(end, CERTAIN_READ_TIMEOUT).await
    }

    async fn prompt_log_end(&self) -> Option<u64> {
        let log_end = self.log_end.get().filter(|_| !self.is_nats_silent.load(Relaxed))?;
        let end = timeout(ASK_TIMEOUT, log_end.ask()).await.ok().flatten();
        if end.is_none() && !self.is_nats_silent.swap(true, Relaxed) {
            let log_end = log_end.clone();
            let is_nats_silent = Arc::clone(&self.is_nats_silent);
            tokio::spawn(async move {
                let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
                while log_end.ask().await.is_none() {
                    backoff.wait().await;
                }
                is_nats_silent.store(false, Relaxed);
            });
        }
        end
    }

    async fn read_or_tolerate(&self, end: u64) -> Result<(), ApiError> {
        let Err(refusal) = self.read_to(end, READ_TIMEOUT).await else { return Ok(()) };
        let now = Instant::now();
        if now < *self.usable_until().get_or_insert(now + MAX_LAG) { Ok(()) } else { Err(refusal) }
    }

    async fn read_to(&self, end: u64, limit: Duration) -> Result<(), ApiError> {
        timeout(limit, self.view.reach(end)).await.map_err(|_| behind())?;
        *self.usable_until() = None;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_view_that_is_known_to_be_behind_is_used_only_for_a_while_and_not_before_it_has_caught_up_once()
    {
        let catch_up = CatchUp::new(Arc::default());
        assert!(catch_up.read_or_tolerate(1).await.is_err());
        catch_up.set_status(ViewStatus::Following);
        assert!(catch_up.read_or_tolerate(1).await.is_ok());
        tokio::time::advance(MAX_LAG).await;
        assert!(catch_up.read_or_tolerate(1).await.is_err());
        catch_up.view.pass(1);
        assert!(catch_up.read_or_tolerate(1).await.is_ok());
        assert!(catch_up.read_or_tolerate(2).await.is_ok());
    }
}
