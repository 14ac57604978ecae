//! `/v1/sandboxes/{id}/metrics`

use sandfleet_events::{Metrics, SandboxId, Timestamp};

use super::answer::{Answer, ok};
use super::parameters::{AsTenant, InPath};
use super::request::{Id, Query, State};

/// Read what a sandbox has used over time
#[utoipa::path(get, path = "/v1/sandboxes/{id}/metrics", operation_id = "get_sandbox_metrics", tag = "sandboxes",
    params(InPath, AsTenant,
        ("from" = Option<Timestamp>, Query, description = "The default is the sandbox's start."),
        ("to" = Option<Timestamp>, Query, description = "The default is the present.")),
    responses((status = 200, body = Metrics, description = "A sample for each 5 s, or fewer for a range of over an hour")))]
pub(super) async fn read(api: State, Id(id): Id<SandboxId>, mut query: Query) -> Answer {
    let from = query.take("from")?;
    let to = query.take("to")?;
    query.finish()?;
    ok(&api.sandbox_metrics(&query.key(id), from, to).await?)
}
