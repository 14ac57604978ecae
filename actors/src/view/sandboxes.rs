//! The view's sandboxes: the live ones, and those that ended lately.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use dashmap::DashMap;
use foldhash::fast::FixedState;
use sandfleet_events::{
    ApiError, Page, Resources, Sandbox, SandboxEvent, SandboxKey, SandboxQuery, SandboxState, TenantId,
    Timestamp, Uid, Usage,
};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::ended::{Ended, EndedEntry, Eviction, abridged, text_bytes};
use super::used_ids::UsedIds;
use super::{View, read, write};
use crate::cores::{MANY_SANDBOXES, map_on_all_cores};
use crate::region::no_such_sandbox;
use crate::{Receipt, SandboxRecord};

/// A page ends early once its sandboxes have this much of their users' text.
const MAX_PAGE_TEXT_BYTES: usize = 8 << 20;
/// A scan holds the lock on the order for this many sandboxes at a time.
const SCAN_STRIDE: usize = 512;

#[derive(Default)]
pub(super) struct Sandboxes {
    by_uid: DashMap<Uid, Entry, FixedState>,
    /// Only those whose id is not their uid.
    by_name: DashMap<SandboxKey, Uid>,
    /// By the index of their `SandboxClaimed`.
    by_arrival: RwLock<BTreeMap<u64, Uid>>,
    ended: RwLock<Ended>,
    pub used_ids: RwLock<UsedIds>,
    usage: RwLock<HashMap<TenantId, Usage>>,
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

struct Entry {
    record: Arc<SandboxRecord>,
    /// Each is sent the record after its next change.
    watchers: Vec<oneshot::Sender<Arc<SandboxRecord>>>,
}

fn is_named(record: &SandboxRecord) -> bool {
    record.key.id != record.uid.into()
}

impl Sandboxes {
    pub fn apply(&self, arrival: u64, event: &SandboxEvent) {
        if let Some(record) = SandboxRecord::claimed(event, arrival) {
            tally(&mut write(&self.usage), &event.tenant, record.spec.size(), u64::saturating_add);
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
        Arc::make_mut(&mut entry.record).apply(event);
        for watcher in std::mem::take(&mut entry.watchers) {
            let _ = watcher.send(Arc::clone(&entry.record));
        }
        if event.change.ending().is_some() {
            let (record, mut evictions) = (Arc::clone(&entry.record), Vec::new());
            tally(&mut write(&self.usage), &event.tenant, record.spec.size(), u64::saturating_sub);
            drop(entry);
            write(&self.ended).add(&record, &mut evictions);
            self.evict(evictions);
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
        let (_, Entry { record, .. }) =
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
        self.by_uid.insert(uid, Entry { record, watchers: Vec::new() });
        if let Some(name) = name {
            self.by_name.insert(name, uid);
        }
    }

    pub fn all(&self) -> (Vec<Arc<SandboxRecord>>, Vec<EndedEntry>) {
        let records = self.by_uid.iter().map(|entry| Arc::clone(&entry.record)).collect();
        (records, read(&self.ended).entries())
    }

    /// A sandbox that is in both states is never missing, and whoever waits for one looks again.
    pub fn replace(&self, records: Vec<Arc<SandboxRecord>>, ended: Vec<EndedEntry>) {
        let by_arrival: BTreeMap<_, _> = records.iter().map(|record| (record.arrival, record.uid)).collect();
        let (mut usage, had_some) = (HashMap::new(), !self.by_uid.is_empty());
        for record in records.iter().filter(|record| record.state().is_live()) {
            tally(&mut usage, &record.key.tenant, record.spec.size(), u64::saturating_add);
        }
        map_on_all_cores(&records, records.len() >= MANY_SANDBOXES, |record| self.insert(Arc::clone(record)));
        if had_some {
            self.by_uid.retain(|uid, entry| by_arrival.get(&entry.record.arrival) == Some(uid));
            self.by_name.retain(|key, uid| self.with_uid(*uid).is_some_and(|record| record.key == *key));
        }
        *write(&self.by_arrival) = by_arrival;
        *write(&self.usage) = usage;
        *write(&self.ended) = Ended::shared(ended);
    }

    pub fn with_uid(&self, uid: Uid) -> Option<Arc<SandboxRecord>> {
        self.by_uid.get(&uid).map(|entry| Arc::clone(&entry.record))
    }

    pub fn get(&self, key: &SandboxKey) -> Option<Arc<SandboxRecord>> {
        // The name stays locked, so that a claim which takes it over cannot remove the record meanwhile.
        match self.by_name.get(key) {
            Some(uid) => self.with_uid(*uid),
            None => {
                let uid = Uid(u64::from_str_radix(key.id.as_str(), 16).ok()?);
                self.with_uid(uid).filter(|record| record.key == *key)
            }
        }
    }

    pub fn scan(&self, after: u64) -> impl Iterator<Item = Arc<SandboxRecord>> {
        self.scan_beyond(Bound::Excluded(after), false)
    }

    fn scan_beyond(
        &self,
        mut last: Bound<u64>,
        is_newest_first: bool,
    ) -> impl Iterator<Item = Arc<SandboxRecord>> {
        let strides = std::iter::from_fn(move || {
            let by_arrival = read(&self.by_arrival);
            let copy = |(&arrival, &uid): (&u64, &Uid)| (arrival, uid);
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

/// Which sandboxes to list.
#[derive(Clone, Debug, Default)]
pub struct SandboxFilter {
    /// With none, every tenant's.
    pub tenant: Option<TenantId>,
    pub query: SandboxQuery,
}

impl SandboxFilter {
    fn passes(&self, record: &SandboxRecord) -> bool {
        let SandboxQuery { state: states, worker, pool, labels, .. } = &self.query;
        (if states.is_empty() { record.state().is_live() } else { states.contains(&record.state()) })
            && self.tenant.as_ref().is_none_or(|tenant| *tenant == record.key.tenant)
            && worker.as_ref().is_none_or(|worker| Some(worker) == record.worker())
            && pool.as_ref().is_none_or(|pool| *pool == record.spec.pool)
            && record.spec.labels.satisfy(labels)
    }
}

impl View {
    pub fn sandbox(&self, key: &SandboxKey) -> Result<Arc<SandboxRecord>, ApiError> {
        self.sandboxes.get(key).ok_or_else(|| no_such_sandbox(key))
    }

    /// For an id that names no record. An end before `since` has freed it.
    pub(crate) fn check_id_is_free(&self, key: &SandboxKey, since: Timestamp) -> Result<(), ApiError> {
        read(&self.sandboxes.used_ids).check_is_free(key, since)
    }

    /// Whichever tenant's it is. A sandbox that was claimed without an id has its uid for one.
    pub fn sandbox_by_uid(&self, uid: Uid) -> Option<Arc<SandboxRecord>> {
        self.sandboxes.with_uid(uid)
    }

    /// The sandbox once `is_done` holds for it, or as it stands after `patience`.
    pub async fn wait_for(
        &self,
        sandbox: &Receipt,
        patience: Duration,
        is_done: impl Fn(&SandboxRecord) -> bool,
    ) -> Result<Arc<SandboxRecord>, ApiError> {
        let give_up_at = Instant::now() + patience;
        loop {
            let changed = {
                let entry = self.sandboxes.by_uid.get_mut(&sandbox.uid);
                let mut entry = entry.ok_or_else(|| no_such_sandbox(&sandbox.key))?;
                if is_done(&entry.record) || Instant::now() >= give_up_at {
                    return Ok(Arc::clone(&entry.record));
                }
                let (watcher, changed) = oneshot::channel();
                entry.watchers.retain(|watcher| !watcher.is_closed());
                entry.watchers.push(watcher);
                changed
            };
            if let Ok(Ok(record)) = timeout_at(give_up_at, changed).await
                && is_done(&record)
            {
                return Ok(record);
            }
        }
    }

    /// Oldest first. It may look at every sandbox, so call it where blocking is allowed.
    pub fn list_sandboxes(&self, filter: &SandboxFilter) -> Result<Page<Sandbox>, ApiError> {
        let paging = self.paging(filter.query.page_size, filter.query.page_token.as_deref())?;
        let found = self.sandboxes.scan(paging.after.unwrap_or(0)).filter(|record| filter.passes(record));
        let mut bytes = 0;
        let is_full = |sandbox: &Sandbox| {
            bytes += text_bytes(&sandbox.spec);
            bytes >= MAX_PAGE_TEXT_BYTES
        };
        Ok(paging.fill_until(found.map(|record| (record.arrival, record.show())), is_full))
    }

    /// Each with its place in the order of arrival, from beyond `after`. Call it where blocking is allowed.
    pub fn live_sandboxes(
        &self,
        after: Option<u64>,
        is_newest_first: bool,
    ) -> impl Iterator<Item = (u64, Arc<SandboxRecord>)> {
        let all =
            self.sandboxes.scan_beyond(after.map_or(Bound::Unbounded, Bound::Excluded), is_newest_first);
        all.filter(|record| record.state().is_live()).map(|record| (record.arrival, record))
    }

    /// The live sandboxes that pass `filter` now. Call it where blocking is allowed.
    pub fn live_keys(&self, filter: &SandboxFilter) -> Vec<SandboxKey> {
        let last = self.last_arrival();
        let present = self.sandboxes.scan(0).take_while(|record| record.arrival <= last);
        present
            .filter(|record| record.state().is_live() && filter.passes(record))
            .map(|record| record.key.clone())
            .collect()
    }

    /// Oldest first. It may look at every sandbox, so call it where blocking is allowed.
    pub fn waiting_claims(&self) -> impl Iterator<Item = Sandbox> {
        let last = self.last_arrival();
        let present = self.sandboxes.scan(0).take_while(move |record| record.arrival <= last);
        present.filter(|record| record.state() == SandboxState::Pending).map(|record| record.show())
    }

    /// What all live sandboxes ask for, placed or not.
    pub fn demand(&self) -> Usage {
        read(&self.sandboxes.usage).values().fold(Usage::default(), |mut sum, usage| {
            sum.sandboxes += usage.sandboxes;
            sum.cpu_millis += usage.cpu_millis;
            sum.memory_mib += usage.memory_mib;
            sum
        })
    }

    /// For a view that replays the past, and so answers for no ended sandbox.
    pub fn forget_ended(&self) {
        self.sandboxes.drop_ended_before(Timestamp::MAX);
    }

    pub(crate) fn usage_of(&self, tenant: &TenantId) -> Usage {
        read(&self.sandboxes.usage).get(tenant).copied().unwrap_or_default()
    }

    pub fn check_may_restore(&self, is_forced: bool) -> Result<(), ApiError> {
        match read(&self.sandboxes.usage).values().map(|usage| usage.sandboxes).sum::<u64>() {
            live @ 1.. if !is_forced => Err(ApiError::conflict(format!(
                "the region has live sandboxes ({live}): release them, or restore by force"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn pending_claims(&self) -> Vec<SandboxRecord> {
        let pending =
            self.sandboxes.by_uid.iter().filter(|entry| entry.record.state() == SandboxState::Pending);
        pending.map(|entry| (*entry.record).clone()).collect()
    }

    pub(crate) fn earliest_end(&self) -> Option<Timestamp> {
        let of_ids = read(&self.sandboxes.used_ids).earliest_batch_end();
        read(&self.sandboxes.ended).earliest_end().into_iter().chain(of_ids).min()
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Claim, Reason, Uid};
    use serde_json::json;

    use super::*;
    use crate::region::claimed_event;
    use crate::sandbox::ending;
    use crate::testing::{at, clear};

    #[test]
    fn at_revision_1_ended_sandboxes_are_bounded_in_bytes_and_the_oldest_goes_first() {
        let claim = serde_json::from_value::<Claim>(json!({"command": ["x".repeat(65_504)]}))
            .unwrap()
            .validate()
            .unwrap();
        let sandboxes = Sandboxes::default();
        for number in 1..=4100 {
            let claimed = claimed_event(TenantId::default(), claim.clone(), Uid(number), clear, at(0));
            sandboxes.apply(number, &claimed);
            sandboxes.apply(
                number,
                &SandboxRecord::claimed(&claimed, number).unwrap().record(ending(Reason::Released, at(0))),
            );
        }
        assert_eq!((sandboxes.by_uid.len(), sandboxes.scan(0).next().unwrap().uid), (4096, Uid(5)));
    }

    #[test]
    fn many_sandboxes_are_loaded_whole_and_in_their_order() {
        let record = |number: u64| {
            let claim = serde_json::from_value::<Claim>(json!({"id": format!("s{number}")})).unwrap();
            let claimed =
                claimed_event(TenantId::default(), claim.validate().unwrap(), Uid(number), clear, at(0));
            Arc::new(SandboxRecord::claimed(&claimed, number).unwrap())
        };
        let (sandboxes, count) = (Sandboxes::default(), MANY_SANDBOXES as u64);
        sandboxes.replace((1..=count).rev().map(record).collect(), Vec::new());
        let by_name = sandboxes.scan(0).map(|record| sandboxes.get(&record.key).unwrap().arrival);
        assert!(by_name.eq(1..=count));
        assert_eq!(read(&sandboxes.usage)[&TenantId::default()].sandboxes, count);
    }
}
