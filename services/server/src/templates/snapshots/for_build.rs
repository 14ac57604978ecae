//! A snapshot of a build's sandbox. It saves no template: its job keeps what it has stored until the build names that.

use sandfleet_events::{ApiError, Image, JobId, SnapshotJob, Template};
use sandfleet_model::JobStep;

use super::with_layer;
use crate::state::{Api, Running};
use crate::templates::calls::Call;
use crate::templates::manifests::Manifest;

/// If this is dropped, the leader ends the job.
pub(in crate::templates) struct OpenCapture {
    pub image: Image,
    /// It has the image's digest, and the checkpoint.
    pub template: Template,
    job: JobId,
    _running: Running,
}

impl Api {
    pub(in crate::templates) async fn capture_for_build(
        &self,
        job: SnapshotJob,
    ) -> Result<OpenCapture, ApiError> {
        let running = self.blobs.run(job.id);
        self.ask_leader::<()>(&Call::StartSnapshot(job.clone())).await?;
        let base = self.base_of(&job).await?;
        let capture = match job.memory {
            Some(_) => self.capture_checkpoint(&job, &base).await?,
            None => self.capture_layer(&job, &base).await?,
        };
        let image = capture.layer.into_iter().fold(base, with_layer);
        self.store_manifest(Manifest::of(&image)?, Some(&job.tenant)).await?;
        Ok(OpenCapture { image, template: capture.template, job: job.id, _running: running })
    }

    pub(in crate::templates) async fn close_capture(&self, capture: OpenCapture) {
        // If this fails, the leader notices by itself.
        let _ = self
            .advance(JobStep::EndSnapshot { job: capture.job, server: self.server.clone(), error: None })
            .await;
    }
}
