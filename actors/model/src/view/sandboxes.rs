//! Reads of the sandboxes, and waits for their changes.

use std::sync::Arc;

use futures::future::Either;
use sandfleet_events::{
    ApiError, Page, Sandbox, SandboxKey, SandboxQuery, SandboxState, SandboxUid, TenantId, Timestamp, Usage,
};
use tokio::sync::oneshot;

use super::View;
use crate::errors::no_such_sandbox;
use crate::records::sandbox::{Receipt, SandboxRecord};
use crate::state::arrivals::Scan;
use crate::state::ended::text_bytes;
use crate::state::locks::read;

/// A page ends early once its sandboxes have this much of their users' text.
const MAX_PAGE_TEXT_BYTES: usize = 8 << 20;

/// Which sandboxes to list.
#[derive(Clone, Debug, Default)]
pub struct SandboxFilter {
    /// With none, every tenant's.
    pub tenant: Option<TenantId>,
    pub query: SandboxQuery,
}

impl SandboxFilter {
    /// Only what it finds can pass.
    fn scan(&self, beyond: Option<u64>) -> Scan {
        let SandboxQuery { state: states, worker, .. } = &self.query;
        let wants_paused = states.is_empty() || states.contains(&SandboxState::Paused);
        let skips_hibernated = !wants_paused || worker.is_some();
        Scan { beyond, is_newest_first: false, skips_hibernated, tenant: self.tenant.clone() }
    }

    fn passes(&self, record: &SandboxRecord) -> bool {
        let SandboxQuery { state: states, worker, pool, labels, .. } = &self.query;
        (if states.is_empty() { record.state().is_live() } else { states.contains(&record.state()) })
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
    pub fn sandbox_by_uid(&self, uid: SandboxUid) -> Option<Arc<SandboxRecord>> {
        self.sandboxes.with_uid(uid)
    }

    /// The sandbox once `is_done` holds for it, or as it stands when `give_up` ends. The model has no clock.
    pub async fn wait_for(
        &self,
        sandbox: &Receipt,
        give_up: impl Future<Output = ()>,
        is_done: impl Fn(&SandboxRecord) -> bool,
    ) -> Result<Arc<SandboxRecord>, ApiError> {
        let mut give_up = std::pin::pin!(give_up);
        let mut has_given_up = false;
        loop {
            let changed = {
                let locked = self.sandboxes.by_uid.get(&sandbox.uid);
                let locked = locked.ok_or_else(|| no_such_sandbox(&sandbox.key))?;
                let record = locked.record();
                if has_given_up || is_done(&record) {
                    return Ok(record);
                }
                let (watcher, changed) = oneshot::channel();
                let mut watchers = self.sandboxes.watchers.entry(sandbox.uid).or_default();
                watchers.retain(|watcher| !watcher.is_closed());
                watchers.push(watcher);
                changed
            };
            match futures::future::select(changed, give_up.as_mut()).await {
                Either::Left((Ok(record), _)) if is_done(&record) => return Ok(record),
                Either::Left(_) => {}
                Either::Right(_) => has_given_up = true,
            }
        }
    }

    /// Oldest first. This may look at every sandbox, so call it where blocking is allowed.
    pub fn list_sandboxes(&self, filter: &SandboxFilter) -> Result<Page<Sandbox>, ApiError> {
        let paging = self.paging(filter.query.page_size, filter.query.page_token.as_deref())?;
        let found = self.sandboxes.scan(filter.scan(paging.after)).filter(|record| filter.passes(record));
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
        self.live_in(Scan { beyond: after, is_newest_first, ..Scan::default() })
    }

    /// As [`Self::live_sandboxes`], of one tenant.
    pub fn live_sandboxes_of(
        &self,
        tenant: TenantId,
        after: Option<u64>,
        is_newest_first: bool,
    ) -> impl Iterator<Item = (u64, Arc<SandboxRecord>)> {
        self.live_in(Scan { beyond: after, is_newest_first, tenant: Some(tenant), ..Scan::default() })
    }

    fn live_in(&self, scan: Scan) -> impl Iterator<Item = (u64, Arc<SandboxRecord>)> {
        self.sandboxes
            .scan(scan)
            .filter(|record| record.state().is_live())
            .map(|record| (record.arrival, record))
    }

    /// The live sandboxes that pass `filter` now. Call it where blocking is allowed.
    pub fn live_keys(&self, filter: &SandboxFilter) -> Vec<SandboxKey> {
        let last = self.last_arrival();
        let present = self.sandboxes.scan(filter.scan(None)).take_while(|record| record.arrival <= last);
        present
            .filter(|record| record.state().is_live() && filter.passes(record))
            .map(|record| record.key.clone())
            .collect()
    }

    /// Resumed sandboxes too, the longest wait first. Call it where blocking is allowed.
    pub fn waiting_claims(&self) -> Vec<Arc<SandboxRecord>> {
        let last = self.last_arrival();
        let present =
            self.sandboxes.scan(Scan::without_hibernated()).take_while(|record| record.arrival <= last);
        let mut waiting: Vec<_> = present.filter(|record| record.is_unplaced()).collect();
        waiting.sort_by_key(|record| record.waiting_since());
        waiting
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
                "the region has live sandboxes ({live}): release them, or restore with --force"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn pending_claims(&self) -> Vec<SandboxRecord> {
        self.sandboxes
            .find_unpacked(SandboxRecord::is_unplaced)
            .into_iter()
            .map(Arc::unwrap_or_clone)
            .collect()
    }

    pub(crate) fn earliest_end(&self) -> Option<Timestamp> {
        let of_ids = read(&self.sandboxes.used_ids).earliest_batch_end();
        read(&self.sandboxes.ended).earliest_end().into_iter().chain(of_ids).min()
    }
}
