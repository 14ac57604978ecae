//! What the tenant has used.

use std::time::Duration;

use sandfleet_events::{UsageQuery, UsageSummary};

use super::{Client, ClientError};

/// The server may have to replay a part of the log.
const USAGE_TIMEOUT: Duration = Duration::from_mins(1);

impl Client {
    /// An answer of over 1 MiB, which is about 6,000 rows, is refused: ask for a shorter period, or over HTTP.
    pub async fn usage(&self, query: &UsageQuery) -> Result<UsageSummary, ClientError> {
        self.request("usage", query, USAGE_TIMEOUT).await
    }
}
