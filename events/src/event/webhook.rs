//! What events say of webhooks.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::WebhookId;
use crate::{TenantId, Timestamp};

/// The first would call for deliveries without end. The others are only data, which the feed leaves out.
pub(crate) const NEVER_SENT: [&str; 4] = ["WebhooksProgressed", "LogPadded", "RestoreChunk", "RestoreEnv"];

/// What names a webhook in the state, where those of one tenant lie together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct WebhookKey {
    pub tenant: Option<TenantId>,
    pub id: WebhookId,
}

impl WebhookKey {
    /// What its secret is encrypted for.
    pub fn secret_owner(&self) -> String {
        format!("webhook {}", self.id)
    }
}

/// A webhook as the log has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WebhookConfig {
    pub id: WebhookId,
    pub tenant: Option<TenantId>,
    /// Rises with each change that is asked for.
    pub version: u64,
    pub created_at: Timestamp,
    pub name: Option<String>,
    pub url: String,
    pub types: Vec<String>,
    pub enabled: bool,
    pub is_trusted: bool,
}

impl WebhookConfig {
    pub fn key(&self) -> WebhookKey {
        WebhookKey { tenant: self.tenant.clone(), id: self.id.clone() }
    }

    /// For a type of the feed's.
    pub fn wants(&self, kind: &str) -> bool {
        self.names(kind) || self.enabled && self.types.is_empty() && !NEVER_SENT.contains(&kind)
    }

    pub fn names(&self, kind: &str) -> bool {
        self.enabled && self.types.iter().any(|own| own == kind)
    }
}

/// How far one webhook's deliveries have got. Its messages are numbered from 1, in the order of their events.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WebhookProgress {
    pub webhook: WebhookKey,
    /// The version that `failure` and `disables` are about.
    pub version: u64,
    /// Every message up to this number is done with, but for those in `except`.
    pub through: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<u64>,
    /// Those among them that were never accepted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub given_up: Vec<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<WebhookFailure>,
    /// The receiver is gone for good.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disables: bool,
}

impl WebhookProgress {
    pub fn covers(&self, number: u64) -> bool {
        number <= self.through && !self.except.contains(&number)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WebhookFailure {
    pub since: Timestamp,
    pub message: String,
}
