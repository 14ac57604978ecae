//! Refusals that many parts of the server give.

use sandfleet_events::{ApiError, ErrorCode, RegionId};

pub(crate) fn try_again(error: impl std::fmt::Display) -> ApiError {
    ApiError::unavailable(format!("{error}: try again"))
}

pub(crate) fn region_unreachable(message: String) -> ApiError {
    ApiError::new(ErrorCode::RegionUnreachable, message)
}

pub(crate) fn in_region(region: &RegionId, ApiError { code, message, .. }: ApiError) -> ApiError {
    ApiError::new(code, format!("in region {region}: {message}"))
}
