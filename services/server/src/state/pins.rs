//! What backups with no blobs have pinned, so that the collectors leave it for `images.keep_pinned`.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use sandfleet_events::{Digest, PartId, Timestamp, Uid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pinned {
    /// With its layers. They are not named, since a backup must work while the store of its manifest is down.
    Image(Digest),
    Guest(Digest),
    Part(PartId),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub what: Pinned,
    /// Its end is not stored, so that an operator can shorten it.
    pub since: Timestamp,
    /// The size of a part, which no store tells cheaply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Pins {
    /// What they were read from.
    pub pages: BTreeSet<Uid>,
    /// That of the latest backup that has pinned each.
    pins: HashMap<Pinned, Pin>,
    latest: Timestamp,
    lifetime: Duration,
}

impl Pins {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, ..Self::default() }
    }

    pub fn add(&mut self, pin: Pin) {
        let known = self.pins.entry(pin.what).or_insert(pin);
        known.since = pin.since.max(known.since);
        self.latest = pin.since.max(self.latest);
    }

    fn holds_since(&self, since: Timestamp) -> bool {
        crate::clock::now() < since + self.lifetime
    }

    pub fn has(&self, what: Pinned) -> bool {
        self.pins.get(&what).is_some_and(|pin| self.holds_since(pin.since))
    }

    pub fn is_empty(&self) -> bool {
        self.pins.is_empty() || !self.holds_since(self.latest)
    }

    pub fn in_force(&self) -> impl Iterator<Item = Pin> {
        self.pins.values().copied().filter(|pin| self.holds_since(pin.since))
    }
}
