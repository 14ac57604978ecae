//! The leader sees to each job that its server no longer works on. It goes by the log alone.
//!
//! An upload's bytes came from a caller of that server, so it is finished if they have been verified, and otherwise
//! rolled back. A snapshot's files are still with the agent, so the leader takes it over.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, JobId, ServerId};
use sandfleet_model::{JobStep, SnapshotRecord, UploadPhase, UploadRecord};
use tokio::time::{Instant, sleep};

use crate::state::{Api, STANDBY_TIMEOUT};

const SUPERVISE_INTERVAL: Duration = Duration::from_millis(250);
/// A job that every server fails at must not go round for ever.
const MAX_TAKEOVERS: u32 = 3;

/// When each job's server was last known to work on it, or else when this term first saw the job.
#[derive(Default)]
struct LastSeen(HashMap<JobId, Instant>);

impl LastSeen {
    fn is_orphan(&mut self, api: &Api, job: JobId, server: &ServerId) -> bool {
        let memory = api.blobs.memory();
        if *server == api.server {
            return !memory.running.contains(&job);
        }
        let seen_at = self.0.entry(job).or_insert_with(Instant::now);
        if let Some(standby) = memory.standbys.get(server).filter(|standby| standby.running.contains(&job)) {
            *seen_at = standby.heard_at.max(*seen_at);
        }
        seen_at.elapsed() > STANDBY_TIMEOUT
    }
}

pub(super) async fn supervise(api: &Arc<Api>) -> Infallible {
    let mut last_seen = LastSeen::default();
    loop {
        let jobs = api.jobs();
        last_seen.0.retain(|&job, _| jobs.has(job));
        api.blobs.memory().standbys.retain(|_, standby| standby.heard_at.elapsed() < STANDBY_TIMEOUT);
        for upload in jobs.uploads.values() {
            if last_seen.is_orphan(api, upload.job.id, &upload.job.server)
                && let Err(error) = settle_upload(api, upload).await
            {
                tracing::debug!(job = %upload.job.id, "could not settle an upload: {error}");
            }
        }
        for snapshot in jobs.snapshots.values() {
            if last_seen.is_orphan(api, snapshot.job.id, &snapshot.job.server)
                && let Err(error) = take_over(api, snapshot.clone()).await
            {
                tracing::debug!(job = %snapshot.job.id, "could not take a snapshot over: {error}");
            }
        }
        drop(jobs);
        sleep(SUPERVISE_INTERVAL).await;
    }
}

async fn settle_upload(api: &Arc<Api>, UploadRecord { job, phase }: &UploadRecord) -> Result<(), ApiError> {
    match phase {
        UploadPhase::Verified => api.finish_upload(job).await,
        UploadPhase::Storing => {
            let error = ApiError::unavailable(format!("server {} has stopped working on it", job.server));
            api.roll_back_upload(job, error).await
        }
    }
}

async fn take_over(
    api: &Arc<Api>,
    SnapshotRecord { mut job, takeovers, .. }: SnapshotRecord,
) -> Result<(), ApiError> {
    if let sandfleet_events::SnapshotPurpose::Build { build } = job.purpose {
        let error = Some(ApiError::unavailable(format!("build {build} has given it up")));
        return api.advance(JobStep::EndSnapshot { job: job.id, server: job.server, error }).await;
    }
    if takeovers >= MAX_TAKEOVERS {
        let error = ApiError::unavailable(format!("it was taken over {takeovers} times, and never finished"));
        return api
            .advance(JobStep::EndSnapshot { job: job.id, server: job.server, error: Some(error) })
            .await;
    }
    let running = api.blobs.run(job.id);
    api.advance(JobStep::TakeOverSnapshot { job: job.id, server: api.server.clone() }).await?;
    tracing::info!(job = %job.id, sandbox = %job.sandbox, "taking a snapshot over from server {}", job.server);
    job.server = api.server.clone();
    // The earlier server could log a capture until the takeover.
    let capture = api.jobs().snapshots.get(&job.id).and_then(|record| record.capture.clone());
    let api = Arc::clone(api);
    tokio::spawn(async move {
        if let Err(error) = api.run_snapshot(&job, capture).await {
            tracing::warn!(job = %job.id, sandbox = %job.sandbox, "a snapshot has failed: {error}");
        }
        drop(running);
    });
    Ok(())
}
