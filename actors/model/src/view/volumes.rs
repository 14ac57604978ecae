//! Reads of the volumes, and of the workers that can reach their files.

use std::ops::Bound;

use sandfleet_events::{
    ApiError, Fields, InstanceId, Page, SandboxId, TenantId, Uid, VOLUME_STORE_LABEL, Volume, VolumeName,
    VolumePin, WorkerId,
};

use super::View;
use super::paging::foreign_page_token;
use crate::records::worker::Liveness;
use crate::state::locks::read;
use crate::state::volumes::VolumeRecord;

/// A worker that is ready, and has a shared file system.
pub struct VolumeWorker {
    pub id: WorkerId,
    pub instance: InstanceId,
    pub store: Uid,
}

impl View {
    fn show_volume(&self, tenant: &TenantId, name: &VolumeName, volume: &VolumeRecord) -> Volume {
        Fields::<Volume> {
            name: name.clone(),
            uid: volume.uid,
            tenant: tenant.clone(),
            size_mib: volume.size_mib,
            created_at: volume.created_at,
            mounts: read(&self.sandboxes.mounts).count(volume.uid),
        }
        .into()
    }

    pub fn volume(&self, tenant: &TenantId, name: &VolumeName) -> Result<Volume, ApiError> {
        Ok(self.show_volume(tenant, name, self.controls().assets.volumes.get(tenant, name)?))
    }

    pub fn volume_by_uid(&self, tenant: &TenantId, uid: Uid) -> Option<Volume> {
        let controls = self.controls();
        let (name, volume) = controls.assets.volumes.of(tenant).find(|(_, volume)| volume.uid == uid)?;
        Some(self.show_volume(tenant, name, volume))
    }

    /// An error means that the volume has been deleted since it was read.
    pub fn pin_of_volume(&self, volume: &Volume) -> Result<VolumePin, ApiError> {
        let volumes = &self.controls().assets.volumes;
        let present = volumes.get(&volume.tenant, &volume.name).ok().filter(|it| it.uid == volume.uid);
        let deleted = || ApiError::not_found(format!("volume {} has been deleted", volume.name));
        present.map(|present| volumes.pin(present)).ok_or_else(deleted)
    }

    /// Those of one tenant, or of all, by tenant and name.
    pub fn list_volumes(
        &self,
        tenant: Option<&TenantId>,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Volume>, ApiError> {
        let paging = self.paging::<String>(page_size, page_token)?;
        let read_key = |key: &str| -> Option<(TenantId, VolumeName)> {
            key.split_once('.').and_then(|(owner, name)| owner.parse().ok().zip(name.parse().ok()))
        };
        let after = paging.after.as_deref().map(|key| read_key(key).ok_or_else(|| foreign_page_token(key)));
        let after = after.transpose()?;
        let controls = self.controls();
        let owners = controls.assets.volumes.by_tenant.iter().filter(|(owner, _)| {
            tenant.is_none_or(|tenant| tenant == *owner)
                && after.as_ref().is_none_or(|(last, _)| last <= *owner)
        });
        let found = owners.flat_map(|(owner, own)| {
            let last = after.as_ref().filter(|(last, _)| last == owner).map(|(_, name)| name);
            own.range::<VolumeName, _>((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
                .map(move |(name, volume)| (format!("{owner}.{name}"), self.show_volume(owner, name, volume)))
        });
        Ok(paging.fill(found))
    }

    /// The volumes whose files are still to be removed, each with its tenant.
    pub fn deleted_volumes(&self) -> Vec<(TenantId, VolumePin)> {
        let volumes = &self.controls().assets.volumes;
        let pin = |uid| Fields::<VolumePin> { uid, size_mib: 0, store: volumes.store }.into();
        volumes.deleted.iter().map(|(&uid, tenant)| (tenant.clone(), pin(uid))).collect()
    }

    /// Whether there are volumes, and the log has yet to say which file system has them.
    pub fn lacks_volume_store(&self) -> bool {
        let volumes = &self.controls().assets.volumes;
        volumes.store.is_none() && !volumes.by_tenant.is_empty()
    }

    /// In the order of their ids.
    pub fn volume_workers(&self) -> Vec<VolumeWorker> {
        let ready = self.workers.by_id.iter().filter(|worker| worker.liveness == Liveness::Ready);
        let mut workers: Vec<_> = ready
            .filter_map(|worker| {
                let agent = worker.agent.as_ref()?;
                let store = agent.labels.get(VOLUME_STORE_LABEL)?.parse().ok()?;
                Some(VolumeWorker { id: worker.id.clone(), instance: agent.instance.clone(), store })
            })
            .collect();
        workers.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        workers
    }

    /// One of the live sandboxes that have the volume, and how many do.
    pub(crate) fn mounter_of(&self, volume: Uid) -> Option<(SandboxId, u64)> {
        let (first, count) = {
            let mounts = read(&self.sandboxes.mounts);
            (mounts.first(volume)?, mounts.count(volume))
        };
        Some((self.sandbox_by_uid(first)?.key.id.clone(), count))
    }
}
