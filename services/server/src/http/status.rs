//! `/v1/status`, `/metrics`, and the probes.

use axum::http::StatusCode;
use sandfleet_events::{ApiError, ErrorCode, ServerStatus};

use super::answer::{Answer, Refusal, ok, typed};
use super::request::{Query, State};
use crate::state::Freshness;

/// Read this server's role and position. It answers with no leader too.
#[utoipa::path(get, path = "/v1/status", tag = "server", responses((status = 200, body = ServerStatus, description = "The status")))]
pub(super) async fn status(api: State, query: Query) -> Answer {
    if query.finish()? == Freshness::Fresh && api.readiness().is_ok() {
        // An operator needs the status most when a fresh read fails.
        let _ = api.read(Freshness::Fresh).await;
    }
    ok(&api.status())
}

/// Read this server's metrics, for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "server",
    responses((status = 200, body = String, content_type = "text/plain", description = "In the text format")))]
pub(super) async fn metrics(api: State, query: Query) -> Answer {
    query.finish()?;
    let text = api.metrics().await.map_err(|error| ApiError::new(ErrorCode::Unknown, error.to_string()))?;
    Ok(typed(StatusCode::OK, prometheus::TEXT_FORMAT, text.into()))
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
        return Err(ApiError::unavailable("this server is stopping: use another").into());
    }
    api.readiness()?;
    Ok("ok\n")
}
