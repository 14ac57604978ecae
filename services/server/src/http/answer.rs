//! Answers and refusals, as JSON.

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use sandfleet_events::{ApiError, Encoding, ErrorBody, Sandbox};
use serde::Serialize;

use crate::api::Progress;

pub(super) type Answer = Result<Response, Refusal>;

pub(super) struct Refusal(pub ApiError);

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status =
            StatusCode::from_u16(self.0.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = json(status, &ErrorBody::from(self.0));
        let headers = response.headers_mut();
        match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(RETRY_AFTER, HeaderValue::from(1))
            }
            StatusCode::UNAUTHORIZED => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            _ => None,
        };
        response
    }
}

pub(super) fn typed(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn json(status: StatusCode, value: &impl Serialize) -> Response {
    typed(status, "application/json", Encoding::Json.encode(value).into())
}

pub(super) fn ok(value: &impl Serialize) -> Answer {
    Ok(json(StatusCode::OK, value))
}

/// For a request that is committed, and has been waited for.
pub(super) fn done_or_accepted((progress, sandbox): (Progress, Sandbox)) -> Answer {
    Ok(json(if progress == Progress::UnderWay { StatusCode::ACCEPTED } else { StatusCode::OK }, &sandbox))
}

pub(super) fn claim_status(progress: Progress) -> StatusCode {
    match progress {
        Progress::Done => StatusCode::CREATED,
        Progress::Repeated => StatusCode::OK,
        Progress::UnderWay => StatusCode::ACCEPTED,
    }
}
