//! The servers of this region that read only an earlier revision of the log.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::REVISION;
use tokio::time::Instant;

/// An older server that has fallen silent may only be restarting, so it holds the gate for this long.
pub(crate) const HOLD_TIME: Duration = Duration::from_secs(30);
const MAX_SERVERS: usize = 256;

/// When each server of an earlier revision was last heard, by its name and address. Those outlast a restart.
#[derive(Default)]
pub(crate) struct OlderServers(Mutex<BTreeMap<String, Instant>>);

impl OlderServers {
    fn recent(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        let mut servers = self.0.lock().expect("nothing panics under this lock");
        servers.retain(|_, heard_at| heard_at.elapsed() < HOLD_TIME);
        servers
    }

    pub fn names(&self) -> Vec<String> {
        self.recent().keys().cloned().collect()
    }

    pub fn hear(&self, server: String, reads_revision: u32) {
        let mut servers = self.recent();
        servers.remove(&server);
        if reads_revision < REVISION && servers.len() < MAX_SERVERS {
            servers.insert(server, Instant::now());
        }
    }
}
