//! Snapshots and forks: copies of a sandbox's files.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sandfleet_bus::internal::DEFAULT_CLAIM_TIMEOUT;
use sandfleet_events::{
    ApiError, ErrorCode, Fork, JobId, Sandbox, SandboxKey, SnapshotJob, SnapshotPurpose, Template,
    TemplateId, Uid, Wait,
};
use sandfleet_model::{Caller, SandboxRecord};
use tokio::time::sleep;

use super::sandboxes::checked_timeout;
use crate::state::{Api, Freshness};
use crate::templates::claim_like;

impl Api {
    fn snapshot_job(&self, caller: &Caller, source: &SandboxRecord, purpose: SnapshotPurpose) -> SnapshotJob {
        SnapshotJob {
            id: JobId::new(rand::random()),
            server: self.server.clone(),
            tenant: source.key.tenant.clone(),
            sandbox: source.key.id.clone(),
            uid: source.uid,
            base: source.spec().pin.as_ref().filter(|pin| !pin.is_on_host).map(|pin| pin.image),
            checkpoint: None,
            memory: None,
            purpose,
            asked_by: caller.token.clone(),
            is_admin: caller.is_admin,
        }
    }

    /// The snapshot replaces the tenant's template of that name.
    pub async fn snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        key: &SandboxKey,
        name: Option<TemplateId>,
    ) -> Result<Template, ApiError> {
        let source = self.data_plane.once_started(key).await?;
        let name = name.unwrap_or_else(|| Uid(rand::random()).into());
        let job = self.snapshot_job(caller, &source, SnapshotPurpose::Template { name });
        Ok(self.take_snapshot(job).await?.template)
    }

    /// The copies pin the files themselves, so there is no template to clear away.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        key: &SandboxKey,
        fork: Fork,
        timeout: Option<Duration>,
    ) -> Result<Vec<Result<Sandbox, ApiError>>, ApiError> {
        let timeout = checked_timeout(timeout, DEFAULT_CLAIM_TIMEOUT)?;
        let purpose = SnapshotPurpose::Fork {
            count: fork.checked_count()?,
            ttl_seconds: fork.ttl_seconds,
            id: fork.id,
        };
        let source = self.read(Freshness::Fresh).await?.sandbox(key)?;
        let job = self.snapshot_job(caller, &source, purpose);
        let copies = job.copies()?;
        let taken =
            ApiError::new(ErrorCode::AlreadyExists, "id: names a sandbox that is no copy: use another");
        let mut refusals = vec![Some(taken.clone()); copies.len()];
        // A repeat finds its copies, and needs no source that lives.
        if copies.iter().any(|copy| !self.view.sandbox(copy).is_ok_and(|copy| copy.holds_its_id())) {
            self.data_plane.once_started(key).await?;
            refusals = self.take_snapshot(job).await?.refusals;
            self.read(Freshness::Fresh).await?;
        }
        let mut waits = Vec::new();
        for (copy, refusal) in copies.iter().zip(refusals) {
            let copy = match (self.view.sandbox(copy), refusal) {
                (copy, None) => copy,
                (Ok(copy), Some(_)) if copy.holds_its_id() => {
                    could_be_copy(&copy, &source).then_some(copy).ok_or_else(|| taken.clone())
                }
                (_, Some(refusal)) => Err(refusal),
            };
            waits.push(self.once_running(copy, timeout));
        }
        Ok(join_all(waits).await)
    }

    /// Or as the copy stands after `timeout`.
    async fn once_running(
        &self,
        copy: Result<Arc<SandboxRecord>, ApiError>,
        timeout: Duration,
    ) -> Result<Sandbox, ApiError> {
        let is_done = |copy: &SandboxRecord| Wait::Running.is_met_by(copy.state());
        Ok(self.view.wait_for(&copy?.receipt(false), sleep(timeout), is_done).await?.show())
    }
}

fn could_be_copy(copy: &SandboxRecord, source: &SandboxRecord) -> bool {
    let claim = |sandbox: &SandboxRecord| claim_like(sandbox.spec(), sandbox.spec().env.clone(), Some(0));
    let pins = [copy, source].map(|sandbox| &sandbox.spec().pin);
    pins[0].is_some() && pins[0] != pins[1] && claim(copy) == claim(source)
}
