//! Has one region answer a request, whether it is this one or another.

use sandfleet_events::{ApiError, RegionId};
use serde_json::Value;

use crate::errors::region_unreachable;
use crate::http::forwarding;
use crate::http::peer::Origin;
use crate::http::region_request::{REGION_TIMEOUT, RegionRequest, read_answer};
use crate::http::routes::Routes;

pub(super) async fn ask(
    routes: &Routes,
    region: &RegionId,
    region_request: &RegionRequest,
) -> Result<Value, ApiError> {
    let asking = async {
        let response = match *region == routes.api.region {
            true => routes
                .answer(region_request.to(region)?, Origin::Region)
                .await
                .map_err(|refusal| refusal.0)?,
            false => forwarding::to_region(&routes.api, region, region_request.to(region)?).await?,
        };
        Ok(read_answer(response).await?.1)
    };
    let late = format!(
        "region {region} did not answer in {REGION_TIMEOUT:?}. A change may or may not have taken effect"
    );
    tokio::time::timeout(REGION_TIMEOUT, asking).await.unwrap_or_else(|_| Err(region_unreachable(late)))
}
