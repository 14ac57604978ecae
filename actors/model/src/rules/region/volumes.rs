//! Creates and deletes volumes, and says what those of a claim stand for.

use sandfleet_events::{
    ApiError, ErrorCode, NewVolume, OperatorChange, SandboxChange, SandboxEvent, SandboxSpec, TenantId,
    ValidClaim,
};

use super::state::RegionDecider;
use crate::rules::commands::requests::VolumeControl;
use crate::state::controls::Controls;
use crate::state::mounts::volumes_in;
use crate::state::volumes::Volumes;
use crate::view::View;

/// Both count the deleted ones whose files are still there.
const MAX_OF_TENANT: usize = 10_000;
const MAX_OF_REGION: usize = 200_000;
const VOLUMES_REVISION: u32 = 2;

impl RegionDecider {
    pub(super) fn decide_volume(
        &mut self,
        controls: &Controls,
        control: VolumeControl,
    ) -> Result<Vec<OperatorChange>, ApiError> {
        let (view, volumes) = (&self.shared.view, &controls.assets.volumes);
        if view.revision() < VOLUMES_REVISION {
            return Err(ApiError::conflict("the log has no volumes at revision 1: finish the upgrade first"));
        }
        match control {
            VolumeControl::Create { tenant, wanted } => {
                let size_mib = grant_size(controls, &tenant, &wanted)?;
                let uid = self.shared.new_uid();
                let created = OperatorChange::VolumeCreated { tenant, volume: wanted.name, uid, size_mib };
                Ok(choose_store(volumes, view)?.into_iter().chain([created]).collect())
            }
            VolumeControl::Delete { tenant, name } => {
                let uid = volumes.get(&tenant, &name)?.uid;
                let mut claims = self.volumes.claimed.iter().filter(|(_, uids)| uids.contains(&uid));
                let mounter =
                    view.mounter_of(uid).or_else(|| claims.next().map(|(key, _)| (key.id.clone(), 1)));
                if let Some((sandbox, count)) = mounter {
                    return Err(ApiError::conflict(format!(
                        "volume {name} is mounted by live sandboxes ({count}), such as {sandbox}: release them first"
                    )));
                }
                self.volumes.deleted = Some(uid);
                Ok(vec![OperatorChange::VolumeDeleted { tenant, volume: name, uid }])
            }
            VolumeControl::ChooseStore => Ok(choose_store(volumes, view)?.into_iter().collect()),
            VolumeControl::NoteRemoved(uid) => {
                let is_new = volumes.deleted.contains_key(&uid);
                Ok(is_new.then_some(OperatorChange::VolumeFilesRemoved { uid }).into_iter().collect())
            }
        }
    }

    pub(super) fn pin_volumes(&self, claim: &mut ValidClaim, tenant: &TenantId) -> Result<(), ApiError> {
        for mount in &mut claim.spec.volumes {
            let volumes = &self.shared.view.controls().assets.volumes;
            let refuse = |why: String| ApiError::invalid(format!("volumes: {why}"));
            let volume = volumes.get(tenant, &mount.name).map_err(|error| refuse(error.message))?;
            if self.volumes.deleted == Some(volume.uid) {
                return Err(refuse(format!("volume {} is being deleted: create it again", mount.name)));
            }
            mount.pin = Some(volumes.pin(volume));
        }
        Ok(())
    }

    /// Whether the claim has volumes. If so, they are held until the Planner has settled it.
    pub(super) fn hold_volumes(&mut self, claimed: &SandboxEvent) -> bool {
        let SandboxChange::Claimed { spec, .. } = &claimed.change else { return false };
        if !spec.volumes.is_empty() {
            self.volumes.claimed.insert(claimed.key(), volumes_in(spec).collect());
        }
        !spec.volumes.is_empty()
    }
}

/// A claim for an id that is taken goes by what its names stood for then, so a repeat stays a repeat.
pub(super) fn pin_volumes_as_before(claim: &mut ValidClaim, existing: &SandboxSpec) {
    for (mount, before) in claim.spec.volumes.iter_mut().zip(&existing.volumes) {
        mount.pin = before.pin;
    }
}

/// The default size gives way to the quota, since E2B's clients can name no other.
fn grant_size(controls: &Controls, tenant: &TenantId, wanted: &NewVolume) -> Result<u32, ApiError> {
    let (volumes, name, mut size_mib) = (&controls.assets.volumes, &wanted.name, wanted.checked_size_mib()?);
    if volumes.get(tenant, name).is_ok() {
        let message = format!("volume {name} exists: mount it, or use another name");
        return Err(ApiError::new(ErrorCode::AlreadyExists, message));
    }
    let own = volumes.of(tenant).count() + volumes.deleted.values().filter(|owner| *owner == tenant).count();
    let all = volumes.by_tenant.values().map(|own| own.len()).sum::<usize>() + volumes.deleted.len();
    let taken_mib: u64 = volumes.of(tenant).map(|(_, volume)| u64::from(volume.size_mib)).sum();
    let most_mib = controls.tenants.get(tenant).and_then(|limits| limits.settings.max_volume_mib);
    if let Some(most) = most_mib.filter(|_| wanted.size_mib.is_none()) {
        size_mib = size_mib.min(most.saturating_sub(taken_mib).max(1).try_into().unwrap_or(u32::MAX));
    }
    let message = match most_mib {
        Some(most) if taken_mib + u64::from(size_mib) > most => format!(
            "size_mib: tenant {tenant} has {taken_mib} MiB of volumes, and {size_mib} more would pass its \
             max_volume_mib of {most}: ask for less, delete a volume, or have the limit raised"
        ),
        _ if own >= MAX_OF_TENANT => format!("tenant {tenant} has {MAX_OF_TENANT} volumes: delete one"),
        _ if all >= MAX_OF_REGION => format!("the region has {MAX_OF_REGION} volumes: delete one"),
        _ => return Ok(size_mib),
    };
    Err(ApiError::new(ErrorCode::Quota, message))
}

/// A region keeps its file system for as long as it has a volume. Until then, it takes the one that all workers have.
fn choose_store(volumes: &Volumes, view: &View) -> Result<Option<OperatorChange>, ApiError> {
    if volumes.store.is_some() && !volumes.by_tenant.is_empty() {
        return Ok(None);
    }
    let workers = view.volume_workers();
    // A worker that has lost its mount must not take the choice from the others.
    if workers.iter().any(|worker| Some(worker.store) == volumes.store) {
        return Ok(None);
    }
    let Some(first) = workers.first() else { return Ok(None) };
    match workers.iter().find(|other| other.store != first.store) {
        Some(other) => Err(ApiError::conflict(format!(
            "workers {} and {} see different folders as their --volumes: mount one shared file system on all, \
             and restart their agents",
            first.id, other.id
        ))),
        None => Ok(Some(OperatorChange::VolumeStoreChosen { store: first.store })),
    }
}
