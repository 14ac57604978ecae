//! Maps by uid. The server draws uids itself, so a fixed hash is safe, and it makes a seeded run repeat exactly.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;
use sandfleet_events::{SandboxUid, WorkerUid};

pub type SandboxMap<V> = HashMap<SandboxUid, V, FixedState>;
pub type WorkerMap<V> = HashMap<WorkerUid, V, FixedState>;

/// A table up to this size is kept, so that a steady load allocates nothing.
const KEPT_CAPACITY: usize = 16;
/// A table is made smaller once it has room for this many times its entries.
const MAX_SLACK: usize = 8;

/// As `remove`, for a map that a burst fills. It gives back its room as it empties.
pub fn remove_and_shrink<K: Eq + Hash, V, S: BuildHasher>(map: &mut HashMap<K, V, S>, key: &K) -> Option<V> {
    let value = map.remove(key)?;
    // A few last entries leave the table as it is, or it would end as a small one that is kept.
    let room_allowed = if map.is_empty() { KEPT_CAPACITY } else { map.len().max(KEPT_CAPACITY) * MAX_SLACK };
    if map.capacity() > room_allowed {
        map.shrink_to(2 * map.len());
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_gives_back_the_room_of_a_burst_and_keeps_that_of_a_few() {
        let capacity_after = |count: u64, left: u64| {
            let mut map: SandboxMap<_> = (0..count).map(|uid| (SandboxUid::new(uid), uid)).collect();
            for uid in left..count {
                assert_eq!(remove_and_shrink(&mut map, &SandboxUid::new(uid)), Some(uid));
            }
            map.capacity()
        };
        assert_eq!([capacity_after(10_000, 0), capacity_after(3, 0)], [0, 3]);
        assert!((100..=100 * MAX_SLACK).contains(&capacity_after(10_000, 100)));
    }
}
