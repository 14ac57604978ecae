//! The state's pools: `default`, and those that have settings or workers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sandfleet_events::{Fields, Pool, PoolChange, PoolEvent, PoolId, PoolSettings, WorkerId};
use serde::{Deserialize, Serialize};

use super::tombstones::Tombstones;
use crate::records::pool::PoolRecord;

pub(crate) struct Pools {
    pub by_id: BTreeMap<PoolId, PoolEntry>,
    pub by_machine: HashMap<WorkerId, PoolId>,
    pub tombstones: Tombstones<WorkerId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PoolEntry {
    #[serde(deserialize_with = "sandfleet_events::known_settings")]
    pub settings: Arc<PoolSettings>,
    pub create_index: u64,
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

    pub fn add_worker(&mut self, pool: &PoolId) {
        let entry = self.by_id.entry(pool.clone()).or_default();
        entry.workers = entry.workers.saturating_add(1);
    }

    /// A pool without settings goes with its last worker.
    pub fn remove_worker(&mut self, pool: &PoolId) {
        let Some(entry) = self.by_id.get_mut(pool) else { return };
        entry.workers = entry.workers.saturating_sub(1);
        if entry.workers == 0 && entry.create_index == 0 && *pool != PoolId::default() {
            self.by_id.remove(pool);
        }
    }

    pub fn apply(&mut self, index: u64, PoolEvent { pool, change, .. }: &PoolEvent) {
        let entry = self.by_id.entry(pool.clone()).or_default();
        entry.record.apply(change);
        match change {
            PoolChange::Configured { settings } => {
                entry.settings = Arc::clone(settings);
                entry.modify_index = index;
                if entry.create_index == 0 {
                    entry.create_index = index;
                }
            }
            PoolChange::ScaledOut { .. } | PoolChange::MachineAdopted { .. } => {
                self.by_machine.extend(change.machines().iter().map(|id| (id.clone(), pool.clone())));
            }
            PoolChange::ScaledIn { machine, .. } => self.tombstones.add(machine.clone()),
            PoolChange::MachineGone { machine } => drop(self.by_machine.remove(machine)),
            PoolChange::RollStarted {}
            | PoolChange::MachineBooted { .. }
            | PoolChange::SuccessorChosen { .. }
            | PoolChange::GroupBackedOff { .. } => {}
        }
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
