//! The state's sandboxes: the live ones, and those that ended lately.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, RwLock};

use dashmap::DashMap;
use foldhash::fast::FixedState;
use sandfleet_events::{
    Checkpoint, PartId, Resources, SandboxChange, SandboxEvent, SandboxKey, SandboxUid, TenantId, Timestamp,
    Usage,
};
use tokio::sync::oneshot;

use super::ended::{Ended, EndedEntry, Eviction, abridged};
use super::locks::{read, write};
use super::parts::Parts;
use super::used_ids::UsedIds;
use crate::parallel::{MANY_SANDBOXES, map_on_all_cores};
use crate::records::sandbox::{Phase, SandboxRecord};

/// A scan holds the lock on the order for this many sandboxes at a time.
const SCAN_STRIDE: usize = 512;

#[derive(Default)]
pub(crate) struct Sandboxes {
    pub by_uid: DashMap<SandboxUid, SandboxEntry, FixedState>,
    /// Only those whose id is not their uid.
    by_name: DashMap<SandboxKey, SandboxUid>,
    /// By the index of their `SandboxClaimed`.
    by_arrival: RwLock<BTreeMap<u64, SandboxUid>>,
    pub ended: RwLock<Ended>,
    pub used_ids: RwLock<UsedIds>,
    pub usage: RwLock<HashMap<TenantId, Usage>>,
    /// By their deadlines.
    pub hibernated: RwLock<BTreeSet<(Timestamp, SandboxUid)>>,
    /// Also those of templates and jobs.
    pub parts: RwLock<Parts>,
}

/// What the tables beside a record have of it.
#[derive(Default)]
struct Listing {
    charge: Option<Resources>,
    hibernated_until: Option<Timestamp>,
    checkpoint: Option<Arc<Checkpoint>>,
    open_save: Option<PartId>,
}

impl Listing {
    fn of(record: &SandboxRecord) -> Self {
        Self {
            charge: record.charge(),
            hibernated_until: if let Phase::Hibernated { deadline, .. } = record.phase {
                Some(deadline)
            } else {
                None
            },
            checkpoint: record.last_checkpoint().cloned(),
            open_save: record.open_save().map(|save| save.id),
        }
    }
}

/// Adds one sandbox to a tenant's usage, or takes it off. A tenant that uses nothing has no entry.
pub(crate) fn tally(
    all: &mut HashMap<TenantId, Usage>,
    tenant: &TenantId,
    size: Resources,
    change: fn(u64, u64) -> u64,
) {
    let usage = all.entry(tenant.clone()).or_default();
    usage.sandboxes = change(usage.sandboxes, 1);
    usage.cpu_millis = change(usage.cpu_millis, size.cpu_millis.into());
    usage.memory_mib = change(usage.memory_mib, size.memory_mib.into());
    if usage.sandboxes == 0 {
        all.remove(tenant);
    }
}

pub(crate) struct SandboxEntry {
    pub record: Arc<SandboxRecord>,
    /// Each is sent the record after its next change.
    pub watchers: Vec<oneshot::Sender<Arc<SandboxRecord>>>,
}

fn is_named(record: &SandboxRecord) -> bool {
    record.key.id != record.uid.into()
}

impl Sandboxes {
    pub fn apply(&self, arrival: u64, event: &SandboxEvent) {
        if let Some(record) = SandboxRecord::claimed(event, arrival) {
            self.relist(&record, Listing::default());
            let replaced = is_named(&record).then(|| self.get(&record.key)).flatten();
            self.insert(Arc::new(record));
            if let Some(replaced) = &replaced {
                write(&self.ended).forget(replaced);
            }
            let mut by_arrival = write(&self.by_arrival);
            by_arrival.insert(arrival, event.uid);
            if let Some(replaced) = replaced {
                by_arrival.remove(&replaced.arrival);
                self.by_uid.remove_if(&replaced.uid, |&uid, _| uid != event.uid);
            }
            return;
        }
        let Some(mut entry) = self.by_uid.get_mut(&event.uid) else { return };
        let before = Listing::of(&entry.record);
        let record = Arc::make_mut(&mut entry.record);
        record.apply(event);
        if let SandboxChange::Woken { .. } = event.change {
            record.take_turn(arrival);
        }
        self.relist(record, before);
        record.share_if_hibernated();
        for watcher in std::mem::take(&mut entry.watchers) {
            let _ = watcher.send(Arc::clone(&entry.record));
        }
        if event.change.ending().is_some() {
            let (record, mut evictions) = (Arc::clone(&entry.record), Vec::new());
            drop(entry);
            write(&self.ended).add(&record, &mut evictions);
            self.evict(evictions);
        }
    }

    /// Each table changes under one lock, so no reader misses what is in it both before and after.
    fn relist(&self, record: &SandboxRecord, before: Listing) {
        let (after, tenant) = (Listing::of(record), &record.key.tenant);
        if before.charge != after.charge {
            let mut usage = write(&self.usage);
            after.charge.inspect(|&size| tally(&mut usage, tenant, size, u64::saturating_add));
            before.charge.inspect(|&size| tally(&mut usage, tenant, size, u64::saturating_sub));
        }
        if before.hibernated_until != after.hibernated_until {
            let mut hibernated = write(&self.hibernated);
            before.hibernated_until.map(|deadline| hibernated.remove(&(deadline, record.uid)));
            hibernated.extend(after.hibernated_until.map(|deadline| (deadline, record.uid)));
        }
        if before.checkpoint != after.checkpoint || before.open_save != after.open_save {
            let mut parts = write(&self.parts);
            after.checkpoint.inspect(|checkpoint| parts.hold(tenant, checkpoint));
            before.checkpoint.inspect(|checkpoint| parts.release(tenant, checkpoint));
            before.open_save.map(|id| parts.open.remove(&id));
            parts.open.extend(after.open_save.map(|id| (id, record.uid)));
        }
    }

    pub fn drop_ended_before(&self, time: Timestamp) {
        let mut evictions = Vec::new();
        write(&self.ended).drop_before(time, &mut evictions);
        write(&self.used_ids).drop_before(time);
        self.evict(evictions);
    }

    /// From revision 2 on.
    pub fn bound_ended_by_tenant(&self) {
        let over = self.by_uid.iter().filter(|entry| entry.record.ending().is_some());
        let records: Vec<_> = over.map(|entry| Arc::clone(&entry.record)).collect();
        let mut evictions = Vec::new();
        *write(&self.ended) = Ended::by_tenant(records.iter().map(|record| &**record), &mut evictions);
        self.evict(evictions);
    }

    fn evict(&self, evictions: Vec<Eviction>) {
        for eviction in evictions {
            match eviction {
                Eviction::Drop(arrival) => drop(self.remove(arrival)),
                Eviction::DropEarly(arrival) => {
                    if let Some(record) =
                        self.remove(arrival).filter(|record| is_named(record) && record.holds_its_id())
                        && let Some(ending) = record.ending()
                    {
                        write(&self.used_ids).add(&record.key, ending.ended_at);
                    }
                }
                Eviction::Abridge(arrival) => {
                    let uid = read(&self.by_arrival).get(&arrival).copied();
                    if let Some(mut entry) = uid.and_then(|uid| self.by_uid.get_mut(&uid))
                        && entry.record.arrival == arrival
                    {
                        let record = Arc::make_mut(&mut entry.record);
                        record.spec = Arc::new(abridged(&record.spec));
                    }
                }
            }
        }
    }

    /// None if a new claim has taken over its id.
    fn remove(&self, arrival: u64) -> Option<Arc<SandboxRecord>> {
        let uid = write(&self.by_arrival).remove(&arrival)?;
        let (_, SandboxEntry { record, .. }) =
            self.by_uid.remove_if(&uid, |_, entry| entry.record.arrival == arrival)?;
        if is_named(&record) {
            self.by_name.remove(&record.key);
        }
        Some(record)
    }

    pub fn drop_ended_of(&self, tenant: &TenantId) {
        write(&self.used_ids).forget_tenant(tenant);
        let is_meant = |record: &SandboxRecord| record.key.tenant == *tenant && record.ending().is_some();
        let meant = self.by_uid.iter().filter(|entry| is_meant(&entry.record));
        for record in meant.map(|entry| Arc::clone(&entry.record)).collect::<Vec<_>>() {
            write(&self.ended).forget(&record);
            write(&self.by_arrival).remove(&record.arrival);
            self.by_name.remove_if(&record.key, |_, uid| *uid == record.uid);
            self.by_uid.remove(&record.uid);
        }
    }

    fn insert(&self, record: Arc<SandboxRecord>) {
        let (uid, name) = (record.uid, is_named(&record).then(|| record.key.clone()));
        self.by_uid.insert(uid, SandboxEntry { record, watchers: Vec::new() });
        if let Some(name) = name {
            self.by_name.insert(name, uid);
        }
    }

    pub fn all(&self) -> (Vec<Arc<SandboxRecord>>, Vec<EndedEntry>) {
        let records = self.by_uid.iter().map(|entry| Arc::clone(&entry.record)).collect();
        (records, read(&self.ended).entries())
    }

    /// A sandbox that is in both states is never missing, and whoever waits for one looks again.
    /// `parts` has those of the templates and jobs.
    pub fn replace(&self, records: Vec<Arc<SandboxRecord>>, ended: Vec<EndedEntry>, parts: Parts) {
        let by_arrival: BTreeMap<_, _> = records.iter().map(|record| (record.arrival, record.uid)).collect();
        let had_some = !self.by_uid.is_empty();
        let tables = Self { parts: RwLock::new(parts), ..Self::default() };
        records.iter().for_each(|record| tables.relist(record, Listing::default()));
        map_on_all_cores(&records, records.len() >= MANY_SANDBOXES, |record| self.insert(Arc::clone(record)));
        if had_some {
            self.by_uid.retain(|uid, entry| by_arrival.get(&entry.record.arrival) == Some(uid));
            self.by_name.retain(|key, uid| self.with_uid(*uid).is_some_and(|record| record.key == *key));
        }
        *write(&self.by_arrival) = by_arrival;
        *write(&self.usage) = std::mem::take(&mut write(&tables.usage));
        *write(&self.hibernated) = std::mem::take(&mut write(&tables.hibernated));
        *write(&self.parts) = std::mem::take(&mut write(&tables.parts));
        *write(&self.ended) = Ended::shared(ended);
    }

    pub fn with_uid(&self, uid: SandboxUid) -> Option<Arc<SandboxRecord>> {
        self.by_uid.get(&uid).map(|entry| Arc::clone(&entry.record))
    }

    pub fn get(&self, key: &SandboxKey) -> Option<Arc<SandboxRecord>> {
        // The name stays locked, so that a claim which takes it over cannot remove the record meanwhile.
        match self.by_name.get(key) {
            Some(uid) => self.with_uid(*uid),
            None => {
                let uid = SandboxUid::new(u64::from_str_radix(key.id.as_str(), 16).ok()?);
                self.with_uid(uid).filter(|record| record.key == *key)
            }
        }
    }

    pub fn scan(&self, after: u64) -> impl Iterator<Item = Arc<SandboxRecord>> {
        self.scan_beyond(Bound::Excluded(after), false)
    }

    pub fn scan_beyond(
        &self,
        mut last: Bound<u64>,
        is_newest_first: bool,
    ) -> impl Iterator<Item = Arc<SandboxRecord>> {
        let strides = std::iter::from_fn(move || {
            let by_arrival = read(&self.by_arrival);
            let copy = |(&arrival, &uid): (&u64, &SandboxUid)| (arrival, uid);
            let stride: Vec<_> = match is_newest_first {
                true => {
                    by_arrival.range((Bound::Unbounded, last)).rev().take(SCAN_STRIDE).map(copy).collect()
                }
                false => by_arrival.range((last, Bound::Unbounded)).take(SCAN_STRIDE).map(copy).collect(),
            };
            last = Bound::Excluded(stride.last()?.0);
            Some(stride)
        });
        strides
            .flatten()
            .filter_map(|(arrival, uid)| self.with_uid(uid).filter(|record| record.arrival == arrival))
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Claim, Reason};
    use serde_json::json;

    use super::*;
    use crate::records::sandbox::{claimed_event, ending};
    use crate::testing::{at, clear};

    #[test]
    fn at_revision_1_ended_sandboxes_are_bounded_in_bytes_and_the_oldest_goes_first() {
        let claim = serde_json::from_value::<Claim>(json!({"command": ["x".repeat(65_504)]}))
            .unwrap()
            .validate()
            .unwrap();
        let sandboxes = Sandboxes::default();
        for number in 1..=4100 {
            let claimed =
                claimed_event(TenantId::default(), claim.clone(), SandboxUid::new(number), clear, at(0));
            sandboxes.apply(number, &claimed);
            sandboxes.apply(
                number,
                &SandboxRecord::claimed(&claimed, number).unwrap().record(ending(Reason::Released, at(0))),
            );
        }
        assert_eq!(
            (sandboxes.by_uid.len(), sandboxes.scan(0).next().unwrap().uid),
            (4096, SandboxUid::new(5))
        );
    }

    #[test]
    fn many_sandboxes_are_loaded_whole_and_in_their_order() {
        let record = |number: u64| {
            let claim = serde_json::from_value::<Claim>(json!({"id": format!("s{number}")})).unwrap();
            let claimed = claimed_event(
                TenantId::default(),
                claim.validate().unwrap(),
                SandboxUid::new(number),
                clear,
                at(0),
            );
            Arc::new(SandboxRecord::claimed(&claimed, number).unwrap())
        };
        let (sandboxes, count) = (Sandboxes::default(), MANY_SANDBOXES as u64);
        sandboxes.replace((1..=count).rev().map(record).collect(), Vec::new(), Parts::default());
        let by_name = sandboxes.scan(0).map(|record| sandboxes.get(&record.key).unwrap().arrival);
        assert!(by_name.eq(1..=count));
        assert_eq!(read(&sandboxes.usage)[&TenantId::default()].sandboxes, count);
    }
}
