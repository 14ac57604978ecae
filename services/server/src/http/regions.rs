//! `/v1/regions`

use sandfleet_events::{Page, Region, RegionId};

use super::answer::{Answer, ok};
use super::parameters::InPath;
use super::request::{Id, Query, State};

/// List the regions, with the reach and the lag of each. It answers with no leader too.
#[utoipa::path(get, path = "/v1/regions", operation_id = "list_regions", tag = "regions",
    responses((status = 200, body = Page<Region>, description = "All of them")))]
pub(super) async fn list(api: State, mut query: Query) -> Answer {
    // The regions all fit one page, and a client that pages every list may say so.
    query.page()?;
    query.finish()?;
    ok(&page(&api).await)
}

/// Delete the hub's copy of a region's log, and this region's. If that region lives, they are made again.
#[utoipa::path(delete, path = "/v1/regions/{id}", operation_id = "forget_region", tag = "regions",
    params(InPath), responses((status = 200, body = Page<Region>, description = "The regions that are left")))]
pub(super) async fn forget(api: State, Id(region): Id<RegionId>, query: Query) -> Answer {
    query.finish()?;
    api.forget_region(&region).await?;
    tracing::info!(token = %query.token.id, "deleted the copies of region {region}");
    ok(&page(&api).await)
}

async fn page(api: &State) -> Page<Region> {
    Page::new(api.describe_regions().await, None, api.view.position().head.index)
}
