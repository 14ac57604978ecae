//! The one error that every route and subject answers with.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A refusal: what was wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
}

/// How an [`ApiError`] travels.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ErrorBody {
    pub error: ApiError,
}

impl From<ApiError> for ErrorBody {
    fn from(error: ApiError) -> Self {
        Self { error }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    TooLarge,
    AlreadyExists,
    Conflict,
    Overloaded,
    Quota,
    /// No server leads, or the leader changed during the request.
    NoLeader,
    NoCapacity,
    RegionUnreachable,
    /// The sandbox's agent or guest did not answer.
    SandboxUnreachable,
    /// A claim with `?spill` found no room. For a day, this region gives the same answer for that id.
    Spilled,
    /// Likewise, but it could not have waited here either, as when a quota is in the way.
    Declined,
    /// NATS or this server could not do it just now, for another reason than the lack of a leader.
    Unavailable,
    /// The claim's `image` is still being pulled, and nothing is claimed yet. The pull goes on.
    Pulling,
    /// Something stored is damaged, or set up wrongly. Trying again does not help.
    Internal,
    /// A code from a later release.
    #[serde(other)]
    Unknown,
}

impl ErrorCode {
    /// Whether the same request may succeed in a moment. A write may have taken effect, unless it is `overloaded`.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::NoLeader | Self::Unavailable | Self::Overloaded | Self::Pulling)
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Unauthenticated => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::AlreadyExists | Self::Conflict => 409,
            Self::TooLarge => 413,
            Self::Overloaded | Self::Quota => 429,
            Self::Internal | Self::Unknown => 500,
            Self::NoLeader
            | Self::Unavailable
            | Self::NoCapacity
            | Self::RegionUnreachable
            | Self::SandboxUnreachable
            | Self::Pulling
            | Self::Spilled
            | Self::Declined => 503,
        }
    }
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NotFound, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Conflict, message)
    }

    pub fn overloaded(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Overloaded, message)
    }

    pub fn no_leader(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NoLeader, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Unavailable, message)
    }
}

/// Quotes the start of outside text for a message, with control characters escaped.
pub fn excerpt(text: &str) -> String {
    format!("{:?}", shortened(text, 64))
}

pub(crate) fn shortened(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
