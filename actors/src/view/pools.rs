//! The view's pools: `default`, and those that have settings or workers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Fields, Page, Pool, PoolChange, PoolEvent, PoolId, PoolSettings, Timestamp, WorkerChange,
    WorkerEvent, WorkerId,
};

use serde::{Deserialize, Serialize};

use super::{View, read};
use crate::region::no_such_pool;
use crate::scaling::PoolRecord;
use crate::tombstones::Tombstones;

pub(super) struct Pools {
    pub by_id: BTreeMap<PoolId, PoolEntry>,
    by_machine: HashMap<WorkerId, PoolId>,
    pub tombstones: Tombstones<WorkerId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PoolEntry {
    #[serde(deserialize_with = "sandfleet_events::known_settings")]
    pub settings: Arc<PoolSettings>,
    create_index: u64,
    modify_index: u64,
    pub record: PoolRecord,
    pub workers: usize,
}

impl Default for Pools {
    fn default() -> Self {
        let by_id = BTreeMap::from([Default::default()]);
        Self { by_id, by_machine: HashMap::new(), tombstones: Tombstones::default() }
    }
}

impl PoolEntry {
    pub fn show(&self, id: &PoolId) -> Pool {
        let Self { create_index, modify_index, .. } = *self;
        Fields::<Pool> { id: id.clone(), settings: Arc::clone(&self.settings), create_index, modify_index }
            .into()
    }
}

impl Pools {
    pub fn new(entries: Vec<(PoolId, PoolEntry)>, tombstones: Tombstones<WorkerId>) -> Self {
        let mut pools = Self { tombstones, ..Self::default() };
        for (id, entry) in entries {
            pools.by_machine.extend(entry.record.machine_ids().map(|machine| (machine.clone(), id.clone())));
            pools.by_id.insert(id, entry);
        }
        pools
    }

    pub fn apply(&mut self, index: u64, PoolEvent { pool, change, .. }: &PoolEvent) {
        let entry = self.by_id.entry(pool.clone()).or_default();
        entry.record.apply(change);
        match change {
            PoolChange::Configured { settings } => {
                (entry.settings, entry.modify_index) = (Arc::clone(settings), index);
                if entry.create_index == 0 {
                    entry.create_index = index;
                }
            }
            PoolChange::ScaledOut { .. } | PoolChange::MachineAdopted { .. } => {
                self.by_machine.extend(change.machines().iter().map(|id| (id.clone(), pool.clone())));
            }
            PoolChange::ScaledIn { machine, .. } => self.tombstones.add(machine.clone()),
            PoolChange::MachineGone { machine } => drop(self.by_machine.remove(machine)),
            _ => {}
        }
    }

    pub fn apply_worker(&mut self, WorkerEvent { worker, pool, change, .. }: &WorkerEvent) {
        match (change, self.by_id.get_mut(pool)) {
            (WorkerChange::Registered { .. }, _) => {
                let entry = self.by_id.entry(pool.clone()).or_default();
                entry.workers = entry.workers.saturating_add(1);
            }
            (WorkerChange::Tombstoned {}, _) => self.tombstones.add(worker.clone()),
            (WorkerChange::Deleted {}, Some(entry)) => {
                entry.workers = entry.workers.saturating_sub(1);
                if entry.workers == 0 && entry.create_index == 0 && *pool != PoolId::default() {
                    self.by_id.remove(pool);
                }
            }
            _ => {}
        }
    }
}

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

    /// Those that the log has.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_may_have_a_setting_from_a_later_release() {
        let mut entry = serde_json::json!(PoolEntry::default());
        entry["settings"]["later"] = true.into();
        assert_eq!(serde_json::from_value::<PoolEntry>(entry).unwrap().settings, Arc::default());
    }
}
