//! To the SDKs a sandbox runs or was never made, so a claim is given up unless it starts soon, or a machine is on its
//! way for it.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use axum::http::Method;
use futures::future::join_all;
use sandfleet_events::{ApiError, ErrorCode, Renewal, Sandbox, SandboxState, Wait};
use sandfleet_guest_protocol::Empty;
use sandfleet_model::{SandboxRecord, View};
use serde::de::IgnoredAny;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::call::Call;

/// The query of a native claim. Most start within it, and the rest are followed here, whoever leads meanwhile.
pub(super) const BRIEFLY: &str = "timeout=1s";
/// How long a claim waits while no machine that could hold it is booting.
const ROOM_TIMEOUT: Duration = Duration::from_secs(15);
const BOOT_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A worker may have to fetch an image. Together with the above, it is within the 60 s that the SDKs wait.
const START_TIMEOUT: Duration = Duration::from_secs(40);
/// For a caller that has waited for a boot, after which a machine has no image at all.
const FIRST_START_TIMEOUT: Duration = Duration::from_mins(5);
const RENEWALS_PER_TTL: u32 = 3;

type Started = Vec<Result<Sandbox, ApiError>>;

/// Runs in a task of its own, so that a caller who hangs up leaves no claim behind either.
pub(super) async fn start_all(
    call: &Call,
    claiming: impl Future<Output = Result<Started, ApiError>> + Send + 'static,
) -> Result<Started, ApiError> {
    let call = call.clone();
    let (mut reply, answer) = oneshot::channel();
    tokio::spawn(async move {
        let claims = match claiming.await {
            Ok(claims) => claims,
            Err(refusal) => return drop(reply.send(Err(refusal))),
        };
        let starts = claims.iter().map(|claim| async { once_started(&call, claim.clone()?).await });
        let is_staggered = claims.len() > 1 && claims.iter().flatten().any(|it| it.status.worker.is_none());
        let starting = async {
            let started = tokio::select! {
                started = join_all(starts) => started,
                never = keep_alive(&call, &claims), if is_staggered => match never {},
            };
            if is_staggered {
                renew_running(&call, &claims).await;
            }
            started
        };
        let started = tokio::select! {
            biased;
            // With a key, the caller may come back for them.
            () = reply.closed(), if !call.is_repeatable() => Vec::new(),
            started = starting => started,
        };
        let unwanted =
            claims.iter().enumerate().filter(|(place, _)| !matches!(started.get(*place), Some(Ok(_))));
        let releases: Vec<_> =
            unwanted.flat_map(|(_, claim)| claim).map(|claim| give_up(&call, claim)).collect();
        join_all(releases).await;
        let _ = reply.send(Ok(started));
    });
    answer.await.map_err(|_| ApiError::unavailable("this server is stopping: try again"))?
}

/// A fork's first copies must not spend their `timeout` while the rest wait for a machine.
async fn keep_alive(call: &Call, claims: &Started) -> Infallible {
    let Some(ttl) = claims.iter().flatten().filter_map(|claim| claim.spec.ttl_seconds).min() else {
        return pending().await;
    };
    loop {
        sleep(Duration::from_secs(ttl.max(1)) / RENEWALS_PER_TTL).await;
        renew_running(call, claims).await;
    }
}

async fn renew_running(call: &Call, claims: &Started) {
    let view = &call.api().view;
    let is_running = |claim: &Sandbox| {
        view.sandbox_by_uid(claim.uid.into()).is_some_and(|latest| latest.state() == SandboxState::Running)
    };
    let renewals: Vec<_> =
        claims.iter().flatten().filter(|it| is_running(it)).map(|it| renew(call, it)).collect();
    join_all(renewals).await;
}

async fn renew(call: &Call, claim: &Sandbox) {
    let path = format!("sandboxes/{}/renew?{BRIEFLY}", claim.id);
    let renewal = Renewal::new(claim.spec.ttl_seconds, None);
    if let Err(error) = call.native::<IgnoredAny>(Method::POST, &path, &renewal).await {
        tracing::debug!("sandbox {} was not renewed while its fork waits: {error}", claim.id);
    }
}

/// Returns once no machine has been on its way for a while, or the pool has had the time for one boot.
async fn until_no_room_is_coming(view: &View, claim: &SandboxRecord) {
    let boot_timeout =
        view.pool(&claim.spec().pool).map_or(Duration::ZERO, |pool| pool.settings.boot_timeout);
    let mut give_up_at = Instant::now() + ROOM_TIMEOUT;
    let latest = give_up_at + boot_timeout;
    while Instant::now() < give_up_at {
        sleep(BOOT_POLL_INTERVAL).await;
        if view.awaits_machine_for(claim) {
            give_up_at = latest.min(Instant::now() + ROOM_TIMEOUT);
        }
    }
}

async fn give_up(call: &Call, claim: &Sandbox) {
    let path = format!("sandboxes/{}", claim.id);
    if let Err(error) = call.native::<IgnoredAny>(Method::DELETE, &path, &Empty {}).await {
        tracing::warn!("sandbox {} was given up, and is left to its lease: {error}", claim.id);
    }
}

/// The sandbox, once it runs or is paused.
pub(super) async fn once_started(call: &Call, mut sandbox: Sandbox) -> Result<Sandbox, ApiError> {
    let view = &call.api().view;
    let began = Instant::now();
    for wait in [Wait::Placed, Wait::Running] {
        if wait.is_met_by(sandbox.status.state) {
            continue;
        }
        let found = call.find(sandbox.id.as_str()).await?;
        let found = found.ok_or_else(|| ApiError::not_found("the claim was lost in a restore: try again"))?;
        let is_met = |latest: &SandboxRecord| wait.is_met_by(latest.state());
        let give_up = async {
            match wait {
                Wait::Placed => until_no_room_is_coming(view, &found).await,
                _ if began.elapsed() > ROOM_TIMEOUT => sleep(FIRST_START_TIMEOUT).await,
                _ => sleep(START_TIMEOUT).await,
            }
        };
        sandbox = view.wait_for(&found.receipt(false), give_up, is_met).await?.show();
        if sandbox.status.state == SandboxState::Pending {
            break;
        }
    }
    let waited = began.elapsed().as_secs();
    let status = &sandbox.status;
    let why = status.message.clone().or(status.reason.map(|reason| reason.to_string()));
    let why = why.as_deref().unwrap_or("no worker has room");
    let message = match status.state {
        SandboxState::Running | SandboxState::Paused => return Ok(sandbox),
        _ if status.saved.is_some() => format!("the sandbox is saved, and is still being resumed: {why}"),
        _ if status.worker.is_none() => {
            format!("no worker could take the sandbox in {waited}s: {why}")
        }
        SandboxState::Starting => {
            format!("the sandbox did not start in {waited}s: try again once its worker has fetched the image")
        }
        _ => format!("the sandbox did not start: {why}"),
    };
    Err(ApiError::new(ErrorCode::NoCapacity, message))
}
