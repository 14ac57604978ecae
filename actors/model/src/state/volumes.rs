//! The tenants' volumes, and the deleted ones whose files are still to be removed.

use std::collections::{BTreeMap, HashSet};

use sandfleet_events::{ApiError, Fields, TenantId, Timestamp, Uid, VolumeName, VolumePin};
use serde::{Deserialize, Serialize};

use super::asset_table::{AssetTable, IsGone};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct VolumeRecord {
    pub uid: Uid,
    pub size_mib: u32,
    pub created_at: Timestamp,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Volumes {
    /// A tenant that has none has no entry.
    pub by_tenant: BTreeMap<TenantId, BTreeMap<VolumeName, VolumeRecord>>,
    /// Files are removed only on this word, and never because a log does not know them.
    pub deleted: BTreeMap<Uid, TenantId>,
    /// The shared file system that has them all.
    pub store: Option<Uid>,
}

impl Volumes {
    pub fn of(&self, tenant: &TenantId) -> impl Iterator<Item = (&VolumeName, &VolumeRecord)> {
        self.by_tenant.get(tenant).into_iter().flatten()
    }

    pub fn get(&self, tenant: &TenantId, name: &VolumeName) -> Result<&VolumeRecord, ApiError> {
        self.by_tenant.get(tenant).and_then(|own| own.get(name)).ok_or_else(|| {
            ApiError::not_found(format!("there is no volume {name}: create it, or list the volumes"))
        })
    }

    pub fn pin(&self, volume: &VolumeRecord) -> VolumePin {
        Fields::<VolumePin> { uid: volume.uid, size_mib: volume.size_mib, store: self.store }.into()
    }

    pub fn create(&mut self, tenant: &TenantId, name: &VolumeName, volume: VolumeRecord) {
        self.by_tenant.entry(tenant.clone()).or_default().insert(name.clone(), volume);
    }

    pub fn delete(&mut self, tenant: &TenantId, name: &VolumeName) {
        let Some(own) = self.by_tenant.get_mut(tenant) else { return };
        self.deleted.extend(own.remove(name).map(|volume| (volume.uid, tenant.clone())));
        if own.is_empty() {
            self.by_tenant.remove(tenant);
        }
    }

    fn retain(&mut self, is_kept: impl Fn(&TenantId, &VolumeRecord) -> bool) {
        self.by_tenant.retain(|tenant, own| {
            own.retain(|_, volume| is_kept(tenant, volume));
            !own.is_empty()
        });
    }
}

impl AssetTable for Volumes {
    fn is_empty(&self) -> bool {
        self.by_tenant.is_empty() && self.deleted.is_empty() && self.store.is_none()
    }

    fn blocks_deletion_of(&self, tenant: &TenantId) -> Option<String> {
        self.of(tenant).next().map(|(name, _)| format!("volume {name}: delete its volumes first"))
    }

    fn forget(&mut self, is_gone: IsGone<'_>) {
        self.retain(|tenant, volume| !is_gone(tenant, volume.created_at));
    }

    /// A restore does not take the shared file system back in time, so no volume of the present is given up.
    fn merge(&mut self, present: &Self, is_own_past: bool) {
        if is_own_past {
            return self.clone_from(present);
        }
        self.store = self.store.filter(|_| !self.by_tenant.is_empty()).or(present.store);
        self.deleted.extend(present.deleted.clone());
        self.retain(|_, volume| !present.deleted.contains_key(&volume.uid));
        for (tenant, own) in &present.by_tenant {
            let merged = self.by_tenant.entry(tenant.clone()).or_default();
            // An earlier restore may have renamed it.
            let uids: HashSet<_> = own.values().map(|volume| volume.uid).collect();
            merged.retain(|_, volume| !uids.contains(&volume.uid));
            for (name, volume) in own {
                self.deleted.remove(&volume.uid);
                if let Some(namesake) = merged.insert(name.clone(), *volume) {
                    merged.insert(namesake.uid.into(), namesake);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(volumes: &[(&str, u64)], deleted: &[u64]) -> Volumes {
        let mut table = Volumes::default();
        for &(name, uid) in volumes {
            let volume = VolumeRecord { uid: Uid(uid), size_mib: 1, created_at: Timestamp::MIN };
            table.create(&TenantId::default(), &name.parse().unwrap(), volume);
        }
        table.deleted.extend(deleted.iter().map(|&uid| (Uid(uid), TenantId::default())));
        table
    }

    fn names(table: &Volumes) -> Vec<(&str, u64)> {
        table.of(&TenantId::default()).map(|(name, volume)| (name.as_str(), volume.uid.0)).collect()
    }

    #[test]
    fn a_restore_into_another_log_keeps_the_volumes_of_both_and_deletes_only_what_was_deleted() {
        let mut restored = table(&[("gone", 1), ("old", 2), ("same", 3)], &[6, 4]);
        let present = table(&[("new", 4), ("same", 5)], &[1]);
        restored.merge(&present, false);
        assert_eq!(names(&restored), [("0000000000000003", 3), ("new", 4), ("old", 2), ("same", 5)]);
        assert!(restored.deleted.keys().eq(&[Uid(1), Uid(6)]));

        let mut again = table(&[("same", 3)], &[]);
        again.merge(&restored, false);
        assert_eq!(names(&again), names(&restored));
    }

    #[test]
    fn a_restore_of_the_logs_own_past_changes_no_volume() {
        let mut restored = table(&[("removed", 1)], &[]);
        restored.merge(&table(&[("new", 2)], &[]), true);
        assert_eq!(names(&restored), [("new", 2)]);
    }
}
