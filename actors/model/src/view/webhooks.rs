//! The fold's part in webhooks, and reads of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfleet_events::{
    ApiError, EncryptedSecret, Event, FeedFilter, Fields, Page, TenantId, Timestamp, Webhook, WebhookConfig,
    WebhookFailure, WebhookId, WebhookKey, WebhookProgress,
};

use super::View;
use crate::state::asset_table::AssetTable;
use crate::state::backlogs::{Backlog, Backlogs, Message};
use crate::state::locks::{read, write};
use crate::state::webhooks::{WebhookRecord, Webhooks};

impl View {
    /// Call it before the state has the event. A tenant's webhook gets just what that tenant's feed shows.
    pub(super) fn queue_for_webhooks(&self, index: u64, at: Timestamp, event: &Event) {
        if self.controls().assets.webhooks.is_empty() {
            return;
        }
        let tenant = FeedFilter::tenant_of(event);
        self.queue(
            tenant.as_ref(),
            |webhook| webhook.wants(event.kind()),
            || Message::of_event(index, at, event),
        );
        if let Some(step) = self.lifecycle_of(event) {
            let message = || Message::of_lifecycle(index, at, &step);
            self.queue(Some(&step.sandbox.tenant), |webhook| webhook.names(step.kind()), message);
        }
    }

    fn queue(
        &self,
        tenant: Option<&TenantId>,
        wants: impl Fn(&WebhookConfig) -> bool,
        make: impl Fn() -> Arc<Message>,
    ) {
        let (webhooks, mut message) = (self.webhooks(), None);
        let of_tenant = tenant.into_iter().flat_map(|tenant| webhooks.owned_by(Some(tenant)));
        for webhook in webhooks.owned_by(None).chain(of_tenant).filter(|webhook| wants(&webhook.config)) {
            write(&self.backlogs).push(webhook.config.key(), message.get_or_insert_with(&make));
        }
    }

    fn change_webhooks(&self, change: impl FnOnce(&mut Webhooks)) {
        change(Arc::make_mut(&mut write(&self.controls).assets.webhooks));
    }

    pub(super) fn save_webhook(&self, config: &Arc<WebhookConfig>, secret: &EncryptedSecret) {
        let record = Arc::new(WebhookRecord { config: Arc::clone(config), secret: secret.clone() });
        self.change_webhooks(|webhooks| drop(webhooks.0.insert(config.key(), record)));
        write(&self.backlogs).forget_failure(&config.key());
    }

    pub(super) fn delete_webhook(&self, key: &WebhookKey) {
        self.change_webhooks(|webhooks| drop(webhooks.0.remove(key)));
        self.drop_backlogs_of_the_deleted();
    }

    pub(super) fn drop_backlogs_of_the_deleted(&self) {
        let webhooks = self.webhooks();
        write(&self.backlogs).keep_those_of(&webhooks);
    }

    /// The webhook may have been changed or deleted since the progress was made.
    pub(super) fn apply_progress(&self, progress: &WebhookProgress) {
        let Some(record) = self.webhooks().get(&progress.webhook).cloned() else { return };
        let is_current = record.config.version == progress.version;
        write(&self.backlogs).settle(progress, is_current);
        if is_current && progress.disables {
            let config = Arc::new(WebhookConfig { enabled: false, ..(*record.config).clone() });
            let disabled = Arc::new(WebhookRecord { config, secret: record.secret.clone() });
            self.change_webhooks(|webhooks| drop(webhooks.0.insert(progress.webhook.clone(), disabled)));
        }
    }

    /// It is another `Arc` after each change.
    pub fn webhooks(&self) -> Arc<Webhooks> {
        Arc::clone(&self.controls().assets.webhooks)
    }

    /// With no tenant, anyone's.
    pub fn webhook(&self, tenant: Option<&TenantId>, id: &WebhookId) -> Result<Webhook, ApiError> {
        Ok(self.show_webhook(&self.webhooks().find(tenant, id)?.config))
    }

    /// In the order of their ids. With no tenant, everyone's.
    pub fn list_webhooks(
        &self,
        tenant: Option<&TenantId>,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Webhook>, ApiError> {
        let (paging, webhooks) = (self.paging::<WebhookId>(page_size, page_token)?, self.webhooks());
        let by_id = |webhook: &Arc<WebhookRecord>| (webhook.config.id.clone(), Arc::clone(&webhook.config));
        let found: BTreeMap<_, _> = match tenant {
            Some(_) => webhooks.owned_by(tenant).map(by_id).collect(),
            None => webhooks.0.values().map(by_id).collect(),
        };
        Ok(paging
            .fill(found.range(paging.rest()).map(|(id, config)| (id.clone(), self.show_webhook(config)))))
    }

    fn show_webhook(&self, config: &WebhookConfig) -> Webhook {
        let status = read(&self.backlogs).get(&config.key()).map(Backlog::show).unwrap_or_default();
        let WebhookConfig { id, tenant, created_at, name, url, types, enabled, is_trusted, .. } =
            config.clone();
        Fields::<Webhook> { id, tenant, name, url, types, enabled, is_trusted, created_at, status }.into()
    }

    /// The webhooks that have gained a message since the last call. Only the leader's sender may ask.
    pub fn take_webhooks_with_news(&self) -> BTreeSet<WebhookKey> {
        std::mem::take(&mut write(&self.backlogs).grown)
    }

    /// The first `most` whose numbers are above `after`.
    pub fn pending_messages(&self, key: &WebhookKey, after: u64, most: usize) -> Vec<(u64, Arc<Message>)> {
        let backlogs = read(&self.backlogs);
        let Some(Backlog { messages, .. }) = backlogs.get(key) else { return Vec::new() };
        messages
            .range(messages.partition_point(|(number, _)| *number <= after)..)
            .take(most)
            .cloned()
            .collect()
    }

    pub fn webhook_failure(&self, key: &WebhookKey) -> Option<WebhookFailure> {
        read(&self.backlogs).get(key)?.failure.clone()
    }

    /// For a view that replays the past, and so sends nothing.
    pub fn forget_backlogs(&self) {
        *write(&self.backlogs) = Backlogs::default();
    }
}
