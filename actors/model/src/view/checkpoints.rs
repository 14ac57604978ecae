//! Reads of the checkpoints that the log names.

use std::collections::HashSet;
use std::sync::Arc;

use sandfleet_events::{ApiError, Checkpoint, Digest, PartId, SandboxUid, TenantId, Timestamp};

use super::View;
use crate::records::sandbox::SandboxRecord;
use crate::state::locks::read;

impl View {
    /// Also a part that a save or a snapshot is storing.
    pub fn names_part(&self, id: PartId) -> bool {
        // A job's checkpoint is named before the job ends, so jobs are read first.
        let is_of_job = self.controls().jobs.snapshots.contains_key(&id.plain().into());
        let parts = read(&self.sandboxes.parts);
        is_of_job || parts.names.contains_key(&id) || parts.open.contains_key(&id)
    }

    /// All for which [`Self::names_part`] holds. They can be millions, so call it where blocking is allowed.
    pub fn named_parts(&self) -> HashSet<PartId> {
        let mut named: Vec<_> = self.jobs().snapshots.keys().map(|job| PartId::from(job.plain())).collect();
        let parts = read(&self.sandboxes.parts);
        named.extend(parts.names.keys().chain(parts.open.keys()));
        drop(parts);
        named.into_iter().collect()
    }

    pub fn named_part_count(&self) -> usize {
        read(&self.sandboxes.parts).names.len()
    }

    /// The sandbox that is being saved into this part.
    pub fn open_save(&self, id: PartId) -> Option<Arc<SandboxRecord>> {
        let uid = read(&self.sandboxes.parts).open.get(&id).copied()?;
        self.sandboxes.with_uid(uid).filter(|sandbox| sandbox.open_save().is_some_and(|save| save.id == id))
    }

    /// A part that several checkpoints share counts once, and one that is being stored not yet.
    pub fn checkpoint_bytes(&self, tenant: &TenantId) -> u64 {
        read(&self.sandboxes.parts).bytes.get(tenant).copied().unwrap_or(0)
    }

    pub fn total_checkpoint_bytes(&self) -> u64 {
        read(&self.sandboxes.parts).bytes.values().fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }

    /// The blobs with the guests that run in saved memory.
    pub fn guests_in_use(&self) -> Vec<Digest> {
        read(&self.sandboxes.parts).guests.keys().copied().collect()
    }

    pub fn hibernated_count(&self) -> usize {
        read(&self.sandboxes.hibernated).by_deadline.len()
    }

    /// The `most` whose deadlines come first.
    pub(crate) fn first_hibernated(&self, most: usize) -> Vec<(Timestamp, SandboxUid)> {
        read(&self.sandboxes.hibernated).by_deadline.iter().take(most).copied().collect()
    }

    /// Call it in the step that records a new name for the checkpoint. A part that has lost its last name may be deleted.
    pub(crate) fn check_is_kept(&self, checkpoint: Option<&Arc<Checkpoint>>) -> Result<(), ApiError> {
        let Some(checkpoint) = checkpoint else { return Ok(()) };
        let parts = read(&self.sandboxes.parts);
        if checkpoint.parts.iter().all(|part| parts.names.contains_key(&part.id)) {
            return Ok(());
        }
        Err(ApiError::conflict("the checkpoint was replaced or deleted meanwhile: try again"))
    }
}
