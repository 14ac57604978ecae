//! Changes to webhooks. With no tenant, a caller reaches them all, and a new one is an admin's.

use sandfleet_events::{
    ApiError, EncryptedSecret, Fields, IssuedWebhook, NewWebhook, SecretValue, TenantId, Uid, Webhook,
    WebhookChanges, WebhookId, WebhookKey, are_e2b_types,
};
use sandfleet_model::{Caller, Control, KeyChange, WebhookAction, WebhookRequest};

use crate::state::{Api, Freshness};
use crate::webhooks::{check_url, is_standard_secret, new_secret};

impl Api {
    pub async fn create_webhook(
        &self,
        caller: &Caller,
        tenant: Option<TenantId>,
        wanted: NewWebhook,
    ) -> Result<IssuedWebhook, ApiError> {
        let mut changes = self.checked(caller, wanted.into())?;
        let secret = changes.secret.take().unwrap_or_else(new_secret);
        let key = WebhookKey { tenant, id: Uid(rand::random()).into() };
        let encrypted =
            self.encrypted(caller, &key, changes.types.as_deref().unwrap_or_default(), &secret).await?;
        self.change_webhook(caller, &key, WebhookAction::Create(changes, encrypted)).await?;
        let webhook = self.view.webhook(key.tenant.as_ref(), &key.id)?;
        Ok(Fields::<IssuedWebhook> { webhook, secret }.into())
    }

    pub async fn update_webhook(
        &self,
        caller: &Caller,
        key: WebhookKey,
        changes: WebhookChanges,
    ) -> Result<Webhook, ApiError> {
        let mut changes = self.checked(caller, changes)?;
        let present = self.present_webhook(caller, key.tenant.as_ref(), &key.id).await?;
        let types = changes.types.as_deref().unwrap_or(&present.types);
        let encrypted = match changes.secret.take() {
            Some(secret) => Some(self.encrypted(caller, &key, types, &secret).await?),
            None => None,
        };
        self.change_webhook(caller, &key, WebhookAction::Update(changes, encrypted)).await?;
        self.view.webhook(key.tenant.as_ref(), &key.id)
    }

    /// Gives the webhook as it was.
    pub async fn delete_webhook(&self, caller: &Caller, key: WebhookKey) -> Result<Webhook, ApiError> {
        let webhook = self.present_webhook(caller, key.tenant.as_ref(), &key.id).await?;
        self.change_webhook(caller, &key, WebhookAction::Delete).await.map(|()| webhook)
    }

    /// A deposed leader's refusal could be stale, so one is given only after a fresh read.
    async fn present_webhook(
        &self,
        caller: &Caller,
        tenant: Option<&TenantId>,
        id: &WebhookId,
    ) -> Result<Webhook, ApiError> {
        self.fleet(caller).await?;
        self.read(Freshness::Fresh).await?.webhook(tenant, id)
    }

    fn checked(&self, caller: &Caller, changes: WebhookChanges) -> Result<WebhookChanges, ApiError> {
        let mut changes = changes.validate()?;
        changes.url = changes
            .url
            .take()
            .map(|url| check_url(&self.webhook_rules, &url, caller.is_admin))
            .transpose()?;
        Ok(changes)
    }

    async fn encrypted(
        &self,
        caller: &Caller,
        key: &WebhookKey,
        types: &[String],
        secret: &SecretValue,
    ) -> Result<EncryptedSecret, ApiError> {
        if !are_e2b_types(types) && !is_standard_secret(secret) {
            return Err(ApiError::invalid(
                "secret: must be whsec_ and then 24 to 64 bytes in base64: leave it out, and the server makes one",
            ));
        }
        if self.keys().current().is_none() {
            self.fleet(caller).await?.change_keys(KeyChange::Ensure).await?;
        }
        self.keys().encrypt_secret(&key.secret_owner(), secret, rand::random())
    }

    async fn change_webhook(
        &self,
        caller: &Caller,
        key: &WebhookKey,
        action: WebhookAction,
    ) -> Result<(), ApiError> {
        let request = WebhookRequest { tenant: key.tenant.clone(), id: key.id.clone(), action };
        self.fleet(caller).await?.control(Control::ChangeWebhook(Box::new(request))).await
    }
}
