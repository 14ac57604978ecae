//! What all event feeds of a server share.

use sandfleet_actors::{ConcurrencyLimit, FairShares};
use sandfleet_bus::internal::EventLog;
use tokio::sync::{OnceCell, Semaphore};

/// One party gets half of them at most.
const MAX_FEEDS: usize = 2048;
/// Parties that replay at the same moment.
const MAX_REPLAYS: usize = 4;

pub(crate) struct Feeds {
    pub open: FairShares,
    /// So that a party's feeds use one core at most, however many they are.
    pub selecting: ConcurrencyLimit,
    pub replaying: ConcurrencyLimit,
    pub replays: Semaphore,
    pub log: OnceCell<EventLog>,
}

impl Default for Feeds {
    fn default() -> Self {
        Self {
            open: FairShares::new(MAX_FEEDS),
            selecting: ConcurrencyLimit::new(1),
            replaying: ConcurrencyLimit::new(1),
            replays: Semaphore::new(MAX_REPLAYS),
            log: OnceCell::new(),
        }
    }
}
