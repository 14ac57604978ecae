//! The tenant's webhooks.

use std::time::Duration;

use sandfleet_events::{IssuedWebhook, NewWebhook, Page, Webhook, WebhookChanges, WebhookId};

use super::{Client, ClientError};
use crate::webhook_verbs::{ListWebhooksRequest, NamedWebhook, UpdateWebhookRequest};

impl Client {
    /// The answer has the secret that signs its deliveries, which nothing gives again. Nobody on the bus is an admin, so
    /// the URL must lead to a public address, or to one that the operator allows.
    pub async fn create_webhook(&self, webhook: NewWebhook) -> Result<IssuedWebhook, ClientError> {
        self.request("create_webhook", &webhook, Duration::ZERO).await
    }

    pub async fn get_webhook(&self, id: &WebhookId) -> Result<Webhook, ClientError> {
        self.request("get_webhook", &NamedWebhook { id: id.clone() }, Duration::ZERO).await
    }

    /// One page holds them all.
    pub async fn list_webhooks(&self) -> Result<Page<Webhook>, ClientError> {
        self.request("list_webhooks", &ListWebhooksRequest {}, Duration::ZERO).await
    }

    /// What waits is tried again at once.
    pub async fn update_webhook(
        &self,
        id: &WebhookId,
        changes: WebhookChanges,
    ) -> Result<Webhook, ClientError> {
        self.request("update_webhook", &UpdateWebhookRequest { id: id.clone(), changes }, Duration::ZERO)
            .await
    }

    /// The events that wait for it are dropped.
    pub async fn delete_webhook(&self, id: &WebhookId) -> Result<Webhook, ClientError> {
        self.request("delete_webhook", &NamedWebhook { id: id.clone() }, Duration::ZERO).await
    }
}
