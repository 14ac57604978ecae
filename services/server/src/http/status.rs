//! `/v1/status`, and the probes.

use sandfleet_events::{ApiError, ServerStatus};

use super::State;
use super::answer::{Answer, Refusal, ok};
use super::request::Query;
use crate::api::Freshness;

/// Read this server's role and position. It answers with no leader too.
#[utoipa::path(get, path = "/v1/status", tag = "server", responses((status = 200, body = ServerStatus, description = "The status")))]
pub(super) async fn status(api: State, query: Query) -> Answer {
    if query.finish()? == Freshness::Fresh && api.readiness().is_ok() {
        // An operator needs the status most when a fresh read fails.
        let _ = api.read(Freshness::Fresh).await;
    }
    ok(&api.status())
}

/// Check that the process serves
#[utoipa::path(get, path = "/healthz", tag = "server", responses((status = 200, body = String, description = "It does")))]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Check that this server leads, or follows a leader
#[utoipa::path(get, path = "/readyz", tag = "server", responses((status = 200, body = String, description = "It does")))]
pub(super) async fn readiness(api: State) -> Result<&'static str, Refusal> {
    if *api.is_leaving().borrow() {
        return Err(ApiError::no_leader("this server is stopping: use another").into());
    }
    api.readiness()?;
    Ok("ok\n")
}
