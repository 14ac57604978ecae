//! The verbs for webhooks.

use async_nats::Message;
use sandfleet_bus::internal::{ListWebhooksRequest, NamedWebhook, UpdateWebhookRequest};
use sandfleet_events::{ApiError, Encoding, TenantId, WebhookKey};
use sandfleet_model::Caller;

use super::messages::decode;
use crate::state::{Api, Freshness};

pub(super) const VERBS: [&str; 5] =
    ["create_webhook", "get_webhook", "list_webhooks", "update_webhook", "delete_webhook"];

pub(super) async fn answer(
    api: &Api,
    caller: &Caller,
    tenant: TenantId,
    verb: &str,
    message: &Message,
) -> Result<Vec<u8>, ApiError> {
    let encoding = Encoding::of(&message.payload);
    let key = |id| WebhookKey { tenant: Some(tenant.clone()), id };
    let named = || decode(message).map(|NamedWebhook { id }| id);
    Ok(match verb {
        "create_webhook" => {
            encoding.encode(&api.create_webhook(caller, Some(tenant.clone()), decode(message)?).await?)
        }
        "get_webhook" => {
            encoding.encode(&api.read(Freshness::Fresh).await?.webhook(Some(&tenant), &named()?)?)
        }
        "list_webhooks" => {
            let ListWebhooksRequest {} = decode(message)?;
            encoding.encode(&api.read(Freshness::Fresh).await?.list_webhooks(Some(&tenant), None, None)?)
        }
        "update_webhook" => {
            let UpdateWebhookRequest { id, changes } = decode(message)?;
            encoding.encode(&api.update_webhook(caller, key(id), changes).await?)
        }
        _ => encoding.encode(&api.delete_webhook(caller, key(named()?)).await?),
    })
}
