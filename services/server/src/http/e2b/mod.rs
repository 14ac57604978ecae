//! E2B's API, for its SDKs. It keeps no state of its own.
//!
//! `control` answers what the SDKs send to `E2B_API_URL`, by calling the native routes.
//! `traffic` answers what they send to `E2B_SANDBOX_URL`, by passing it on to a sandbox.

mod access;
mod address;
mod admission;
mod call;
mod control;
mod create;
mod envd;
mod failure;
mod lifecycle;
mod listing;
mod network;
mod shapes;
mod signed;
mod snapshots;
mod starting;
mod stream;
mod timeouts;
mod traffic;

use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use axum::response::{IntoResponse, Response};
use sandfleet_actors::Settings;

use super::gate::Routes;
pub(super) use admission::{classify, refusal};

#[derive(Default)]
pub(super) struct Adapter {
    /// What `get_host` ends in. With none, the name by which the caller reached this server.
    domain: Option<String>,
    allow_offline: bool,
    max_ttl: Duration,
    key: access::EarlierKey,
}

impl Adapter {
    pub fn new(Settings { e2b, leases, .. }: &Settings) -> Self {
        Self {
            domain: e2b.domain.clone(),
            allow_offline: e2b.allow_offline,
            max_ttl: leases.max_ttl,
            ..Self::default()
        }
    }
}

/// Such a request does not pass the gate: the adapter checks its key or access token.
pub(super) fn owns<B>(request: &Request<B>) -> bool {
    traffic::owns(request) || control::owns(request)
}

pub(super) async fn answer(routes: Routes, request: Request<Body>) -> Response {
    match traffic::owns(&request) {
        true => traffic::answer(&routes, request).await.into_response(),
        false => control::answer(routes, request).await.into_response(),
    }
}
