//! The bodies of the verbs for webhooks that differ from HTTP's, where the id is in the path.

use sandfleet_events::{WebhookChanges, WebhookId};
use serde::{Deserialize, Serialize};

/// For `get_webhook` and `delete_webhook`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedWebhook {
    pub id: WebhookId,
}

/// One page holds all of a tenant's.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListWebhooksRequest {}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpdateWebhookRequest {
    pub id: WebhookId,
    pub changes: WebhookChanges,
}
