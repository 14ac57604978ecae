//! What a sandbox has used over time.

use std::time::Duration;

use sandfleet_events::{Metrics, SandboxId, Timestamp};

use super::{Client, ClientError};
use crate::verbs::MetricsRequest;

impl Client {
    /// The samples from `from` to `to`, which by default are the sandbox's start and the present.
    pub async fn metrics(
        &self,
        id: &SandboxId,
        from: Option<Timestamp>,
        to: Option<Timestamp>,
    ) -> Result<Metrics, ClientError> {
        self.request("metrics", &MetricsRequest { id: id.clone(), from, to }, Duration::ZERO).await
    }
}
