//! Passes a claim on to another region.

use sandfleet_events::{ApiError, ErrorCode, RegionChange, SandboxKey, Timestamp};

use crate::rules::commands::batch::Batch;
use crate::state::spills::{KEEP_SPILLS, spill_code};
use crate::view::View;

/// Turns a refusal into a spill. A claim without an id cannot be repeated, so nothing is recorded of it.
pub(crate) fn spill(
    view: &View,
    key: Option<SandboxKey>,
    why: ApiError,
    now: Timestamp,
    batch: &mut Batch,
) -> ApiError {
    let (may_wait, message) = (why.code == ErrorCode::NoCapacity, why.message);
    if let Some(SandboxKey { tenant, id: sandbox }) = key {
        if !view.spills().has_room(&tenant, now) {
            return ApiError::overloaded(format!(
                "{message}, and too many claims with an id have spilled: try again later, or leave the id out"
            ));
        }
        batch.record(RegionChange::ClaimSpilled {
            tenant,
            sandbox,
            until: now + KEEP_SPILLS,
            may_wait,
            message: message.clone(),
        });
    }
    ApiError::new(spill_code(may_wait), message)
}
