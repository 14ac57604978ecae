//! Who follows a main command's output, so that its guest overwrites nothing that they have yet to read.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use sandfleet_bus::internal::LogFollower;
use sandfleet_events::{ExecId, Uid};
use sandfleet_guest::tail::FOLLOWER_TIMEOUT;
use tokio::time::{Instant, sleep_until};

use crate::driver::Guests;

/// Of one sandbox. Further ones are served, and hold nothing back.
const MAX_FOLLOWERS: usize = 16;

struct Place {
    offset: u64,
    expires_at: Instant,
}

type Places = HashMap<Uid, HashMap<ExecId, Place>>;

#[derive(Default)]
pub(crate) struct Followers(Mutex<Places>);

impl Followers {
    fn places(&self) -> MutexGuard<'_, Places> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub fn note(
        self: &Arc<Self>,
        driver: &Arc<impl Guests>,
        sandbox: Uid,
        LogFollower { id, offset }: LogFollower,
    ) {
        let mut all = self.places();
        let is_first = !all.contains_key(&sandbox);
        let places = all.entry(sandbox).or_default();
        if places.len() < MAX_FOLLOWERS || places.contains_key(&id) {
            places.insert(id, Place { offset, expires_at: Instant::now() + FOLLOWER_TIMEOUT });
        }
        drop(all);
        let next_expiry = self.update_guest(&**driver, sandbox);
        if is_first {
            tokio::spawn(Arc::clone(self).expire(Arc::clone(driver), sandbox, next_expiry));
        }
    }

    async fn expire(self: Arc<Self>, driver: Arc<impl Guests>, sandbox: Uid, mut next: Option<Instant>) {
        while let Some(expiry) = next {
            sleep_until(expiry).await;
            next = self.update_guest(&*driver, sandbox);
        }
    }

    /// Gives when the next follower expires.
    fn update_guest(&self, driver: &impl Guests, sandbox: Uid) -> Option<Instant> {
        let mut all = self.places();
        let places = all.get_mut(&sandbox)?;
        places.retain(|_, place| place.expires_at > Instant::now());
        // A sandbox that has ended has no file, and writes no more.
        let _ = driver.keep_output_from(sandbox, places.values().map(|place| place.offset).min());
        let next = places.values().map(|place| place.expires_at).min();
        if next.is_none() {
            all.remove(&sandbox);
        }
        next
    }
}
