//! The key ring, and the keys that a server can open in it.

use std::sync::Arc;

use rand::RngExt;
use rand::rngs::StdRng;
use sandfleet_events::{Event, KeyRing, OperatorChange, StoredKey, Timestamp, TokenId, Uid};

use super::cipher::Key;

/// The whole ring is one event, and must fit a frame.
const MAX_DATA_KEYS: usize = 1500;

/// The first wraps data keys. The others only open what was wrapped before.
#[derive(Clone, Debug, PartialEq)]
pub struct RegionKeys(Arc<[Key]>);

impl RegionKeys {
    pub fn new<'a>(first: &'a str, others: impl IntoIterator<Item = &'a str>) -> Self {
        Self([first].into_iter().chain(others).map(Key::from_secret).collect())
    }

    pub fn first(&self) -> &Key {
        &self.0[0]
    }

    pub fn has(&self, id: Uid) -> bool {
        self.0.iter().any(|key| key.id == id)
    }

    fn unwrap_key(&self, stored: &StoredKey) -> Option<Vec<u8>> {
        self.0.iter().find_map(|key| key.unwrap_key(stored.id, &stored.key))
    }

    pub fn open(&self, ring: Arc<KeyRing>) -> Keys {
        let open =
            |stored: &StoredKey| Some((stored.created_at, Key::new(stored.id, &self.unwrap_key(stored)?)));
        Keys { open: ring.data_keys.iter().filter_map(open).collect(), ring }
    }

    /// Whether a data key that these open is wrapped by another than the first.
    pub fn would_rewrap(&self, ring: &KeyRing) -> bool {
        ring.data_keys.iter().any(|stored| stored.key.under != self.first().id && self.has(stored.key.under))
    }

    /// Wraps every key that these open by the first, and adds a data key, since whoever has an earlier region key and
    /// an earlier frame has the earlier data keys. A key that they do not open stays as it is.
    pub(crate) fn rotate(&self, ring: &KeyRing, now: Timestamp, random: &mut StdRng) -> KeyRing {
        let (mut ring, mut has_open_key) = (ring.clone(), false);
        for stored in &mut ring.data_keys {
            if let Some(key) = self.unwrap_key(stored) {
                stored.key = self.first().wrap(stored.id, key, random.random());
                stored.rewraps = stored.rewraps.saturating_add(1);
                has_open_key = true;
            }
        }
        if ring.data_keys.len() >= MAX_DATA_KEYS {
            if has_open_key {
                return ring;
            }
            ring.data_keys.drain(..=ring.data_keys.len() - MAX_DATA_KEYS);
        }
        let (id, key) = (Uid(random.random()), random.random::<[u8; 32]>());
        let created_at = ring.data_keys.last().map_or(now, |last| last.created_at.max(now));
        ring.data_keys.push(StoredKey {
            id,
            rewraps: 0,
            created_at,
            key: self.first().wrap(id, key.into(), random.random()),
        });
        ring
    }
}

/// What the Region can be asked to do with the ring.
pub enum KeyChange {
    /// Adds a data key, if this server can open none.
    Ensure,
    Rotate,
    /// The ring signs access tokens from now on, and keeps the key that has done so until now.
    TakeOverAccess {
        earlier_key: Option<Vec<u8>>,
    },
}

pub(crate) fn keys_changed(ring: Arc<KeyRing>, asked_by: Option<TokenId>) -> Event {
    let region_key = ring.data_keys.last().map(|newest| newest.key.under);
    OperatorChange::KeysChanged { region_key, data: ring }.asked_by(asked_by)
}

/// A ring, with those of its data keys that this server can open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Keys {
    pub ring: Arc<KeyRing>,
    /// Oldest first, each with when it was made.
    open: Arc<[(Timestamp, Key)]>,
}

impl Keys {
    /// The one that encrypts. None in a log of revision 1.
    pub fn current(&self) -> Option<&Key> {
        self.all().next_back()
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Key> {
        self.open.iter().map(|(_, key)| key)
    }

    pub fn get(&self, id: Uid) -> Option<&Key> {
        self.all().rev().find(|key| key.id == id)
    }

    /// The one that was current at `time`, or else the first.
    pub fn as_of(&self, time: Timestamp) -> Option<&Key> {
        let later = self.open.partition_point(|(created_at, _)| *created_at <= time);
        self.open.get(later.saturating_sub(1)).map(|(_, key)| key)
    }

    /// False if a server with another region key has added the newest.
    pub fn has_newest(&self) -> bool {
        self.ring.data_keys.last().map(|newest| newest.id) == self.current().map(|key| key.id)
    }

    pub fn earlier_access_key(&self) -> Option<Vec<u8>> {
        let StoredKey { id, key, .. } = self.ring.earlier_access_key.as_ref()?;
        self.get(key.under)?.unwrap_key(*id, key)
    }

    pub(crate) fn taking_over_access(
        &self,
        earlier: Option<Vec<u8>>,
        now: Timestamp,
        random: &mut StdRng,
    ) -> KeyRing {
        let id = Uid(random.random());
        let wrapped =
            self.current().zip(earlier).map(|(current, key)| current.wrap(id, key, random.random()));
        let earlier_access_key = wrapped.map(|key| StoredKey { id, rewraps: 0, created_at: now, key });
        KeyRing { signs_access: true, earlier_access_key, ..(*self.ring).clone() }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;
    use crate::testing::at;

    fn rotated(keys: &RegionKeys, ring: &KeyRing, second: u64) -> Arc<KeyRing> {
        keys.rotate(ring, at(second), &mut StdRng::seed_from_u64(second)).into()
    }

    #[test]
    fn after_a_rotation_the_new_region_key_opens_every_data_key_and_the_old_one_none() {
        let (old, new) = (RegionKeys::new("old", []), RegionKeys::new("new", []));
        let (before, both) = (rotated(&old, &KeyRing::default(), 1), RegionKeys::new("new", ["old"]));
        assert!(both.would_rewrap(&before) && !old.would_rewrap(&before) && !new.would_rewrap(&before));
        let after = rotated(&both, &before, 5);
        assert!(!both.would_rewrap(&after));
        assert_eq!(old.open(Arc::clone(&after)).current(), None);
        let (before, after) = (old.open(before), new.open(after));
        let signature = |key: Option<&Key>| key.unwrap().sign("test", &[]);
        assert_eq!(signature(after.as_of(at(0))), signature(before.current()));
        assert_eq!(signature(after.as_of(at(4))), signature(before.current()));
        assert_ne!(signature(after.current()), signature(before.current()));
    }

    #[test]
    fn a_wrong_region_key_costs_the_right_one_nothing() {
        let (right, wrong) = (RegionKeys::new("right", []), RegionKeys::new("wrong", []));
        let before = rotated(&right, &KeyRing::default(), 1);
        let after = right.open(rotated(&wrong, &before, 2));
        assert_eq!((after.current(), after.has_newest()), (right.open(before).current(), false));
    }

    #[test]
    fn a_full_ring_fits_a_frame_and_can_still_be_wrapped_anew() {
        let old = RegionKeys::new("old", []);
        let mut ring = (*rotated(&old, &KeyRing::default(), 1)).clone();
        ring.data_keys = vec![ring.data_keys[0].clone(); MAX_DATA_KEYS];
        for keys in [RegionKeys::new("new", ["old"]), RegionKeys::new("new", [])] {
            let ring = rotated(&keys, &ring, 2);
            assert_eq!(ring.data_keys.len(), MAX_DATA_KEYS);
            assert!(sandfleet_events::Encoding::MessagePack.encode(&*ring).len() < 400 << 10);
            assert!(RegionKeys::new("new", []).open(ring).has_newest());
        }
    }
}
