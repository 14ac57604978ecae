//! The leader's part of each job. It moves no bytes, and asks nothing of S3 that a caller waits for.

use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use sandfleet_bus::internal::{Bus, BusError};
use sandfleet_events::{
    ApiError, Capture, Claim, Encoding, Env, ErrorCode, JobId, SandboxKey, ServerId, SnapshotJob, Template,
    UploadJob,
};
use sandfleet_model::{Caller, JobStep};
use serde::Serialize;
use tokio::time::Instant;

use super::calls::{Call, Finished};
use super::seals::{SEAL_ATTEMPTS, contended, template_deadline};
use crate::errors::try_again;
use crate::state::{Api, Freshness, STANDBY_TIMEOUT, Standby};

/// What the events of one snapshot take in the log.
const SNAPSHOT_EVENT_BYTES: usize = 8 << 10;

/// Only servers can publish to the subject, and each has a bounded number of jobs.
pub(super) async fn serve(api: Arc<Api>, bus: &Bus) -> Result<impl Future<Output = ()> + use<>, BusError> {
    let subscribing = bus.nats.subscribe(bus.subjects.jobs(&api.server)).await;
    let mut calls = subscribing.map_err(BusError::while_doing("listen for the steps of jobs"))?;
    let nats = bus.nats.clone();
    Ok(async move {
        while let Some(call) = calls.next().await {
            let Some(inbox) = call.reply else { continue };
            let api = Arc::clone(&api);
            let nats = nats.clone();
            tokio::spawn(async move {
                let answer =
                    api.answer_call(&call.payload).await.unwrap_or_else(|error| encode::<()>(Err(error)));
                let _ = nats.publish(inbox, answer.into()).await;
            });
        }
    })
}

fn encode<T: Serialize>(answer: Result<T, ApiError>) -> Vec<u8> {
    Encoding::MessagePack.encode(&answer)
}

fn caller_of(job: &SnapshotJob) -> Caller {
    Caller { token: job.asked_by.clone(), is_admin: job.is_admin }
}

impl Api {
    async fn answer_call(self: &Arc<Self>, call: &[u8]) -> Result<Vec<u8>, ApiError> {
        let call = Encoding::MessagePack.decode(call)?;
        self.fleet(&Caller::default()).await?;
        Ok(match call {
            Call::CheckIn { server, bucket, running } => {
                self.blobs
                    .memory()
                    .standbys
                    .insert(server, Standby { heard_at: Instant::now(), bucket, running });
                let warnings = self.blobs.warnings().into_iter().chain(self.store.archived.error());
                encode(Ok(warnings.collect::<Vec<_>>()))
            }
            Call::Hold(digests) => {
                let mut memory = self.blobs.memory();
                memory.unused_since.retain(|digest, _| !digests.contains(digest));
                memory.unsealed_since.retain(|upload, _| !digests.contains(&upload.digest));
                encode(Ok(()))
            }
            Call::Prefetches(worker) => encode(Ok(self.blobs.prefetches.images_of(&worker))),
            Call::HoldParts => {
                self.blobs.memory().parts_held_until = Some(Instant::now() + STANDBY_TIMEOUT);
                encode(Ok(()))
            }
            Call::Reserve { part, server, reservation } => {
                encode(self.reserve(part, server, reservation).await)
            }
            Call::StartUpload(job) => encode(self.start_upload(job).await),
            Call::FinishUpload(job) => encode(self.finish_upload(&job).await),
            Call::RollBackUpload { job, error } => encode(self.roll_back_upload(&job, error).await),
            Call::CacheUpload { asked_by, tenant, key, entry } => {
                let command = sandfleet_model::BuildCommand::Cache { tenant, key, entry };
                encode(self.control_builds(&Caller { token: asked_by, is_admin: false }, command).await)
            }
            Call::StartSnapshot(job) => encode(self.start_snapshot(job).await),
            Call::CaptureSnapshot { job, server, capture } => {
                encode(self.note_capture(job, server, *capture).await)
            }
            Call::FinishSnapshot { job, server, claim } => {
                encode(self.finish_snapshot(job, server, claim).await)
            }
            Call::FailSnapshot { job, server, error } => {
                encode(self.advance(JobStep::EndSnapshot { job, server, error: Some(error) }).await)
            }
        })
    }

    /// Returns once the view is whole, and this server is known to lead. A deposed leader finds out here.
    pub(super) async fn confirm_leading(&self) -> Result<(), ApiError> {
        self.read(Freshness::Fresh).await?;
        self.is_leader().then_some(()).ok_or_else(|| ApiError::no_leader("the leader has changed: try again"))
    }

    async fn start_upload(&self, job: UploadJob) -> Result<(), ApiError> {
        let mut catalog = self.blobs.catalog.lock().await;
        if !self.is_current(&catalog) {
            self.refresh_catalog(&mut catalog).await?;
        }
        self.check_room(&catalog, &job).await?;
        self.advance(JobStep::StartUpload(job)).await
    }

    /// The log has the upload as verified before it is sealed, so that no leader rolls back what another has sealed.
    pub(super) async fn finish_upload(&self, job: &UploadJob) -> Result<(), ApiError> {
        let _hold = self.blobs.hold(job.blob).await;
        let mut seal = self.seal_for(job)?;
        match self.advance(JobStep::VerifyUpload(job.id)).await {
            // An earlier call may have finished it, which the seal shows.
            Err(error) if error.code == ErrorCode::Conflict => {}
            outcome => outcome?,
        }
        let bus = &self.link()?.bulk;
        let mut catalog = self.blobs.catalog.lock().await;
        for _ in 0..SEAL_ATTEMPTS {
            let state = bus.seal_state(job.blob).await.map_err(try_again)?;
            if state.seal.as_ref().is_none_or(|present| present.upload != seal.upload) {
                self.confirm_leading().await?;
                if !self.jobs().has(job.id) {
                    return Err(ApiError::conflict(format!(
                        "the upload of blob {:.12} was rolled back",
                        job.blob
                    )));
                }
                let kept_until = state.seal.as_ref().and_then(|present| present.kept_until);
                seal.kept_until = kept_until.max(job.awaits_template.then(template_deadline));
                if !bus.write_seal(&state, &seal).await.map_err(try_again)? {
                    continue;
                }
            }
            catalog.seals.insert(job.blob, seal);
            // The lock is kept until the job has gone, so that the blob never counts twice.
            return self.advance(JobStep::EndUpload { job: job.id, error: None }).await;
        }
        Err(contended(job.blob))
    }

    pub(super) async fn roll_back_upload(
        self: &Arc<Self>,
        job: &UploadJob,
        error: ApiError,
    ) -> Result<(), ApiError> {
        self.advance(JobStep::EndUpload { job: job.id, error: Some(error) }).await?;
        let seal = self.seal_for(job)?;
        if self.seal_of(job.blob).await?.is_none_or(|present| present.upload != seal.upload) {
            let api = Arc::clone(self);
            // If this fails, the collector finds the pieces.
            tokio::spawn(async move { api.blobs.stores()?.of(&seal)?.delete(seal.upload).await });
        }
        Ok(())
    }

    /// Even a snapshot that fails logs its steps, so a tenant's must not take from the store's reserve.
    async fn start_snapshot(&self, job: SnapshotJob) -> Result<(), ApiError> {
        let _room = self.store.admit(SNAPSHOT_EVENT_BYTES).await?;
        self.advance_for(&caller_of(&job), JobStep::StartSnapshot(job), None).await
    }

    async fn note_capture(&self, job: JobId, server: ServerId, capture: Capture) -> Result<(), ApiError> {
        let mut holds = Vec::new();
        for digest in capture.layer.map(|layer| layer.digest).into_iter().chain([capture.template.image]) {
            holds.push(self.blobs.hold(digest).await);
        }
        self.advance(JobStep::CaptureSnapshot { job, server, capture }).await?;
        for hold in &holds {
            self.renew_seal(hold, |_| {}).await?;
        }
        Ok(())
    }

    async fn finish_snapshot(
        &self,
        job: JobId,
        server: ServerId,
        claim: Option<Box<Claim>>,
    ) -> Result<Finished, ApiError> {
        let record = self.jobs().snapshots.get(&job).filter(|record| record.job.server == server).cloned();
        let Some(record) = record else { return Ok(Finished::Gone) };
        let capture = record.capture.ok_or_else(|| ApiError::invalid(format!("job {job} has no capture")))?;
        let caller = caller_of(&record.job);
        let end = JobStep::EndSnapshot { job, server, error: None };
        let Some(claim) = claim else {
            let _alone = self.blobs.editing.lock().await;
            self.advance_for(&caller, end, Some(capture.template)).await?;
            return Ok(Finished::Now(Vec::new()));
        };
        let mut claims = Vec::new();
        for copy in record.job.copies()? {
            claims.push(self.claim_copy(&caller, copy, Claim::clone(&claim), &record.job, &capture.template));
        }
        let refusals = join_all(claims).await.into_iter().map(Result::err).collect();
        self.advance(end).await?;
        Ok(Finished::Now(refusals))
    }

    /// A repeat is the same claim, since it has the same id and pin.
    async fn claim_copy(
        &self,
        caller: &Caller,
        copy: SandboxKey,
        mut claim: Claim,
        job: &SnapshotJob,
        template: &Template,
    ) -> Result<(), ApiError> {
        claim.id = Some(copy.id);
        let mut claim = claim.validate()?;
        // A checkpoint lies over its source's own image, so the copies of a source with none have none.
        if template.checkpoint.is_none() || job.base.is_some() {
            claim.pin_to(template.pin());
        }
        if template.checkpoint.is_some() {
            claim.checkpoint.clone_from(&template.checkpoint);
            claim.env = Env::default();
        }
        let _room = self.admit_claim(&copy.tenant, &claim).await?;
        self.fleet(caller).await?.claim(copy.tenant, claim).await.map(drop)
    }
}
