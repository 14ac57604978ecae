//! The leader's record of jobs: the log, or its own memory while the log is at revision 1.

use std::sync::Arc;

use sandfleet_bus::internal::{Seal, Upload};
use sandfleet_events::{ApiError, Template, UploadJob};
use sandfleet_model::{Caller, Control, JOBS_REVISION, JobStep, Jobs};

use crate::state::Api;

impl Api {
    pub(super) fn jobs(&self) -> Arc<Jobs> {
        let mut jobs = self.view.jobs();
        let unlogged = self.blobs.memory().unlogged.clone();
        if !unlogged.is_empty() {
            let all = Arc::make_mut(&mut jobs);
            all.uploads.extend(unlogged.uploads);
            all.snapshots.extend(unlogged.snapshots);
        }
        jobs
    }

    pub(super) async fn advance(&self, step: JobStep) -> Result<(), ApiError> {
        self.advance_for(&Caller::default(), step, None).await
    }

    /// The step is taken only if the template `saves` can be saved with it.
    pub(super) async fn advance_for(
        &self,
        caller: &Caller,
        step: JobStep,
        saves: Option<Template>,
    ) -> Result<(), ApiError> {
        let fleet = self.fleet(caller).await?;
        let is_unlogged = self.blobs.memory().unlogged.has(step.job());
        if !is_unlogged && self.view.revision() >= JOBS_REVISION {
            return fleet.control(Control::AdvanceJob { step: Box::new(step), saves }).await;
        }
        if let Some(template) = saves {
            self.blobs.memory().unlogged.check(&step)?;
            fleet.control(Control::SaveTemplate(template)).await?;
        }
        let mut memory = self.blobs.memory();
        if memory.unlogged.check(&step)? {
            memory.unlogged.apply(step);
        }
        Ok(())
    }

    /// The seal that `job` is to end with, which also says where its pieces go.
    pub(super) fn seal_for(&self, job: &UploadJob) -> Result<Seal, ApiError> {
        let log = self
            .view
            .log_id()
            .ok_or_else(|| ApiError::no_leader("this server has not read the log: try again"))?;
        let seal = Seal::new(Upload { digest: job.blob, id: job.id.plain() }, job.bytes, job.tenant.clone());
        Ok(Seal { log: Some(log), bucket: job.bucket.clone(), ..seal })
    }
}
