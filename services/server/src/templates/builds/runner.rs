//! Runs one attempt at a build, from its record to its end, and leaves no sandbox whatever stops it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sandfleet_events::{
    ApiError, BuildFailure, BuildId, BuildLogKind, LeaseRequest, Reason, SandboxKey, SandboxQuery, Template,
    TenantId,
};
use sandfleet_model::{BuildCommand, BuildEnd, Caller, LeaseChange, SandboxFilter};
use tokio::time::sleep;

use super::fault::Fault;
use super::finish::Finished;
use super::run::{Run, labels_of};
use super::sandbox::LEASE;
use super::stages::Builder;
use crate::state::{Api, Freshness};

/// A build that every attempt fails at must not go round for ever.
const MAX_RESUMES: u32 = 3;
const RENEW_INTERVAL: Duration = Duration::from_secs(15);
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// If the build is still `building` afterwards, it needs another attempt.
pub(super) async fn attempt(
    api: Arc<Api>,
    tenant: TenantId,
    id: BuildId,
    is_resumed: bool,
) -> Result<(), ApiError> {
    if is_resumed {
        api.control_builds(&Caller::default(), BuildCommand::Resume { tenant: tenant.clone(), build: id })
            .await?;
    }
    let record = api.view.builds().get(&tenant, id)?.clone();
    let Some(run) = Run::new(api, record) else { return Ok(()) };
    if is_resumed {
        run.take_over().await?;
    }
    let outcome = run.until_stopped().await;
    let is_worker_gone = run.has_lost_a_sandbox();
    run.release_all().await;
    let fault = match outcome {
        Ok(finished) => match run.save(finished).await {
            Ok(()) => return Ok(()),
            Err(error) => Fault::from(error),
        },
        Err(fault) => fault,
    };
    if (fault.is_transient || is_worker_gone) && run.attempt < MAX_RESUMES {
        run.log.say(&format!("The step was broken off: {}", fault.message));
        return run.log.flush(&run.api).await;
    }
    let (step, label) = run.log.place();
    let failure = fault.at(step, label);
    run.log.write(BuildLogKind::Error, &failure.to_string());
    run.end(&Caller::default(), Err(failure)).await
}

impl Run {
    async fn take_over(&self) -> Result<(), ApiError> {
        let mut query = SandboxQuery::default();
        query.labels = labels_of(self.build.id);
        let filter = SandboxFilter { tenant: Some(self.tenant().clone()), query };
        let left = self.api.scan(Freshness::Stale, move |view| view.live_keys(&filter)).await?;
        self.taken().sandboxes = left;
        self.release_all().await;
        self.log.skip_stored(&self.api).await?;
        self.log.say("The build goes on from its last finished step");
        Ok(())
    }

    async fn until_stopped(&self) -> Result<Finished, Fault> {
        if self.attempt > MAX_RESUMES {
            return Err(Fault::new(format!("it was broken off {} times: build it again", self.attempt)));
        }
        let building = Box::pin(async {
            let mut builder = Builder::new(self)?;
            let stage = builder.build_stages().await?;
            builder.finish(stage).await
        });
        let limit = self.job.plan.timeout();
        let left =
            self.build.started_at.map_or(limit, |started_at| (started_at + limit).since(crate::clock::now()));
        tokio::select! {
            biased;
            () = self.until_cancelled() => Err(Fault::new("it was cancelled")),
            () = sleep(left) => Err(Fault::new(format!(
                "the build has timed out after {}: see why the step hangs, or raise timeout_seconds",
                humantime::format_duration(limit)
            ))),
            outcome = building => outcome,
            never = self.log.keep_flushing(&self.api) => match never {},
            never = self.keep_renewing() => match never {},
        }
    }

    async fn until_cancelled(&self) {
        while self
            .api
            .view
            .builds()
            .get(self.tenant(), self.build.id)
            .is_ok_and(|record| !record.is_cancelled)
        {
            sleep(CANCEL_POLL_INTERVAL).await;
        }
    }

    fn sandboxes(&self) -> Vec<SandboxKey> {
        self.taken().sandboxes.clone()
    }

    /// Once the build's token is revoked, its step runs to the end of its lease and no further.
    async fn keep_renewing(&self) -> Infallible {
        loop {
            sleep(RENEW_INTERVAL).await;
            let Ok(fleet) = self.api.fleet(&self.caller).await else { continue };
            for key in self.sandboxes() {
                let _ = fleet.change_lease(key, LeaseChange::Renew(LeaseRequest::For(LEASE))).await;
            }
        }
    }

    fn has_lost_a_sandbox(&self) -> bool {
        let reason_of = |key: &SandboxKey| Some(self.api.view.sandbox(key).ok()?.ending()?.reason);
        self.sandboxes().iter().filter_map(reason_of).any(|reason| {
            use Reason::{Drained, Preempted, WorkerDeleted, WorkerLost, WorkerRestarted};
            matches!(reason, Drained | Preempted | WorkerDeleted | WorkerLost | WorkerRestarted)
        })
    }

    async fn release_all(&self) {
        let keys = self.sandboxes();
        join_all(keys.iter().map(|key| self.release(key)).collect::<Vec<_>>()).await;
    }

    async fn save(&self, Finished { templates, capture }: Finished) -> Result<(), ApiError> {
        self.end(&self.caller, Ok(templates)).await?;
        if let Some(capture) = capture {
            self.api.close_capture(capture).await;
        }
        Ok(())
    }

    async fn end(
        &self,
        caller: &Caller,
        outcome: Result<Vec<Template>, BuildFailure>,
    ) -> Result<(), ApiError> {
        // A full store must not keep a build from ending.
        if let Err(error) = self.log.flush(&self.api).await {
            tracing::warn!("the end of a build's log is lost: {error}");
        }
        let mut totals = self.taken().totals;
        totals.log_bytes = self.log.bytes();
        let end = BuildEnd { outcome, totals, used: self.taken().used_keys.clone() };
        let command = BuildCommand::End { tenant: self.tenant().clone(), build: self.build.id, end };
        let _alone = self.api.blobs.editing.lock().await;
        self.api.control_builds(caller, command).await
    }
}
