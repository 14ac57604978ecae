//! Who follows a main command's output, so that its guest overwrites nothing that they have yet to read.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use sandfleet_bus::internal::LogFollower;
use sandfleet_events::{ExecId, SandboxUid};
use sandfleet_guest_protocol::tail::FOLLOWER_TIMEOUT;
use tokio::time::{Instant, sleep_until};

use crate::runtime::Instance;

/// For one sandbox. Further followers are served, and hold nothing back.
const MAX_FOLLOWERS: usize = 16;

struct Cursor {
    offset: u64,
    expires_at: Instant,
}

type Cursors = HashMap<SandboxUid, HashMap<ExecId, Cursor>>;

#[derive(Default)]
pub(crate) struct Followers(Mutex<Cursors>);

impl Followers {
    fn cursors(&self) -> MutexGuard<'_, Cursors> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub fn note(self: &Arc<Self>, sandbox: SandboxUid, instance: &Arc<dyn Instance>, follower: LogFollower) {
        let LogFollower { id, offset } = follower;
        let mut all = self.cursors();
        let is_first = !all.contains_key(&sandbox);
        let cursors = all.entry(sandbox).or_default();
        if cursors.len() < MAX_FOLLOWERS || cursors.contains_key(&id) {
            cursors.insert(id, Cursor { offset, expires_at: Instant::now() + FOLLOWER_TIMEOUT });
        }
        drop(all);
        let next_expiry = self.update_guest(&**instance, sandbox);
        if is_first {
            tokio::spawn(Arc::clone(self).expire(Arc::clone(instance), sandbox, next_expiry));
        }
    }

    async fn expire(
        self: Arc<Self>,
        instance: Arc<dyn Instance>,
        sandbox: SandboxUid,
        mut next: Option<Instant>,
    ) {
        while let Some(expiry) = next {
            sleep_until(expiry).await;
            next = self.update_guest(&*instance, sandbox);
        }
    }

    /// Gives when the next follower expires.
    fn update_guest(&self, instance: &dyn Instance, sandbox: SandboxUid) -> Option<Instant> {
        let mut all = self.cursors();
        let cursors = all.get_mut(&sandbox)?;
        cursors.retain(|_, cursor| cursor.expires_at > Instant::now());
        instance.keep_output_from(cursors.values().map(|cursor| cursor.offset).min());
        let next = cursors.values().map(|cursor| cursor.expires_at).min();
        if next.is_none() {
            all.remove(&sandbox);
        }
        next
    }
}
