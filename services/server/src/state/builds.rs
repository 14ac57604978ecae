//! What a server keeps in memory about builds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use sandfleet_events::TenantId;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// Each for one tenant, and then for the server. An upload has a piece in memory, and then takes a thread.
const UPLOADS_AT_ONCE: [usize; 2] = [4, 64];
/// Each asks NATS several times a second.
const MAX_LOG_FOLLOWERS: usize = 256;

pub(crate) struct BuildTurns {
    /// A build has been started.
    pub wanted: Notify,
    pub log_followers: Semaphore,
    uploads: Arc<Semaphore>,
    uploads_by_tenant: Mutex<HashMap<TenantId, Weak<Semaphore>>>,
}

impl Default for BuildTurns {
    fn default() -> Self {
        Self {
            wanted: Notify::new(),
            log_followers: Semaphore::new(MAX_LOG_FOLLOWERS),
            uploads: Arc::new(Semaphore::new(UPLOADS_AT_ONCE[1])),
            uploads_by_tenant: Mutex::default(),
        }
    }
}

impl BuildTurns {
    pub async fn turn_to_upload(&self, tenant: &TenantId) -> [OwnedSemaphorePermit; 2] {
        let own = self.uploads_of(tenant).acquire_owned().await;
        [own, Arc::clone(&self.uploads).acquire_owned().await]
            .map(|turn| turn.expect("the turns are never closed"))
    }

    fn uploads_of(&self, tenant: &TenantId) -> Arc<Semaphore> {
        let mut all = self.uploads_by_tenant.lock().expect("a panic ends the process");
        all.retain(|_, turns| turns.strong_count() > 0);
        let turns = all.get(tenant).and_then(Weak::upgrade);
        let turns = turns.unwrap_or_else(|| Arc::new(Semaphore::new(UPLOADS_AT_ONCE[0])));
        all.insert(tenant.clone(), Arc::downgrade(&turns));
        turns
    }
}
