//! Wakes a paused sandbox for a call. It asks the leader on the bus, as a client would, so any server can.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use backon::Retryable;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use sandfleet_bus::internal::{Bus, ResumeRequest, retry_policy};
use sandfleet_events::{ApiError, SandboxUid};
use sandfleet_model::{SandboxRecord, View};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use crate::errors::try_again;

/// A sandbox with `auto_resume` gets its own ttl, or this if that is shorter.
const LEAST_RESUMED_SECONDS: u64 = 300;
/// How long a wake waits for a leader, and then for its own event. It covers an election.
const LEADER_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Gives the sandbox's version once the wake is logged.
type Wake = Shared<BoxFuture<'static, Result<u64, ApiError>>>;

pub(super) struct Waker {
    view: Arc<View>,
    /// These small requests must not wait behind the tunnels' bytes.
    bus: OnceLock<Bus>,
    /// By the version that was seen paused. Each entry began with a call that was admitted.
    under_way: Mutex<HashMap<(SandboxUid, u64), Wake>>,
}

impl Waker {
    pub fn new(view: Arc<View>) -> Self {
        Self { view, bus: OnceLock::new(), under_way: Mutex::default() }
    }

    pub fn attach(&self, bus: Bus) {
        self.bus.get_or_init(|| bus);
    }

    fn under_way(&self) -> MutexGuard<'_, HashMap<(SandboxUid, u64), Wake>> {
        self.under_way.lock().expect("nothing panics under this lock")
    }

    /// Gives the sandbox once the view has the wake, which may be before it runs. Calls at once share one request.
    pub async fn wake(
        self: &Arc<Self>,
        sandbox: &Arc<SandboxRecord>,
    ) -> Result<Arc<SandboxRecord>, ApiError> {
        let seen = sandbox.receipt(false);
        let key = (seen.uid, seen.version);
        let start = || {
            let waker = Arc::clone(self);
            let sandbox = Arc::clone(sandbox);
            // A task of its own, so that the entry goes even if every caller hangs up.
            let asking = tokio::spawn(async move {
                let answer = waker.keep_asking(&sandbox).await;
                waker.under_way().remove(&key);
                answer
            });
            asking.map(|answer| answer.map_err(try_again)?).boxed().shared()
        };
        let wake = self.under_way().entry(key).or_insert_with(start).clone();
        let version = wake.await?;
        let has_wake = |latest: &SandboxRecord| latest.receipt(false).version >= version;
        let latest = self.view.wait_for(&seen, sleep(LEADER_TIMEOUT), has_wake).await?;
        match has_wake(&latest) {
            true => Ok(latest),
            false => Err(ApiError::unavailable("this server cannot catch up with the log: try again")),
        }
    }

    async fn keep_asking(&self, sandbox: &SandboxRecord) -> Result<u64, ApiError> {
        let give_up_at = Instant::now() + LEADER_TIMEOUT;
        let may_pass = |error: &ApiError| error.code.is_transient() && Instant::now() < give_up_at;
        (|| self.ask(sandbox)).retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY)).when(may_pass).await
    }

    async fn ask(&self, sandbox: &SandboxRecord) -> Result<u64, ApiError> {
        #[derive(Deserialize)]
        struct Answer {
            version: u64,
        }
        let bus = self.bus.get().ok_or_else(|| try_again("this server has not reached NATS yet"))?;
        let spec = sandbox.spec();
        let request = ResumeRequest {
            id: sandbox.key.id.clone(),
            ttl_seconds: spec.auto_resume.then(|| spec.ttl_seconds.unwrap_or(0).max(LEAST_RESUMED_SECONDS)),
            shutdown_time: None,
            timeout: Some(Duration::ZERO),
            memory: None,
            // A pause with no record of its cause may be that of a leader which knows no wakes.
            is_wake: sandbox.pause().is_some() || sandbox.is_hibernated(),
        };
        let answer = bus.request(bus.subjects.api(&sandbox.key.tenant, "resume"), &request).await;
        answer.map_err(try_again)?.map(|Answer { version }| version)
    }
}
