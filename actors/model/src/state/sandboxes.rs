//! The state's sandboxes: the live ones, and those that ended lately.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, RwLock};

use dashmap::DashMap;
use foldhash::fast::FixedState;
use sandfleet_events::{
    Checkpoint, PartId, PoolId, Resources, SandboxChange, SandboxEvent, SandboxKey, SandboxUid, TenantId,
    Timestamp, Usage,
};
use tokio::sync::oneshot;

use super::arrivals::{Arrivals, Place, Scan};
use super::ended::{Ended, EndedEntry, Eviction, abridged};
use super::kept::Kept;
use super::locks::{read, write};
use super::mounts::Mounts;
use super::parts::Parts;
use super::used_ids::UsedIds;
use crate::parallel::{MANY_SANDBOXES, map_on_all_cores};
use crate::records::packed::{PackedRecord, Packer};
use crate::records::sandbox::{Phase, SandboxRecord};

#[derive(Default)]
pub(crate) struct Sandboxes {
    pub by_uid: DashMap<SandboxUid, Kept, FixedState>,
    /// Only those whose id is not their uid.
    by_name: DashMap<SandboxKey, SandboxUid>,
    by_arrival: RwLock<Arrivals>,
    /// Each is sent the record after its next change. Add one only while the sandbox is locked in `by_uid`.
    pub watchers: DashMap<SandboxUid, Vec<oneshot::Sender<Arc<SandboxRecord>>>, FixedState>,
    packer: RwLock<Packer>,
    pub ended: RwLock<Ended>,
    pub used_ids: RwLock<UsedIds>,
    pub usage: RwLock<HashMap<TenantId, Usage>>,
    pub hibernated: RwLock<Hibernated>,
    pub mounts: RwLock<Mounts>,
    /// Also those of templates and jobs.
    pub parts: RwLock<Parts>,
}

#[derive(Default)]
pub(crate) struct Hibernated {
    pub by_deadline: BTreeSet<(Timestamp, SandboxUid)>,
    /// A pool that has none has no entry.
    pub per_pool: BTreeMap<PoolId, u64>,
}

impl Hibernated {
    fn add(&mut self, record: &SandboxRecord, deadline: Timestamp) {
        self.by_deadline.insert((deadline, record.uid));
        *self.per_pool.entry(record.spec.pool.clone()).or_default() += 1;
    }

    fn remove(&mut self, record: &SandboxRecord, deadline: Timestamp) {
        self.by_deadline.remove(&(deadline, record.uid));
        let pool = &record.spec.pool;
        match self.per_pool.get_mut(pool) {
            Some(count) if *count > 1 => *count -= 1,
            Some(_) | None => drop(self.per_pool.remove(pool)),
        }
    }
}

/// Every sandbox of a state, in no order.
#[derive(Default)]
pub(crate) struct Records {
    pub whole: Vec<Arc<SandboxRecord>>,
    pub packed: Vec<PackedRecord>,
}

/// What the tables beside a record have of it.
#[derive(Default)]
struct Listing {
    charge: Option<Resources>,
    hibernated_until: Option<Timestamp>,
    checkpoint: Option<Arc<Checkpoint>>,
    open_save: Option<PartId>,
    has_volumes: bool,
}

impl Listing {
    fn of(record: &SandboxRecord) -> Self {
        Self {
            charge: record.charge(),
            has_volumes: !record.spec.volumes.is_empty() && record.ending().is_none(),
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

impl Sandboxes {
    pub fn apply(&self, arrival: u64, event: &SandboxEvent) {
        if let Some(record) = SandboxRecord::claimed(event, arrival) {
            return self.add_claim(Arc::new(record));
        }
        let Some(mut kept) = self.by_uid.get_mut(&event.uid) else { return };
        let record = kept.record_mut();
        let before = Listing::of(record);
        record.apply(event);
        if let SandboxChange::Woken { .. } = event.change {
            record.take_turn(arrival);
        }
        if before.hibernated_until.is_some() != record.is_hibernated() {
            write(&self.by_arrival).put(record);
        }
        self.relist(record, before);
        let packed = self.pack(record);
        for watcher in self.watchers.remove(&event.uid).into_iter().flat_map(|(_, watchers)| watchers) {
            let _ = watcher.send(kept.record());
        }
        if let Some(packed) = packed {
            *kept = Kept::Packed(packed);
        }
        if event.change.ending().is_some() {
            let (record, mut evictions) = (kept.record(), Vec::new());
            drop(kept);
            write(&self.ended).add(&record, &mut evictions);
            self.evict(evictions);
        }
    }

    fn add_claim(&self, record: Arc<SandboxRecord>) {
        self.relist(&record, Listing::default());
        let replaced = record.is_named().then(|| self.get(&record.key)).flatten();
        self.insert(&record, Kept::Whole(Arc::clone(&record)));
        if let Some(replaced) = &replaced {
            write(&self.ended).forget(replaced);
        }
        let mut by_arrival = write(&self.by_arrival);
        by_arrival.put(&record);
        if let Some(replaced) = replaced {
            by_arrival.remove(replaced.arrival);
            if replaced.uid != record.uid {
                self.forget(replaced.uid);
            }
        }
    }

    fn pack(&self, record: &SandboxRecord) -> Option<PackedRecord> {
        record.is_hibernated().then(|| write(&self.packer).pack(record))?
    }

    /// Each table changes under one lock, so no reader misses what is in it both before and after.
    fn relist(&self, record: &SandboxRecord, before: Listing) {
        let (after, tenant) = (Listing::of(record), &record.key.tenant);
        if before.charge != after.charge {
            let mut usage = write(&self.usage);
            after.charge.inspect(|&size| tally(&mut usage, tenant, size, u64::saturating_add));
            before.charge.inspect(|&size| tally(&mut usage, tenant, size, u64::saturating_sub));
        }
        if before.has_volumes != after.has_volumes {
            write(&self.mounts).set(record.uid, &record.spec, after.has_volumes);
        }
        if before.hibernated_until != after.hibernated_until {
            let mut hibernated = write(&self.hibernated);
            before.hibernated_until.inspect(|&deadline| hibernated.remove(record, deadline));
            after.hibernated_until.inspect(|&deadline| hibernated.add(record, deadline));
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
        let records = self.find_unpacked(|record| record.ending().is_some());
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
                        self.remove(arrival).filter(|record| record.is_named() && record.holds_its_id())
                        && let Some(ending) = record.ending()
                    {
                        write(&self.used_ids).add(&record.key, ending.ended_at);
                    }
                }
                Eviction::Abridge(arrival) => {
                    let uid = read(&self.by_arrival).get(arrival);
                    if let Some(mut kept) = uid.and_then(|uid| self.by_uid.get_mut(&uid))
                        && kept.unless_packed().is_some_and(|record| record.arrival == arrival)
                    {
                        let record = kept.record_mut();
                        record.spec = Arc::new(abridged(&record.spec));
                    }
                }
            }
        }
    }

    /// None if a new claim has taken over its id.
    fn remove(&self, arrival: u64) -> Option<Arc<SandboxRecord>> {
        let uid = write(&self.by_arrival).remove(arrival)?;
        let record = self.with_uid(uid).filter(|record| record.arrival == arrival)?;
        self.forget(uid);
        if record.is_named() {
            self.by_name.remove(&record.key);
        }
        Some(record)
    }

    /// Whoever waits for the sandbox looks again.
    fn forget(&self, uid: SandboxUid) {
        self.by_uid.remove(&uid);
        self.watchers.remove(&uid);
    }

    pub fn drop_ended_of(&self, tenant: &TenantId) {
        write(&self.used_ids).forget_tenant(tenant);
        for record in self.find_unpacked(|record| record.key.tenant == *tenant && record.ending().is_some()) {
            write(&self.ended).forget(&record);
            write(&self.by_arrival).remove(record.arrival);
            self.by_name.remove_if(&record.key, |_, uid| *uid == record.uid);
            self.forget(record.uid);
        }
    }

    /// Whoever waits for an earlier record of that uid looks again.
    fn insert(&self, record: &SandboxRecord, kept: Kept) {
        if self.by_uid.insert(record.uid, kept).is_some() {
            self.watchers.remove(&record.uid);
        }
        if record.is_named() {
            self.by_name.insert(record.key.clone(), record.uid);
        }
    }

    /// In no order. It keeps the fold waiting.
    pub fn find_unpacked(&self, is_meant: impl Fn(&SandboxRecord) -> bool) -> Vec<Arc<SandboxRecord>> {
        let meant = |kept: &Kept| kept.unless_packed().filter(|record| is_meant(record)).cloned();
        self.by_uid.iter().filter_map(|kept| meant(&kept)).collect()
    }

    pub fn all(&self) -> Records {
        let mut all = Records::default();
        for kept in &self.by_uid {
            match &*kept {
                Kept::Whole(record) => all.whole.push(Arc::clone(record)),
                Kept::Packed(packed) => all.packed.push(packed.clone()),
            }
        }
        all
    }

    /// A sandbox that is in both states is never missing, and whoever waits for one looks again.
    /// `parts` has those of the templates and jobs.
    pub fn replace(&self, records: Records, ended: Vec<EndedEntry>, parts: Parts) {
        let had_some = !self.by_uid.is_empty();
        let tables = Self { parts: RwLock::new(parts), ..Self::default() };
        let (mut hibernated, mut others) = (Vec::new(), Vec::new());
        let mut list = |record: &SandboxRecord| {
            tables.relist(record, Listing::default());
            let places = if record.is_hibernated() { &mut hibernated } else { &mut others };
            places.push(Place::of(record));
        };
        for packed in records.packed {
            let record = packed.unpack();
            list(&record);
            self.insert(&record, Kept::Packed(packed));
        }
        records.whole.iter().for_each(|record| list(record));
        map_on_all_cores(&records.whole, records.whole.len() >= MANY_SANDBOXES, |record| {
            self.insert(
                record,
                self.pack(record).map_or_else(|| Kept::Whole(Arc::clone(record)), Kept::Packed),
            );
        });
        let by_arrival = Arrivals::new(hibernated, others);
        if had_some {
            let uids: HashSet<_, FixedState> = by_arrival.uids().collect();
            self.by_uid.retain(|uid, _| uids.contains(uid));
            self.watchers.clear();
            self.by_name.retain(|key, uid| self.with_uid(*uid).is_some_and(|record| record.key == *key));
        }
        *write(&self.by_arrival) = by_arrival;
        *write(&self.usage) = std::mem::take(&mut write(&tables.usage));
        *write(&self.hibernated) = std::mem::take(&mut write(&tables.hibernated));
        *write(&self.parts) = std::mem::take(&mut write(&tables.parts));
        *write(&self.mounts) = std::mem::take(&mut write(&tables.mounts));
        *write(&self.ended) = Ended::shared(ended);
    }

    pub fn with_uid(&self, uid: SandboxUid) -> Option<Arc<SandboxRecord>> {
        self.by_uid.get(&uid).map(|kept| kept.record())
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

    pub fn scan(&self, scan: Scan) -> impl Iterator<Item = Arc<SandboxRecord>> {
        self.scan_kept(scan)
            .filter_map(|(arrival, kept)| Some(kept.record()).filter(|record| record.arrival == arrival))
    }

    /// Unpacks nothing. A later claim of the same uid may stand at an arrival.
    pub fn scan_kept(&self, mut scan: Scan) -> impl Iterator<Item = (u64, Kept)> {
        let tenant = scan.tenant.take();
        let strides = std::iter::from_fn(move || {
            let stride = read(&self.by_arrival).stride(&scan);
            scan.beyond = Some(stride.last()?.arrival);
            Some(stride)
        });
        strides.flatten().filter_map(move |Place { arrival, uid }| {
            let kept = self.by_uid.get(&uid)?;
            tenant
                .as_ref()
                .is_none_or(|tenant| tenant == kept.tenant())
                .then(|| (arrival, Kept::clone(&kept)))
        })
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Claim, Reason, Resumption, Saved};
    use serde_json::json;

    use super::*;
    use crate::records::sandbox::{claimed_event, ending};
    use crate::testing::{at, claim, clear, hibernated};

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
            (sandboxes.by_uid.len(), sandboxes.scan(Scan::default()).next().unwrap().uid),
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
        let records = Records { whole: (1..=count).rev().map(record).collect(), packed: Vec::new() };
        sandboxes.replace(records, Vec::new(), Parts::default());
        let by_name =
            sandboxes.scan(Scan::default()).map(|record| sandboxes.get(&record.key).unwrap().arrival);
        assert!(by_name.eq(1..=count));
        assert_eq!(read(&sandboxes.usage)[&TenantId::default()].sandboxes, count);
    }

    /// Every third is pending, and the others are hibernated.
    fn mostly_hibernated(count: u64) -> Sandboxes {
        let record =
            |number| if number % 3 == 0 { claim(number, json!({})) } else { hibernated(number, json!({})) };
        let whole = (1..=count).map(record).map(Arc::new).collect();
        let sandboxes = Sandboxes::default();
        sandboxes.replace(Records { whole, packed: Vec::new() }, Vec::new(), Parts::default());
        sandboxes
    }

    #[test]
    fn a_scan_keeps_the_order_of_arrival_with_or_without_the_hibernated() {
        let sandboxes = mostly_hibernated(2000);
        let arrivals = |scan| sandboxes.scan(scan).map(|record| record.arrival);
        assert!(arrivals(Scan::default()).eq(1..=2000));
        assert!(
            arrivals(Scan { beyond: Some(1900), is_newest_first: true, ..Scan::default() })
                .eq((1..1900).rev())
        );
        assert!(arrivals(Scan::without_hibernated()).eq((3..=2000).step_by(3)));
        assert_eq!(arrivals(Scan { tenant: "other".parse().ok(), ..Scan::default() }).count(), 0);
    }

    #[test]
    fn a_sandbox_is_packed_and_counted_just_while_it_is_hibernated() {
        let sandboxes = mostly_hibernated(1);
        let mut sandbox = hibernated(1, json!({}));
        let resumption = Resumption {
            since: at(9),
            keeps: Saved::Memory,
            ttl_seconds: None,
            deadline: None,
            is_move: false,
        };
        for (change, hibernated) in [
            (SandboxChange::Renewed { deadline: at(70) }, 1),
            (SandboxChange::Woken { resumption: Box::new(resumption) }, 0),
            (SandboxChange::Hibernated { deadline: at(900), lease_until: None, message: None }, 1),
            (ending(Reason::Released, at(10)).into(), 0),
        ] {
            sandboxes.apply(0, &sandbox.record(change));
            assert_eq!(*sandboxes.get(&sandbox.key).unwrap(), sandbox);
            assert_eq!(sandboxes.all().packed.len(), hibernated);
            assert_eq!(sandboxes.scan(Scan::without_hibernated()).count(), 1 - hibernated);
            assert_eq!(read(&sandboxes.hibernated).per_pool.values().sum::<u64>(), hibernated as u64);
        }
    }
}
