//! The Region's changes to webhooks.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, EncryptedSecret, ErrorCode, OperatorChange, Timestamp, WebhookChanges, WebhookConfig,
};

use crate::rules::commands::requests::Caller;
use crate::state::webhooks::{WebhookAction, WebhookRequest, Webhooks};

/// For one tenant, and for the admins together. The fold looks at each of those for each of the tenant's events.
const MAX_WEBHOOKS_EACH: usize = 20;
const MAX_WEBHOOKS: usize = 50_000;

pub(super) fn change_webhook(
    webhooks: &Webhooks,
    revision: u32,
    now: Timestamp,
    caller: &Caller,
    WebhookRequest { tenant, id, action }: WebhookRequest,
) -> Result<OperatorChange, ApiError> {
    if revision < 2 {
        return Err(ApiError::conflict(
            "the log is at revision 1, which has no webhooks: finish the upgrade first",
        ));
    }
    let present = webhooks.find(tenant.as_ref(), &id);
    match action {
        WebhookAction::Create(changes, secret) => {
            let full =
                |whose, most| ApiError::new(ErrorCode::Quota, format!("{whose} {most} webhooks: delete one"));
            if webhooks.owned_by(tenant.as_ref()).count() >= MAX_WEBHOOKS_EACH {
                let whose =
                    tenant.map_or("the admins have".to_owned(), |tenant| format!("tenant {tenant} has"));
                return Err(full(whose, MAX_WEBHOOKS_EACH));
            }
            if webhooks.0.len() >= MAX_WEBHOOKS {
                return Err(full("the region has".to_owned(), MAX_WEBHOOKS));
            }
            let blank = WebhookConfig {
                id,
                tenant,
                version: 0,
                created_at: now,
                name: None,
                url: String::new(),
                types: Vec::new(),
                enabled: true,
                is_trusted: false,
            };
            Ok(saved(blank, changes, secret, caller))
        }
        WebhookAction::Update(changes, secret) => {
            let present = present?;
            let secret = secret.unwrap_or_else(|| present.secret.clone());
            Ok(saved((*present.config).clone(), changes, secret, caller))
        }
        WebhookAction::Delete => Ok(OperatorChange::WebhookDeleted { webhook: present?.config.key() }),
    }
}

/// A URL is trusted as far as whoever gave it is.
fn saved(
    old: WebhookConfig,
    changes: WebhookChanges,
    secret: EncryptedSecret,
    caller: &Caller,
) -> OperatorChange {
    let WebhookChanges { url, types, name, enabled, .. } = changes;
    let webhook = WebhookConfig {
        version: old.version.saturating_add(1),
        is_trusted: if url.is_some() { caller.is_admin } else { old.is_trusted },
        name: name.or(old.name),
        url: url.unwrap_or(old.url),
        types: types.unwrap_or(old.types),
        enabled: enabled.unwrap_or(old.enabled),
        ..old
    };
    OperatorChange::WebhookSaved { webhook: Arc::new(webhook), data: secret }
}
