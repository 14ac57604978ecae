//! A worker writes only into the open save or snapshot of a sandbox that is bound to it, and reads only the checkpoints
//! of such sandboxes, and what has been stored of those that are about to move to it.

use std::sync::Arc;

use sandfleet_bus::internal::ChunkReader;
use sandfleet_events::{ApiError, Checkpoint, Digest, ErrorCode, JobId, PartId, SandboxUid, WorkerId};
use sandfleet_model::{SandboxRecord, View};

use crate::data_plane::destination_of;
use crate::state::Api;

/// A part that is being stored.
pub(super) struct OpenPart {
    pub id: PartId,
    pub sandbox: Arc<SandboxRecord>,
    pub base: Option<Arc<Checkpoint>>,
    /// The tenant's limit does not apply.
    pub is_exempt: bool,
}

pub(super) fn open_part(view: &View, id: PartId) -> Option<OpenPart> {
    if let Some(sandbox) = view.open_save(id) {
        let save = Arc::clone(sandbox.open_save()?);
        let base = sandbox.last_checkpoint().filter(|checkpoint| Some(checkpoint.id) == save.base).cloned();
        return Some(OpenPart { id, sandbox, base, is_exempt: save.is_exempt });
    }
    let jobs = view.jobs();
    let job = &jobs.snapshots.get(&JobId::from(id.plain()))?.job;
    Some(OpenPart {
        id,
        sandbox: view.sandbox_by_uid(job.uid)?,
        base: job.checkpoint.clone(),
        is_exempt: false,
    })
}

fn open_part_of(view: &View, worker: &WorkerId, id: PartId) -> Option<OpenPart> {
    open_part(view, id).filter(|part| part.sandbox.worker() == Some(worker))
}

fn checkpoint_of(view: &View, worker: &WorkerId, uid: SandboxUid) -> Option<Arc<Checkpoint>> {
    view.sandbox_by_uid(uid).filter(|sandbox| sandbox.worker() == Some(worker))?.last_checkpoint().cloned()
}

fn may_read(view: &View, worker: &WorkerId, reader: ChunkReader, part: PartId) -> bool {
    let is_in = |checkpoint: Option<Arc<Checkpoint>>| {
        checkpoint.is_some_and(|checkpoint| checkpoint.parts.iter().any(|named| named.id == part))
    };
    match reader {
        ChunkReader::Sandbox(uid) => is_in(checkpoint_of(view, worker, uid)),
        ChunkReader::Save(id) => open_part_of(view, worker, id).is_some_and(|open| is_in(open.base)),
        ChunkReader::Move(id) => open_part(view, id).is_some_and(|open| {
            let is_move = open.sandbox.open_save().is_some_and(|save| save.id == id);
            is_move && destination_of(&open.sandbox) == Some(worker) && (part == id || is_in(open.base))
        }),
    }
}

impl Api {
    /// An order can reach its agent before a standby has read its cause, so only a fresh view refuses.
    async fn allowed<T>(
        &self,
        find: impl Fn(&View) -> Option<T>,
        refusal: impl FnOnce() -> String,
    ) -> Result<T, ApiError> {
        if let Some(found) = find(&self.view) {
            return Ok(found);
        }
        self.data_plane.confirm_view().await?;
        find(&self.view).ok_or_else(|| ApiError::new(ErrorCode::Forbidden, refusal()))
    }

    pub(super) async fn check_may_write(
        &self,
        worker: &WorkerId,
        part: PartId,
    ) -> Result<OpenPart, ApiError> {
        let refusal = || format!("no sandbox of worker {worker} is being saved as part {part}");
        self.allowed(|view| open_part_of(view, worker, part), refusal).await
    }

    pub(super) async fn check_may_read(
        &self,
        worker: &WorkerId,
        reader: ChunkReader,
        part: PartId,
    ) -> Result<(), ApiError> {
        let find = |view: &View| may_read(view, worker, reader, part).then_some(());
        self.allowed(find, || format!("no sandbox of worker {worker} has part {part} in its checkpoint"))
            .await
    }

    pub(super) async fn check_needs_guest(
        &self,
        worker: &WorkerId,
        sandbox: SandboxUid,
        guest: Digest,
    ) -> Result<(), ApiError> {
        let find = |view: &View| {
            let checkpoint = checkpoint_of(view, worker, sandbox)?;
            (checkpoint.memory.as_ref()?.guest == Some(guest)).then_some(())
        };
        self.allowed(find, || format!("no sandbox of worker {worker} needs blob {guest:.12}")).await
    }
}
