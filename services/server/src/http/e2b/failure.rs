//! Refusals in E2B's form.

use std::fmt::Display;

use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use sandfleet_events::ApiError;
use sandfleet_guest_protocol::HttpError;

use crate::http::answer::{Refusal, json};

pub(super) type Outcome = Result<Response, Failure>;

#[derive(Debug)]
pub(super) struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// Newer SDKs repeat a call that got 429 or 503, unless they are told not to.
    is_passing: bool,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), is_passing: false }
    }

    pub fn body(self) -> HttpError {
        HttpError { code: self.status.as_u16(), message: self.message }
    }
}

/// Refuses by name what E2B has and sandfleet lacks.
pub(super) fn refuse_if(is_asked: bool, feature: &str, advice: impl Display) -> Result<(), ApiError> {
    match is_asked {
        true => Err(ApiError::invalid(format!("{feature} is not supported by sandfleet: {advice}"))),
        false => Ok(()),
    }
}

impl From<ApiError> for Failure {
    fn from(ApiError { code, message, .. }: ApiError) -> Self {
        let status = StatusCode::from_u16(code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self { status, message, is_passing: code.is_transient() }
    }
}

impl From<Refusal> for Failure {
    fn from(Refusal(error): Refusal) -> Self {
        error.into()
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let is_passing = self.is_passing;
        let mut response = json(self.status, &self.body());
        match is_passing {
            true => response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1)),
            false => response.headers_mut().insert("should-retry", HeaderValue::from_static("false")),
        };
        response
    }
}
