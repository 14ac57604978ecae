//! The state's webhooks. What waits to be sent to them is in `backlogs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, EncryptedSecret, TenantId, WebhookChanges, WebhookConfig, WebhookId, WebhookKey,
};
use serde::{Deserialize, Serialize};

use super::asset_table::{AssetTable, IsGone};

#[derive(Clone, Serialize, Deserialize)]
pub struct WebhookRecord {
    pub config: Arc<WebhookConfig>,
    pub secret: EncryptedSecret,
}

/// What a caller asks of a webhook.
pub struct WebhookRequest {
    /// The one that the caller is kept to. With none, the caller reaches every webhook, and a new one is an admin's.
    pub tenant: Option<TenantId>,
    pub id: WebhookId,
    pub action: WebhookAction,
}

/// The changes have been validated, and their secret taken out and encrypted.
pub enum WebhookAction {
    Create(WebhookChanges, EncryptedSecret),
    Update(WebhookChanges, Option<EncryptedSecret>),
    Delete,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Webhooks(pub(crate) BTreeMap<WebhookKey, Arc<WebhookRecord>>);

/// With no tenant, those of the admins.
pub(super) fn owned_by<'a, T>(
    all: &'a BTreeMap<WebhookKey, T>,
    tenant: Option<&'a TenantId>,
) -> impl Iterator<Item = (&'a WebhookKey, &'a T)> {
    let first = WebhookKey { tenant: tenant.cloned(), id: "0".parse().expect("it is the lowest id") };
    all.range(first..).take_while(move |(key, _)| key.tenant.as_ref() == tenant)
}

impl Webhooks {
    pub fn get(&self, key: &WebhookKey) -> Option<&Arc<WebhookRecord>> {
        self.0.get(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &WebhookKey> {
        self.0.keys()
    }

    pub(crate) fn owned_by<'a>(
        &'a self,
        tenant: Option<&'a TenantId>,
    ) -> impl Iterator<Item = &'a Arc<WebhookRecord>> {
        owned_by(&self.0, tenant).map(|(_, webhook)| webhook)
    }

    /// With no tenant, anyone's.
    pub(crate) fn find(
        &self,
        tenant: Option<&TenantId>,
        id: &WebhookId,
    ) -> Result<&Arc<WebhookRecord>, ApiError> {
        let found = match tenant {
            Some(tenant) => self.get(&WebhookKey { tenant: Some(tenant.clone()), id: id.clone() }),
            None => self.0.values().find(|webhook| webhook.config.id == *id),
        };
        found.ok_or_else(|| {
            ApiError::not_found(format!("there is no webhook {id}: list the webhooks to see their ids"))
        })
    }
}

impl AssetTable for Webhooks {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn blocks_deletion_of(&self, _: &TenantId) -> Option<String> {
        None
    }

    fn forget(&mut self, is_gone: IsGone<'_>) {
        self.0.retain(|key, webhook| {
            !key.tenant.as_ref().is_some_and(|tenant| is_gone(tenant, webhook.config.created_at))
        });
    }

    /// A URL that was given up, or a secret that was replaced, must not come back.
    fn merge(&mut self, present: &Self, is_own_past: bool) {
        if is_own_past {
            self.0.clear();
        }
        self.0.extend(present.0.clone());
    }
}
