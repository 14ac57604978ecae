//! `/v1/fleet`, `/v1/history`, and a sandbox's timeline.

use axum::http::StatusCode;
use sandfleet_events::{Page, PoolId, SandboxId, Timestamp, WorkerId};

use super::answer::{Answer, typed};
use super::parameters::{AsTenant, InPath, Paged, Stale};
use super::request::{Id, Query, State};
use crate::history::{
    DecisionQuery, Json, Overview, PastDecision, Question, Series, Subject, Timeline, Window, WorkerReport,
};

fn encoded(Json(bytes): Json) -> Answer {
    Ok(typed(StatusCode::OK, "application/json", bytes.into()))
}

/// Read every worker's fill, and the claims that wait, now or at a past moment
#[utoipa::path(get, path = "/v1/fleet", operation_id = "get_fleet", tag = "history",
    params(("at" = Option<Timestamp>, Query, description = "An RFC 3339 time. The default is now."), Stale),
    responses((status = 200, body = Overview, description = "The fleet")))]
pub(super) async fn fleet(api: State, mut query: Query) -> Answer {
    let at = query.take("at")?;
    encoded(api.look_at(Subject::Fleet, at, query.finish()?).await?)
}

/// Read a worker with its bindings, now or at a past moment
#[utoipa::path(get, path = "/v1/fleet/workers/{id}", operation_id = "get_fleet_worker", tag = "history",
    params(InPath, ("at" = Option<Timestamp>, Query, description = "An RFC 3339 time. The default is now."), Stale),
    responses((status = 200, body = WorkerReport, description = "The worker")))]
pub(super) async fn worker(api: State, Id(id): Id<WorkerId>, mut query: Query) -> Answer {
    let at = query.take("at")?;
    encoded(api.look_at(Subject::Worker(id), at, query.finish()?).await?)
}

/// Read demand and the fleet's size over time
#[utoipa::path(get, path = "/v1/history", operation_id = "get_history", tag = "history",
    params(Stale,
        ("to" = Option<Timestamp>, Query, description = "An RFC 3339 time. The default is now."),
        ("span" = Option<String>, Query, format = "humantime", description = "How far back from `to`, such as `15m`. The default is all that the log keeps."),
        ("points" = Option<u64>, Query, minimum = 1, maximum = 2000, description = "At most this many, from 1 to 2,000. The default is 240.")),
    responses((status = 200, body = Series, description = "The series")))]
pub(super) async fn series(api: State, mut query: Query) -> Answer {
    let window = Window::new(query.take("to")?, query.duration("span")?, query.number("points")?)?;
    encoded(api.recall(Question::Series(window), query.finish()?).await?)
}

/// List decisions with their reasons, newest first
#[utoipa::path(get, path = "/v1/history/decisions", operation_id = "list_decisions", tag = "history",
    params(("to" = Option<Timestamp>, Query, description = "None later than this RFC 3339 time"), ("pool" = Option<PoolId>, Query), Paged, Stale),
    responses((status = 200, body = Page<PastDecision>, description = "One page")))]
pub(super) async fn decisions(api: State, mut query: Query) -> Answer {
    let wanted = DecisionQuery::new(query.take("to")?, query.take("pool")?, query.page()?)?;
    encoded(api.recall(Question::Decisions(wanted), query.finish()?).await?)
}

/// Read a sandbox's events from the log, also long after its end
#[utoipa::path(get, path = "/v1/sandboxes/{id}/timeline", operation_id = "get_timeline", tag = "history",
    params(InPath, AsTenant, Stale), responses((status = 200, body = Timeline, description = "The events")))]
pub(super) async fn timeline(api: State, Id(id): Id<SandboxId>, query: Query) -> Answer {
    let hidden = api.view.hidden_through(&query.token);
    encoded(api.recall(Question::Timeline(query.key(id), hidden), query.finish()?).await?)
}
