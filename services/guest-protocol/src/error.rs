//! How a guest refuses.

use std::fmt;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RpcError {
    pub code: RpcCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RpcCode {
    InvalidArgument,
    Unauthenticated,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    FailedPrecondition,
    ResourceExhausted,
    OutOfRange,
    /// Connect has no code for a full disk, so only the status tells it apart.
    #[serde(rename = "resource_exhausted", skip_deserializing)]
    DiskFull,
    DeadlineExceeded,
    Unimplemented,
    Internal,
    #[serde(other)]
    Unavailable,
}

/// The body of a refusal on the paths that are not RPCs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HttpError {
    /// The status again.
    pub code: u16,
    pub message: String,
}

impl RpcCode {
    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition | Self::OutOfRange => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::AlreadyExists => StatusCode::CONFLICT,
            Self::PermissionDenied => StatusCode::FORBIDDEN,
            Self::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Self::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            Self::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Self::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unavailable => StatusCode::BAD_GATEWAY,
        }
    }
}

impl fmt::Display for RpcError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for RpcError {}

impl RpcError {
    pub fn new(code: RpcCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(RpcCode::InvalidArgument, message.to_string())
    }

    /// The status that a shell would give for a `Start` that ended so.
    pub fn exit_code(&self) -> Option<i32> {
        match self.code {
            RpcCode::DeadlineExceeded => Some(124),
            RpcCode::PermissionDenied => Some(126),
            RpcCode::NotFound => Some(127),
            _ => None,
        }
    }
}
