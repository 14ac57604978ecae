//! Claiming, reading, renewing and releasing sandboxes.

use std::future::ready;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use sandfleet_bus::internal::{DEFAULT_CLAIM_TIMEOUT, DEFAULT_RENEW_TIMEOUT};
use sandfleet_events::agent::LEASE_GRACE;
use sandfleet_events::{
    ApiError, Claim, ErrorCode, Fields, LeaseRequest, Page, Reason, ReleasedCount, RequestId, Sandbox,
    SandboxKey, SandboxState, TenantId, ValidClaim,
};
use sandfleet_model::{Caller, LeaseChange, SandboxFilter, SandboxRecord};
use sandfleet_telemetry::mark_failed;
use tokio::time::sleep;
use tracing::Span;
use tracing::field::{Empty, display};

use crate::data_plane::FROZEN;
use crate::errors::try_again;
use crate::metrics::ACTIVITY;
use crate::state::{Api, Freshness};

const MAX_TIMEOUT: Duration = Duration::from_hours(1);
const RELEASES_AT_ONCE: usize = 1024;

/// How far a committed request got while its caller waited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    /// The request had been made before.
    Repeated,
    UnderWay,
}

/// What becomes of a claim for which no worker has room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfFull {
    Wait,
    /// The claim is refused as `spilled`, so that another region can be asked.
    Spill,
}

pub(super) fn checked_timeout(timeout: Option<Duration>, default: Duration) -> Result<Duration, ApiError> {
    Some(timeout.unwrap_or(default))
        .filter(|&timeout| timeout <= MAX_TIMEOUT)
        .ok_or_else(|| ApiError::invalid("timeout: is too long: use at most 1h"))
}

/// No event marks the freeze, since an agent does it alone. A stale view may only have missed the renewal.
fn note_if_frozen(sandbox: &mut Sandbox, freshness: Freshness) {
    let status = &mut sandbox.status;
    let is_late = status
        .deadline
        .zip(crate::clock::known())
        .is_some_and(|(deadline, now)| deadline + LEASE_GRACE < now);
    if is_late && status.state == SandboxState::Running && freshness == Freshness::Fresh {
        status.message = Some(format!("it {FROZEN}"));
    }
}

impl Api {
    pub async fn claim(
        &self,
        caller: &Caller,
        tenant: TenantId,
        claim: Claim,
        if_full: IfFull,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let wait = claim.wait.unwrap_or_default();
        let began = Instant::now();
        let span = tracing::info_span!(
            "claim",
            %tenant,
            request_id = claim.request_id.as_ref().map(RequestId::as_str),
            sandbox = Empty,
            uid = Empty,
        );
        let answer = self.claim_and_wait(caller, tenant, claim, if_full, &span).await;
        if let Err(error) = &answer {
            mark_failed(&span, error.code);
        }
        ACTIVITY.note_claim(wait, answer.as_ref().err(), began.elapsed());
        answer
    }

    async fn claim_and_wait(
        &self,
        caller: &Caller,
        tenant: TenantId,
        claim: Claim,
        if_full: IfFull,
        span: &Span,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let wait = claim.wait.unwrap_or_default();
        let mut timeout = checked_timeout(claim.timeout, DEFAULT_CLAIM_TIMEOUT)?;
        let mut claim = ValidClaim { spills: if_full == IfFull::Spill, ..claim.validate()? };
        let mut _pulled = None;
        if claim.spec.image.is_some() {
            let began = Instant::now();
            _pulled = Box::pin(self.pin_image(caller, &tenant, &mut claim, timeout)).await?;
            timeout = timeout.saturating_sub(began.elapsed());
        }
        let room = self.admit_claim(&tenant, &claim).await?;
        let traced = self.claim_traces.begin(span);
        let receipt = self.fleet(caller).await?.claim(tenant, claim).await?;
        if let Some(traced) = traced {
            traced.accept(receipt.uid);
            span.record("sandbox", receipt.key.id.as_str());
            span.record("uid", display(receipt.uid));
        }
        drop(room);
        let sandbox =
            self.view.wait_for(&receipt, sleep(timeout), |sandbox| wait.is_met_by(sandbox.state())).await?;
        if let Some(ending) = sandbox.ending().filter(|ending| ending.reason == Reason::NoCapacity) {
            let why = ending.message.as_deref().unwrap_or_default();
            let message =
                format!("sandbox {} was not placed: {why}. Add a worker, or claim it again", receipt.key);
            return Err(ApiError::new(ErrorCode::NoCapacity, message));
        }
        let progress = match (receipt.is_new, wait.is_met_by(sandbox.state())) {
            (false, _) => Progress::Repeated,
            (true, true) => Progress::Done,
            (true, false) => Progress::UnderWay,
        };
        Ok((progress, sandbox.show()))
    }

    /// A renewal is done once the worker has confirmed it, because only then is it certain to be honoured.
    pub async fn renew(
        &self,
        caller: &Caller,
        key: SandboxKey,
        lease: LeaseRequest,
        timeout: Option<Duration>,
    ) -> Result<(Progress, Sandbox), ApiError> {
        let timeout = checked_timeout(timeout, DEFAULT_RENEW_TIMEOUT)?;
        let receipt = self.fleet(caller).await?.change_lease(key, LeaseChange::Renew(lease)).await?;
        let is_confirmed = |sandbox: &SandboxRecord| sandbox.has_confirmed(&receipt);
        let sandbox = self
            .view
            .wait_for(&receipt, sleep(timeout), |sandbox| is_confirmed(sandbox) || sandbox.ending().is_some())
            .await?;
        if let Some(refusal) = sandbox.refusal_if_over() {
            return Err(refusal);
        }
        Ok((if is_confirmed(&sandbox) { Progress::Done } else { Progress::UnderWay }, sandbox.show()))
    }

    pub async fn release(&self, caller: &Caller, key: SandboxKey) -> Result<Sandbox, ApiError> {
        let receipt = self.fleet(caller).await?.release(key).await?;
        Ok(self.view.wait_for(&receipt, ready(()), |_| true).await?.show())
    }

    /// A call that fails part of the way is safe to repeat.
    pub async fn release_all(
        &self,
        caller: &Caller,
        filter: SandboxFilter,
    ) -> Result<ReleasedCount, ApiError> {
        let fleet = self.fleet(caller).await?;
        let keys = self.scan(Freshness::Fresh, move |view| view.live_keys(&filter)).await?;
        let releases = futures::stream::iter(keys).map(move |key| {
            let fleet = fleet.clone();
            async move {
                match fleet.release(key).await {
                    Err(error) if error.code == ErrorCode::NotFound => Ok(0),
                    outcome => outcome.map(|receipt| u64::from(receipt.is_new)),
                }
            }
        });
        let counting =
            releases.buffer_unordered(RELEASES_AT_ONCE).try_fold(0, async |sum, one| Ok(sum + one));
        // A task of its own, so that a caller who hangs up does not leave half of them.
        let released = tokio::spawn(counting).await.map_err(try_again)??;
        Ok(Fields::<ReleasedCount> { released }.into())
    }

    pub async fn sandbox(&self, key: &SandboxKey, freshness: Freshness) -> Result<Sandbox, ApiError> {
        let mut sandbox = self.read(freshness).await?.sandbox(key)?.show();
        note_if_frozen(&mut sandbox, freshness);
        Ok(sandbox)
    }

    pub async fn sandboxes(
        &self,
        filter: SandboxFilter,
        freshness: Freshness,
    ) -> Result<Page<Sandbox>, ApiError> {
        let mut page = self.scan(freshness, move |view| view.list_sandboxes(&filter)).await??;
        page.items.iter_mut().for_each(|sandbox| note_if_frozen(sandbox, freshness));
        Ok(page)
    }
}
