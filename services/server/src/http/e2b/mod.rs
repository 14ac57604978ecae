//! E2B's API, for its SDKs. It keeps no state of its own.
//!
//! `control` answers what the SDKs send to `E2B_API_URL`, by calling the native routes.
//! `traffic` answers what they send to `E2B_SANDBOX_URL`, by passing it on to a sandbox.

mod access;
mod adapter;
mod address;
mod admission;
mod bursting;
mod call;
mod control;
mod create;
mod envd;
mod events;
mod failure;
mod lifecycle;
mod listing;
mod logs;
mod metrics;
mod network;
mod placeholders;
mod secrets;
mod shapes;
mod signed;
mod snapshots;
mod starting;
mod stream;
mod templates;
mod timeouts;
mod traffic;
mod volumes;

use std::sync::Arc;

use axum::body::Body;
use axum::http::Request;
use axum::response::{IntoResponse, Response};

pub(super) use adapter::Adapter;
pub(super) use admission::{classify, refusal};
pub(super) use call::remove_own_tokens;

pub(super) fn is_for_sandbox<B>(request: &Request<B>) -> bool {
    traffic::owns(request)
}

/// Such a request does not pass the gate: the adapter checks its key or access token.
pub(super) fn owns<B>(request: &Request<B>) -> bool {
    traffic::owns(request) || control::owns(request)
}

pub(super) async fn answer(adapter: Arc<Adapter>, request: Request<Body>) -> Response {
    match traffic::owns(&request) {
        true => traffic::answer(&adapter, request).await.into_response(),
        false => control::answer(adapter, request).await.into_response(),
    }
}
