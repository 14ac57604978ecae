//! Brings the view up to date for a call to a sandbox, and bounds how long calls go on when that fails.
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
use tokio::time::{Instant, sleep, timeout};

use crate::log_end::LogEnd;

/// Once NATS has taken longer, no call waits for it until it has answered again.
const ASK_TIMEOUT: Duration = Duration::from_millis(500);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const CERTAIN_READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A view that is known to be behind may lack a revocation, so it is used for no longer. This outlasts NATS's elections.
const MAX_LAG: Duration = Duration::from_secs(30);
/// While NATS does not say where the log ends, most likely nothing is committed. But this server may be on the wrong
/// side of a partition.
const MAX_NATS_SILENCE: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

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
    /// Set while the view is behind the log, or may be.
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

    pub fn attach(self: &Arc<Self>, log_end: LogEnd) {
        self.log_end.get_or_init(|| log_end.clone());
        let catch_up = Arc::clone(self);
        // The bounds hold for open streams too, so they cannot wait for the next call.
        tokio::spawn(async move {
            loop {
                sleep(CHECK_INTERVAL).await;
                catch_up.try_reaching(log_end.ask().await).await;
            }
        });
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
        if !self.is_complete.load(Relaxed) {
            self.try_reaching(self.prompt_log_end().await).await;
        }
        self.check_usable()
    }

    pub fn check_usable(&self) -> Result<(), ApiError> {
        if self.usable_until().is_some_and(|until| until <= Instant::now()) { Err(behind()) } else { Ok(()) }
    }

    pub async fn until_unusable(&self) {
        while self.check_usable().is_ok() {
            sleep(CHECK_INTERVAL).await;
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

    /// `end` is None if NATS has not said where the log ends.
    async fn try_reaching(&self, end: Option<u64>) {
        let grace = match end {
            Some(end) if self.read_to(end, READ_TIMEOUT).await.is_ok() => return,
            Some(_) => MAX_LAG,
            None => MAX_NATS_SILENCE,
        };
        let limit = Instant::now() + grace;
        let mut usable_until = self.usable_until();
        *usable_until = Some(usable_until.map_or(limit, |earlier| earlier.min(limit)));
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

    async fn is_usable_after(catch_up: &CatchUp, end: u64) -> bool {
        catch_up.try_reaching(Some(end)).await;
        catch_up.check_usable().is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn a_view_that_is_behind_is_used_only_for_a_while_and_not_before_it_has_caught_up_once() {
        // With no way to NATS, `if_possible` finds NATS silent.
        let catch_up = CatchUp::new(Arc::default());
        assert!(!is_usable_after(&catch_up, 1).await);
        assert!(catch_up.if_possible().await.is_err());
        catch_up.set_status(ViewStatus::Following);
        assert!(catch_up.if_possible().await.is_ok());
        assert!(is_usable_after(&catch_up, 1).await);
        tokio::time::advance(MAX_LAG).await;
        assert!(!is_usable_after(&catch_up, 1).await);
        assert!(catch_up.if_possible().await.is_err());
        catch_up.view.pass(1);
        assert!(is_usable_after(&catch_up, 1).await);
        assert!(is_usable_after(&catch_up, 2).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_view_is_used_only_for_a_while_when_nats_is_silent() {
        let catch_up = CatchUp::new(Arc::default());
        catch_up.set_status(ViewStatus::Following);
        let began = Instant::now();
        assert!(catch_up.if_possible().await.is_ok());
        catch_up.until_unusable().await;
        assert!((MAX_NATS_SILENCE..=MAX_NATS_SILENCE + CHECK_INTERVAL).contains(&began.elapsed()));
        assert!(catch_up.if_possible().await.is_err());
        assert!(is_usable_after(&catch_up, 0).await);
    }
}
