//! Reads a server's answers and refusals.

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::Response;
use reqwest::Body;
use sandfleet_events::{ApiError, ErrorBody, ErrorCode, tolerantly};
use serde::de::DeserializeOwned;

/// A full page of the largest sandboxes fits.
const MAX_ANSWER_BYTES: usize = 1 << 30;
const UNREADABLE: &str = "the server's answer cannot be read: check the URL";

/// A refusal that is not in the API's own form, such as a guest's or a proxy's.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {0}")]
pub struct OtherStatus(pub hyper::StatusCode);

/// Whether the same request could succeed later: it is not a refusal, or one that says to try again.
pub fn is_passing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ApiError>().is_none_or(|error| error.code.http_status() >= 429)
}

/// Whether the server refused with this code.
pub fn has_code(error: &anyhow::Error, code: ErrorCode) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.code == code)
}

pub async fn read_json<T: DeserializeOwned>(body: Body) -> anyhow::Result<T> {
    decode(&read(body).await?)
}

pub fn decode<T: DeserializeOwned>(answer: &[u8]) -> anyhow::Result<T> {
    tolerantly(|| serde_json::from_slice(answer)).context(UNREADABLE)
}

pub async fn read(body: Body) -> anyhow::Result<Bytes> {
    Ok(Limited::new(body, MAX_ANSWER_BYTES)
        .collect()
        .await
        .map_err(|error| anyhow!("the answer broke off: {}", anyhow!(error).root_cause()))?
        .to_bytes())
}

pub async fn accepted(answer: Response<Body>) -> anyhow::Result<Body> {
    let status = answer.status();
    if status.is_success() {
        return Ok(answer.into_body());
    }
    Err(match serde_json::from_slice::<ErrorBody>(&read(answer.into_body()).await?) {
        Ok(body) => body.error.into(),
        Err(_) => OtherStatus(status).into(),
    })
}
