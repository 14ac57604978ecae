//! To the SDKs a sandbox runs or was never made, so a claim that does not start soon is given up.

use std::time::Duration;

use axum::http::Method;
use futures::future::join_all;
use sandfleet_events::{ApiError, ErrorCode, Sandbox, SandboxState, Wait};
use sandfleet_guest_protocol::Empty;
use sandfleet_model::SandboxRecord;
use serde::de::IgnoredAny;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::call::Call;

/// The query of a native claim. Most start within it, and the rest are followed here, whoever leads meanwhile.
pub(super) const BRIEFLY: &str = "timeout=1s";
const ROOM_TIMEOUT: Duration = Duration::from_secs(15);
/// A worker may have to fetch an image. Together with the above, it is within the 60 s that the SDKs wait.
const START_TIMEOUT: Duration = Duration::from_secs(40);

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
        let started = tokio::select! {
            biased;
            // With a key, the caller may come back for them.
            () = reply.closed(), if !call.is_repeatable() => Vec::new(),
            started = join_all(starts) => started,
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

async fn give_up(call: &Call, claim: &Sandbox) {
    let path = format!("sandboxes/{}", claim.id);
    if let Err(error) = call.native::<IgnoredAny>(Method::DELETE, &path, &Empty {}).await {
        tracing::warn!("sandbox {} was given up, and is left to its lease: {error}", claim.id);
    }
}

/// The sandbox, once it runs or is paused.
pub(super) async fn once_started(call: &Call, mut sandbox: Sandbox) -> Result<Sandbox, ApiError> {
    for (wait, limit) in [(Wait::Placed, ROOM_TIMEOUT), (Wait::Running, START_TIMEOUT)] {
        if wait.is_met_by(sandbox.status.state) {
            continue;
        }
        let found = call.find(sandbox.id.as_str()).await?;
        let found = found.ok_or_else(|| ApiError::not_found("the claim was lost in a restore: try again"))?;
        let is_met = |latest: &SandboxRecord| wait.is_met_by(latest.state());
        sandbox = call.api().view.wait_for(&found.receipt(false), sleep(limit), is_met).await?.show();
        if sandbox.status.state == SandboxState::Pending {
            break;
        }
    }
    let status = &sandbox.status;
    let why = status.message.clone().or(status.reason.map(|reason| reason.to_string()));
    let why = why.as_deref().unwrap_or("no worker has room");
    let message = match status.state {
        SandboxState::Running | SandboxState::Paused => return Ok(sandbox),
        _ if status.saved.is_some() => format!("the sandbox is saved, and is still being resumed: {why}"),
        _ if status.worker.is_none() => {
            format!("no worker could take the sandbox in {ROOM_TIMEOUT:?}: {why}")
        }
        SandboxState::Starting => {
            format!(
                "the sandbox did not start in {START_TIMEOUT:?}: try again once its worker has fetched the image"
            )
        }
        _ => format!("the sandbox did not start: {why}"),
    };
    Err(ApiError::new(ErrorCode::NoCapacity, message))
}
