//! Snapshots and forks: copies of a sandbox's files, and perhaps of its memory.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sandfleet_bus::internal::{DEFAULT_CLAIM_TIMEOUT, DEFAULT_SAVE_TIMEOUT};
use sandfleet_events::{
    ApiError, Checkpoint, ErrorCode, Fork, JobId, NewSnapshot, Sandbox, SandboxKey, Saved, SnapshotJob,
    SnapshotPurpose, Template, Uid, Wait,
};
use sandfleet_model::{Caller, SandboxRecord};
use tokio::time::sleep;

use super::sandboxes::checked_timeout;
use crate::data_plane::END_TIMEOUT;
use crate::errors::lacks_key;
use crate::state::{Api, Freshness};
use crate::templates::{Taken, claim_like};

/// A source may be saved, hibernate or move while its job begins, and the next job then starts from that.
const MAX_JOBS: usize = 3;

impl Api {
    /// For the source's files, as a layer that its agent packs.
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

    /// Makes the job one of a checkpoint, if memory is wanted or no agent has the source.
    fn use_checkpoint(
        &self,
        job: &mut SnapshotJob,
        source: &SandboxRecord,
        memory: bool,
    ) -> Result<(), ApiError> {
        let refuse = |why: &str| {
            let key = &source.key;
            Err(ApiError::conflict(format!("memory: sandbox {key} {why}: copy it without its memory")))
        };
        match source.checkpoint() {
            Some(saved) if memory && saved.memory.is_some() => job.checkpoint = Some(Arc::clone(saved)),
            Some(_) if memory && source.is_hibernated() => return refuse("has kept only its files"),
            Some(saved) if source.is_hibernated() => {
                job.checkpoint = Some(Arc::new(Checkpoint { memory: None, ..Checkpoint::clone(saved) }));
            }
            _ if !memory => return Ok(()),
            _ if source.saves().is_some_and(|saves| saves.keeps != Saved::Memory) => {
                return refuse("has a driver that cannot save memory, as runsc and runc with CRIU can");
            }
            _ if self.view.revision() < 2 => return refuse("is in a region whose upgrade is not finished"),
            _ => {
                let base = source.last_checkpoint();
                let key = self.keys().key_source(base.map(Arc::as_ref), Uid(rand::random()));
                job.memory = Some(key.ok_or_else(lacks_key)?);
                job.checkpoint = base.filter(|base| Some(base.key) == key).cloned();
            }
        }
        job.base = source.spec().pin.as_ref().map(|pin| pin.image);
        Ok(())
    }

    /// `plain` is a job for the source's files. Gives the job that has been run in its place.
    async fn copy(
        self: &Arc<Self>,
        plain: SnapshotJob,
        memory: bool,
    ) -> Result<(SnapshotJob, Taken), ApiError> {
        let mut jobs_left = MAX_JOBS;
        loop {
            let has_arrived = |source: &SandboxRecord| !source.is_moving();
            let source = self.data_plane.once_started(&plain.source()).await?.receipt(false);
            let source = self.view.wait_for(&source, sleep(DEFAULT_SAVE_TIMEOUT), has_arrived).await?;
            let mut job = SnapshotJob { id: JobId::new(rand::random()), ..plain.clone() };
            self.use_checkpoint(&mut job, &source, memory)?;
            let error = match self.take_snapshot(job.clone()).await {
                Ok(taken) => return Ok((job, taken)),
                Err(error) => error,
            };
            jobs_left -= 1;
            let may_be_overtaken = matches!(
                error.code,
                ErrorCode::SandboxUnreachable | ErrorCode::NotFound | ErrorCode::Conflict
            );
            if jobs_left == 0 || !may_be_overtaken || !self.has_changed(&source).await {
                return Err(error);
            }
            // A leader that has taken the job over goes on with it, and a second job would make more copies.
            if self.read(Freshness::Fresh).await?.jobs().has(job.id) {
                return Err(error);
            }
        }
    }

    /// Whether a live sandbox has another worker or another checkpoint by now.
    async fn has_changed(&self, earlier: &SandboxRecord) -> bool {
        let has_changed = |latest: &SandboxRecord| {
            latest.is_moving()
                || latest.worker() != earlier.worker()
                || latest.last_checkpoint() != earlier.last_checkpoint()
        };
        let latest = self.view.wait_for(&earlier.receipt(false), sleep(END_TIMEOUT), has_changed).await;
        latest.is_ok_and(|latest| latest.ending().is_none() && has_changed(&latest))
    }

    /// The snapshot replaces the tenant's template of that name.
    pub async fn snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        key: &SandboxKey,
        wanted: NewSnapshot,
    ) -> Result<Template, ApiError> {
        let source = self.data_plane.once_started(key).await?;
        let name = wanted.name.unwrap_or_else(|| Uid(rand::random()).into());
        let job = self.snapshot_job(caller, &source, SnapshotPurpose::Template { name });
        Ok(self.copy(job, wanted.memory == Some(true)).await?.1.template)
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
        let mut copies = job.copies()?;
        let taken =
            ApiError::new(ErrorCode::AlreadyExists, "id: names a sandbox that is no copy: use another");
        let mut refusals = vec![Some(taken.clone()); copies.len()];
        // A repeat finds its copies, and needs no source that lives.
        if copies.iter().any(|copy| !self.view.sandbox(copy).is_ok_and(|copy| copy.holds_its_id())) {
            let (job, outcome) = self.copy(job, fork.memory == Some(true)).await?;
            copies = job.copies()?;
            refusals = outcome.refusals;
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
    let has_own_layer = pins[0].is_some() && pins[0] != pins[1];
    // The log forgets what a sandbox has started from once it moves or ends.
    let may_be_of_checkpoint =
        copy.last_checkpoint().is_some() || copy.has_left_a_worker() || copy.ending().is_some();
    (has_own_layer || may_be_of_checkpoint) && claim(copy) == claim(source)
}
