//! A caller's request, in a form that can be sent to one region after another.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, Request, StatusCode, Uri};
use axum::response::Response;
use bytes::Bytes;
use sandfleet_events::{ApiError, ErrorBody, RegionId};
use serde::de::DeserializeOwned;

use super::request::pairs;
use crate::errors::region_unreachable;

/// One slow region holds the others' answers up for this long.
pub(super) const REGION_TIMEOUT: Duration = Duration::from_secs(10);
/// A full page of the largest sandboxes fits.
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub(super) struct RegionRequest {
    method: Method,
    pub path: String,
    query: Vec<(String, String)>,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl RegionRequest {
    pub fn new(method: Method, uri: &Uri, headers: &HeaderMap) -> Result<Self, ApiError> {
        let headers =
            headers.get(AUTHORIZATION).map(|token| (AUTHORIZATION, token.clone())).into_iter().collect();
        let mut region_request =
            Self { method, path: uri.path().to_owned(), query: pairs(uri)?, headers, body: Bytes::new() };
        region_request.take("region");
        Ok(region_request)
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.query.extract_if(.., |(key, _)| key == name).last().map(|(_, value)| value)
    }

    #[must_use]
    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        let mut region_request = self.clone();
        region_request.query.push((name.to_owned(), value.to_string()));
        region_request
    }

    pub fn to(&self, region: &RegionId) -> Result<Request<Body>, ApiError> {
        let query = serde_urlencoded::to_string(self.with("region", region).query).unwrap_or_default();
        let uri = format!("{}?{query}", self.path).parse();
        let mut request = Request::new(self.body.clone().into());
        *request.uri_mut() = uri.map_err(|_| ApiError::invalid("the query string is too long: send less"))?;
        *request.method_mut() = self.method.clone();
        *request.headers_mut() = self.headers.clone();
        Ok(request)
    }
}

/// A refusal is an error.
pub(super) async fn read_answer<T: DeserializeOwned>(
    response: Response,
) -> Result<(StatusCode, T), ApiError> {
    let broken = |why: &dyn std::fmt::Display| {
        region_unreachable(format!(
            "the region's answer cannot be read ({why}). A change may have taken effect"
        ))
    };
    let status = response.status();
    let bytes =
        axum::body::to_bytes(response.into_body(), MAX_ANSWER_BYTES).await.map_err(|error| broken(&error))?;
    // A report of bad health has status 429, and is no refusal.
    if !status.is_success()
        && let Ok(ErrorBody { error, .. }) = serde_json::from_slice(&bytes)
    {
        return Err(error);
    }
    Ok((status, serde_json::from_slice(&bytes).map_err(|error| broken(&format_args!("{status}: {error}")))?))
}
