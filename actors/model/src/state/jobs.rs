//! The uploads and snapshots that are under way, and the steps that each may take.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Capture, Checkpoint, JobId, OperatorChange, PartId, ServerId, SnapshotJob, SnapshotPurpose,
    TemplateKey, UploadJob,
};
use serde::{Deserialize, Serialize};

/// The first revision with events for jobs, and with blobs in S3.
pub const JOBS_REVISION: u32 = 2;
/// Each has a few pieces in a server's memory.
const MAX_UPLOADS: usize = 64;
/// A tenant may have no more than are still free.
const MAX_SNAPSHOTS: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Jobs {
    pub uploads: BTreeMap<JobId, UploadRecord>,
    pub snapshots: BTreeMap<JobId, SnapshotRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UploadRecord {
    pub job: UploadJob,
    pub phase: UploadPhase,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum UploadPhase {
    /// The upload can only be verified or rolled back.
    Storing,
    /// The upload can only be finished.
    Verified,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub job: SnapshotJob,
    pub capture: Option<Capture>,
    pub takeovers: u32,
    /// A template of the snapshot's name has been saved or deleted since the job began.
    pub is_superseded: bool,
}

impl SnapshotRecord {
    /// Those that the job keeps from being deleted.
    pub(crate) fn checkpoints(&self) -> impl Iterator<Item = &Arc<Checkpoint>> {
        let captured = self.capture.as_ref().and_then(|capture| capture.template.checkpoint.as_ref());
        self.job.checkpoint.iter().chain(captured)
    }

    /// Whether it names no part but the job's own, and those that the job keeps.
    fn may_capture(&self, checkpoint: &Checkpoint) -> bool {
        let base = self.job.checkpoint.as_deref();
        let is_made = |key| checkpoint.is_made_by(PartId::from(self.job.id.plain()), key, base);
        self.job.memory.is_some_and(is_made) || base.is_some_and(|base| base.parts == checkpoint.parts)
    }

    fn saves(&self, key: &TemplateKey) -> bool {
        let is_named = matches!(&self.job.purpose, SnapshotPurpose::Template { name } if *name == key.name);
        is_named && key.tenant.as_ref() == Some(&self.job.tenant)
    }
}

/// Only the server that has a snapshot's job takes its steps, so each names its `server`.
#[derive(Clone, Debug)]
pub enum JobStep {
    StartUpload(UploadJob),
    VerifyUpload(JobId),
    /// With an `error`, the upload is rolled back.
    EndUpload {
        job: JobId,
        error: Option<ApiError>,
    },
    StartSnapshot(SnapshotJob),
    CaptureSnapshot {
        job: JobId,
        server: ServerId,
        capture: Capture,
    },
    TakeOverSnapshot {
        job: JobId,
        server: ServerId,
    },
    EndSnapshot {
        job: JobId,
        server: ServerId,
        error: Option<ApiError>,
    },
}

impl JobStep {
    pub fn job(&self) -> JobId {
        match self {
            Self::StartUpload(UploadJob { id, .. }) | Self::StartSnapshot(SnapshotJob { id, .. }) => *id,
            Self::VerifyUpload(job)
            | Self::EndUpload { job, .. }
            | Self::CaptureSnapshot { job, .. }
            | Self::TakeOverSnapshot { job, .. }
            | Self::EndSnapshot { job, .. } => *job,
        }
    }

    pub(crate) fn into_event(self) -> OperatorChange {
        match self {
            Self::StartUpload(upload) => OperatorChange::UploadStarted { upload },
            Self::VerifyUpload(job) => OperatorChange::UploadVerified { job },
            Self::EndUpload { job, error } => OperatorChange::UploadEnded { job, error },
            Self::StartSnapshot(snapshot) => OperatorChange::SnapshotStarted { snapshot },
            Self::CaptureSnapshot { job, server, capture } => {
                OperatorChange::SnapshotCaptured { job, server, capture }
            }
            Self::TakeOverSnapshot { job, server } => OperatorChange::SnapshotTakenOver { job, server },
            Self::EndSnapshot { job, server, error } => OperatorChange::SnapshotEnded { job, server, error },
        }
    }
}

impl Jobs {
    pub fn is_empty(&self) -> bool {
        self.uploads.is_empty() && self.snapshots.is_empty()
    }

    pub fn has(&self, job: JobId) -> bool {
        self.uploads.contains_key(&job) || self.snapshots.contains_key(&job)
    }

    /// The template of this key has been saved or deleted.
    pub(crate) fn supersede(self: &mut Arc<Self>, key: &TemplateKey) {
        if self.snapshots.values().any(|snapshot| snapshot.saves(key)) {
            for snapshot in Arc::make_mut(self).snapshots.values_mut() {
                snapshot.is_superseded |= snapshot.saves(key);
            }
        }
    }

    /// False for a repeat, which changes nothing. A step that comes too late is a conflict.
    pub fn check(&self, step: &JobStep) -> Result<bool, ApiError> {
        let id = step.job();
        let phase = self.uploads.get(&id).map(|upload| upload.phase);
        let too_late = |why: &str| ApiError::conflict(format!("job {id} {why}"));
        let snapshot_of = |server: &ServerId| {
            let own = self.snapshots.get(&id).filter(|snapshot| snapshot.job.server == *server);
            own.ok_or_else(|| too_late("has ended, or another server has taken it over"))
        };
        match step {
            JobStep::StartUpload(_) | JobStep::StartSnapshot(_) if self.has(id) => Ok(false),
            JobStep::StartUpload(_) if self.uploads.len() >= MAX_UPLOADS => {
                Err(ApiError::overloaded(format!("{MAX_UPLOADS} uploads are under way: try again later")))
            }
            JobStep::StartUpload(_) => Ok(true),
            JobStep::VerifyUpload(_) => phase
                .map(|phase| phase == UploadPhase::Storing)
                .ok_or_else(|| too_late("has been rolled back")),
            JobStep::EndUpload { error, .. } => match (phase, error) {
                (None, _) => Ok(false),
                (Some(UploadPhase::Storing), Some(_)) | (Some(UploadPhase::Verified), None) => Ok(true),
                (Some(UploadPhase::Storing), None) => Err(too_late("is not verified")),
                (Some(UploadPhase::Verified), Some(_)) => Err(too_late("is verified, and will be finished")),
            },
            JobStep::StartSnapshot(new) => {
                let own = self.snapshots.values().filter(|other| other.job.tenant == new.tenant).count();
                if own + self.snapshots.len() >= MAX_SNAPSHOTS {
                    return Err(ApiError::overloaded(format!(
                        "tenant {} has {own} snapshots and forks under way: try again later",
                        new.tenant
                    )));
                }
                Ok(true)
            }
            JobStep::CaptureSnapshot { server, capture, .. } => {
                let snapshot = snapshot_of(server)?;
                if capture
                    .template
                    .checkpoint
                    .as_ref()
                    .is_some_and(|checkpoint| !snapshot.may_capture(checkpoint))
                {
                    return Err(too_late("has captured a checkpoint that is not its own"));
                }
                Ok(snapshot.capture.as_ref() != Some(capture))
            }
            JobStep::TakeOverSnapshot { .. } => {
                self.snapshots.get(&id).map(|_| true).ok_or_else(|| too_late("has ended"))
            }
            JobStep::EndSnapshot { server, error, .. } => {
                let snapshot = snapshot_of(server)?;
                // A job that was taken over has lost its caller, who may have tried again and gone on.
                if error.is_none() && snapshot.is_superseded && snapshot.takeovers > 0 {
                    return Err(too_late("would undo a later change of its template"));
                }
                Ok(true)
            }
        }
    }

    pub fn apply(&mut self, step: JobStep) {
        match step {
            JobStep::StartUpload(job) => {
                self.uploads.insert(job.id, UploadRecord { job, phase: UploadPhase::Storing });
            }
            JobStep::VerifyUpload(job) => {
                self.uploads.entry(job).and_modify(|upload| upload.phase = UploadPhase::Verified);
            }
            JobStep::EndUpload { job, .. } => drop(self.uploads.remove(&job)),
            JobStep::StartSnapshot(job) => {
                self.snapshots.insert(
                    job.id,
                    SnapshotRecord { job, capture: None, takeovers: 0, is_superseded: false },
                );
            }
            JobStep::CaptureSnapshot { job, capture, .. } => {
                self.snapshots.entry(job).and_modify(|snapshot| snapshot.capture = Some(capture));
            }
            JobStep::TakeOverSnapshot { job, server } => {
                self.snapshots.entry(job).and_modify(|snapshot| {
                    snapshot.job.server = server;
                    snapshot.takeovers = snapshot.takeovers.saturating_add(1);
                });
            }
            JobStep::EndSnapshot { job, .. } => drop(self.snapshots.remove(&job)),
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Digest, ErrorCode, SandboxUid};

    use super::*;

    const JOB: JobId = JobId::new(1);

    fn upload(id: u64) -> JobStep {
        JobStep::StartUpload(UploadJob {
            id: JobId::new(id),
            server: "a".parse().unwrap(),
            blob: Digest::default(),
            bytes: 1,
            tenant: None,
            bucket: None,
            awaits_template: false,
        })
    }

    fn snapshot(id: u64, tenant: &str) -> JobStep {
        JobStep::StartSnapshot(SnapshotJob {
            id: JobId::new(id),
            server: "a".parse().unwrap(),
            tenant: tenant.parse().unwrap(),
            sandbox: "s".parse().unwrap(),
            uid: SandboxUid::new(1),
            base: None,
            checkpoint: None,
            memory: None,
            purpose: SnapshotPurpose::Template { name: "t".parse().unwrap() },
            asked_by: None,
            is_admin: false,
        })
    }

    fn take(jobs: &mut Jobs, step: JobStep) -> Result<bool, ErrorCode> {
        let is_new = jobs.check(&step).map_err(|error| error.code)?;
        if is_new {
            jobs.apply(step);
        }
        Ok(is_new)
    }

    #[test]
    fn an_upload_is_either_verified_or_rolled_back_and_never_both() {
        let roll_back = || JobStep::EndUpload { job: JOB, error: Some(ApiError::invalid("it broke off")) };
        let finish = || JobStep::EndUpload { job: JOB, error: None };
        let verify = || JobStep::VerifyUpload(JOB);
        let mut jobs = Jobs::default();
        let outcomes =
            [upload(1), upload(1), finish(), roll_back(), verify()].map(|step| take(&mut jobs, step));
        assert_eq!(
            outcomes,
            [Ok(true), Ok(false), Err(ErrorCode::Conflict), Ok(true), Err(ErrorCode::Conflict)]
        );
        let outcomes =
            [upload(1), verify(), verify(), roll_back(), finish()].map(|step| take(&mut jobs, step));
        assert_eq!(outcomes, [Ok(true), Ok(true), Ok(false), Err(ErrorCode::Conflict), Ok(true)]);
        assert!(jobs.is_empty());
    }

    #[test]
    fn a_server_takes_no_step_of_a_snapshot_that_another_has_taken_over() {
        let end =
            |server: &str| JobStep::EndSnapshot { job: JOB, server: server.parse().unwrap(), error: None };
        let take_over = || JobStep::TakeOverSnapshot { job: JOB, server: "b".parse().unwrap() };
        let mut jobs = Jobs::default();
        let outcomes = [snapshot(1, "t"), take_over(), end("a"), end("b"), take_over()]
            .map(|step| take(&mut jobs, step));
        assert_eq!(
            outcomes,
            [Ok(true), Ok(true), Err(ErrorCode::Conflict), Ok(true), Err(ErrorCode::Conflict)]
        );
    }

    #[test]
    fn jobs_are_bounded_and_one_tenant_leaves_room_for_another() {
        let mut jobs = Jobs::default();
        assert_eq!((0..100).filter(|&id| take(&mut jobs, upload(id)).is_ok()).count(), MAX_UPLOADS);
        let taken = (100..).take_while(|&id| take(&mut jobs, snapshot(id, "greedy")).is_ok()).count();
        assert_eq!(taken, MAX_SNAPSHOTS / 2);
        assert_eq!(take(&mut jobs, snapshot(99, "other")), Ok(true));
    }
}
