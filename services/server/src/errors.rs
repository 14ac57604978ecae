//! Refusals that many parts of the server give.

use sandfleet_events::{ApiError, ErrorCode, RegionId, SaveFailureCause};

pub(crate) fn try_again(error: impl std::fmt::Display) -> ApiError {
    ApiError::unavailable(format!("{error}: try again"))
}

/// `what` says what has become of the sandbox.
pub(crate) fn save_refusal(cause: SaveFailureCause, what: &str, why: &str) -> ApiError {
    let code = match cause {
        SaveFailureCause::Quota => ErrorCode::Quota,
        SaveFailureCause::Memory | SaveFailureCause::Busy => ErrorCode::Conflict,
        SaveFailureCause::Other => ErrorCode::Unavailable,
    };
    ApiError::new(code, format!("{what}: {why}"))
}

pub(crate) fn lacks_key() -> ApiError {
    try_again(
        "this server lacks the region's key, and `sandfleet operator keys list` says what to do. Until then, use another",
    )
}

pub(crate) fn region_unreachable(message: String) -> ApiError {
    ApiError::new(ErrorCode::RegionUnreachable, message)
}

pub(crate) fn in_region(region: &RegionId, ApiError { code, message, .. }: ApiError) -> ApiError {
    ApiError::new(code, format!("in region {region}: {message}"))
}
