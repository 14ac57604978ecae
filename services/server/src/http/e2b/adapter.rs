//! What all of E2B's routes share.

use std::time::Duration;

use sandfleet_events::ApiError;
use sandfleet_model::Settings;

use super::access::{EarlierKey, Signer};
use crate::http::routes::Routes;

pub(in crate::http) struct Adapter {
    pub(super) routes: Routes,
    /// What `get_host` ends in. With none, the name by which the caller reached this server.
    pub(super) domain: Option<String>,
    pub(super) allow_offline: bool,
    pub(super) public_traffic: bool,
    pub(super) max_ttl: Duration,
    key: EarlierKey,
}

impl Adapter {
    pub fn new(routes: Routes, Settings { e2b, leases, .. }: &Settings) -> Self {
        Self {
            routes,
            domain: e2b.domain.clone(),
            allow_offline: e2b.allow_offline,
            public_traffic: e2b.public_traffic,
            max_ttl: leases.max_ttl,
            key: EarlierKey::default(),
        }
    }

    pub(super) async fn signer(&self) -> Result<Signer, ApiError> {
        self.key.signer(&self.routes.api).await
    }
}
