//! Reads of the pools.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{ApiError, Page, Pool, PoolId, PoolSettings, Timestamp, WorkerId};

use super::View;
use crate::errors::no_such_pool;
use crate::records::pool::PoolRecord;
use crate::state::locks::read;
use crate::state::tombstones::Tombstones;

impl View {
    pub fn pool(&self, id: &PoolId) -> Result<Pool, ApiError> {
        read(&self.pools).by_id.get(id).map(|entry| entry.show(id)).ok_or_else(|| no_such_pool(id))
    }

    /// In the order of their names.
    pub fn list_pools(
        &self,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Pool>, ApiError> {
        let paging = self.paging::<PoolId>(page_size, page_token)?;
        let pools = read(&self.pools);
        let found = pools.by_id.range(paging.rest());
        Ok(paging.fill(found.map(|(id, entry)| (id.clone(), entry.show(id)))))
    }

    /// The settings that the log has.
    pub fn pool_settings(&self) -> BTreeMap<PoolId, Arc<PoolSettings>> {
        let pools = read(&self.pools);
        let configured = pools.by_id.iter().filter(|(_, entry)| entry.create_index > 0);
        configured.map(|(id, entry)| (id.clone(), Arc::clone(&entry.settings))).collect()
    }

    /// When the oldest of the pool's machines that have yet to boot was asked for.
    pub fn first_awaited_machine(&self, id: &PoolId) -> Option<Timestamp> {
        read(&self.pools).by_id.get(id)?.record.first_awaited()
    }

    pub(crate) fn pool_record(&self, id: &PoolId) -> PoolRecord {
        read(&self.pools).by_id.get(id).map(|entry| entry.record.clone()).unwrap_or_default()
    }

    /// The pool that has a worker of this id, or else a machine.
    pub(crate) fn pool_of(&self, id: &WorkerId) -> Option<PoolId> {
        self.pool_of_worker(id).or_else(|| read(&self.pools).by_machine.get(id).cloned())
    }

    pub(crate) fn is_tombstoned(&self, id: &WorkerId) -> bool {
        read(&self.pools).tombstones.contains(id)
    }

    pub(crate) fn tombstones(&self) -> Tombstones<WorkerId> {
        read(&self.pools).tombstones.clone()
    }
}
