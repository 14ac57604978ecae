//! Keeps all parts from being deleted while a backup reads them, or a restore stores them.
//!
//! A backup can have millions of parts, so they are not held one by one.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedRwLockReadGuard;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::state::Api;

/// How often a standby tells the leader that it still holds the parts.
pub(super) const RENEW_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct PartsHold {
    _own: OwnedRwLockReadGuard<()>,
    renewing: JoinHandle<()>,
}

/// A lost call does no harm, since the leader waits for several. With no leader, nothing is deleted.
async fn tell_leader(api: &Api) {
    if !api.is_leader() {
        let _ = timeout(RENEW_INTERVAL, api.hold_parts_at_leader()).await;
    }
}

impl PartsHold {
    /// Waits for the deletions that this server has under way.
    pub async fn take(api: &Arc<Api>) -> Self {
        let own = Arc::clone(&api.blobs.parts).read_owned().await;
        tell_leader(api).await;
        let api = Arc::clone(api);
        let renewing = tokio::spawn(async move {
            loop {
                sleep(RENEW_INTERVAL).await;
                tell_leader(&api).await;
            }
        });
        Self { _own: own, renewing }
    }
}

impl Drop for PartsHold {
    fn drop(&mut self) {
        self.renewing.abort();
    }
}
