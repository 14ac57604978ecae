//! Events as the feed shows them: flat, numbered and filtered.

mod later;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::fields::object;
use crate::frame::{Frame, Head};
use crate::growing::growing;
use crate::{
    ApiError, Event, OperatorChange, PoolId, RegionChange, SandboxId, TenantId, Timestamp, WorkerId, excerpt,
};

growing! {
    /// One event of the feed.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct FeedItem {
        pub index: u64,
        /// When its frame was written.
        pub at: Timestamp,
        /// Such as `SandboxBound`.
        #[serde(rename = "type")]
        pub kind: String,
        /// What it is about (`sandbox`, `tenant`, `worker`, `uid`, `pool`), and the fields of its type.
        #[serde(flatten)]
        #[schema(value_type = std::collections::HashMap<String, Value>)]
        pub fields: Map<String, Value>,
    }
}

impl FeedItem {
    /// Tokens' digests and a restore's data are left out.
    #[doc(hidden)]
    pub fn new(index: u64, at: Timestamp, event: &Event) -> Self {
        let mut fields = match event {
            Event::Region(change) => variant_fields(object(change)),
            Event::Operator(event) => object(event),
            Event::Pool(event) => object(event),
            Event::Worker(event) => object(event),
            Event::Sandbox(event) => object(event),
        };
        if let Some(Value::Object(change)) = fields.shift_remove("change") {
            fields.extend(variant_fields(change));
        }
        Self::without_secrets(index, at, event.kind().to_owned(), fields)
    }

    fn without_secrets(index: u64, at: Timestamp, kind: String, mut fields: Map<String, Value>) -> Self {
        fields.retain(|name, _| !matches!(name.as_str(), "digest" | "data"));
        crate::egress::hide_values(&mut fields);
        Self { index, at, kind, fields }
    }
}

/// Takes `{"Variant": fields}` apart.
fn variant_fields(variant: Map<String, Value>) -> Map<String, Value> {
    match variant.into_values().next() {
        Some(Value::Object(fields)) => fields,
        _ => unreachable!("every variant has braces"),
    }
}

/// Which events to show. An event must pass every filter that is set.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct FeedFilter {
    kinds: Vec<&'static str>,
    pub tenant: Option<TenantId>,
    pub sandbox: Option<SandboxId>,
    pub worker: Option<WorkerId>,
    pub pool: Option<PoolId>,
}

impl FeedFilter {
    /// Adds a type to those shown. `SandboxBound` and `sandbox_bound` are the same.
    pub fn allow_kind(&mut self, name: &str) -> Result<(), ApiError> {
        let wanted = name.trim().replace('_', "");
        let kind = Event::kinds().find(|kind| kind.eq_ignore_ascii_case(&wanted)).ok_or_else(|| {
            let known = Event::kinds().collect::<Vec<_>>().join(", ");
            ApiError::invalid(format!("{} is not a type of event: use one of {known}", excerpt(name)))
        })?;
        self.kinds.push(kind);
        Ok(())
    }

    /// The events of `frame` after index `cursor` that pass. The cursor moves to the frame's end.
    #[doc(hidden)]
    pub fn select(&self, frame: &Frame, cursor: &mut u64) -> Vec<FeedItem> {
        let after = *cursor;
        *cursor = after.max(Head::of(frame).index);
        let wanted = frame.indexed().filter(|&(index, event)| index > after && self.passes(event));
        wanted.map(|(index, event)| FeedItem::new(index, frame.at, event)).collect()
    }

    #[doc(hidden)]
    pub fn passes(&self, event: &Event) -> bool {
        fn allows<T: PartialEq>(wanted: Option<&T>, found: Option<&T>) -> bool {
            wanted.is_none() || wanted == found
        }
        let (tenant, sandbox, worker, pool) = self.subjects_of(event);
        (self.kinds.is_empty() || self.kinds.contains(&event.kind()))
            && allows(self.tenant.as_ref(), tenant)
            && allows(self.sandbox.as_ref(), sandbox)
            && allows(self.worker.as_ref(), worker)
            && allows(self.pool.as_ref(), pool)
    }

    /// The one tenant whose feed shows the event.
    #[doc(hidden)]
    pub fn tenant_of(event: &Event) -> Option<TenantId> {
        Self::default().subjects_of(event).0.cloned()
    }

    pub(crate) fn kinds(&self) -> &[&'static str] {
        &self.kinds
    }

    fn subjects_of<'a>(
        &'a self,
        event: &'a Event,
    ) -> (Option<&'a TenantId>, Option<&'a SandboxId>, Option<&'a WorkerId>, Option<&'a PoolId>) {
        match event {
            Event::Region(RegionChange::ClaimRefused { tenant, sandbox, .. }) => {
                (Some(tenant), sandbox.as_ref(), None, None)
            }
            Event::Region(RegionChange::ClaimSpilled { tenant, sandbox, .. }) => {
                (Some(tenant), Some(sandbox), None, None)
            }
            Event::Region(
                RegionChange::LeaderElected { .. }
                | RegionChange::TokenSeeded { .. }
                | RegionChange::EndedSandboxesDropped { .. }
                | RegionChange::DecisionsPublished { .. }
                | RegionChange::RevisionRaised { .. },
            ) => (None, None, None, None),
            Event::Operator(event) => match &event.change {
                OperatorChange::LinkCreated { link, .. } | OperatorChange::LinkRevoked { link } => {
                    (Some(&link.tenant), Some(&link.sandbox), None, None)
                }
                OperatorChange::TemplateSaved { template } => (template.tenant.as_ref(), None, None, None),
                OperatorChange::TemplateDeleted { template } => (template.tenant.as_ref(), None, None, None),
                OperatorChange::VolumeCreated { tenant, .. }
                | OperatorChange::VolumeDeleted { tenant, .. } => (Some(tenant), None, None, None),
                OperatorChange::SecretSaved { secret, .. } => (Some(&secret.tenant), None, None, None),
                OperatorChange::SecretDeleted { tenant, .. }
                | OperatorChange::ManifestSaved { tenant, .. }
                | OperatorChange::ManifestDeleted { tenant, .. } => (Some(tenant), None, None, None),
                OperatorChange::BuildCreated { build } => (Some(&build.tenant), None, None, None),
                OperatorChange::BuildStarted { tenant, .. }
                | OperatorChange::BuildResumed { tenant, .. }
                | OperatorChange::BuildCancelled { tenant, .. }
                | OperatorChange::BuildCached { tenant, .. }
                | OperatorChange::BuildEnded { tenant, .. }
                | OperatorChange::BuildsPruned { tenant, .. } => (Some(tenant), None, None, None),
                OperatorChange::WebhookSaved { webhook, .. } => (webhook.tenant.as_ref(), None, None, None),
                OperatorChange::WebhookDeleted { webhook } => (webhook.tenant.as_ref(), None, None, None),
                OperatorChange::SchedulerConfigured { .. }
                | OperatorChange::WebhooksProgressed { .. }
                | OperatorChange::AutopilotConfigured { .. }
                | OperatorChange::TenantConfigured { .. }
                | OperatorChange::TenantDeleted { .. }
                | OperatorChange::TokenCreated { .. }
                | OperatorChange::TokenRevoked { .. }
                | OperatorChange::UploadStarted { .. }
                | OperatorChange::UploadVerified { .. }
                | OperatorChange::UploadEnded { .. }
                | OperatorChange::SnapshotStarted { .. }
                | OperatorChange::SnapshotCaptured { .. }
                | OperatorChange::SnapshotTakenOver { .. }
                | OperatorChange::SnapshotEnded { .. }
                | OperatorChange::VolumeFilesRemoved { .. }
                | OperatorChange::VolumeStoreChosen { .. }
                | OperatorChange::PartsCollected { .. }
                | OperatorChange::PeerRemoved { .. }
                | OperatorChange::KeysChanged { .. }
                | OperatorChange::StoreFilling { .. }
                | OperatorChange::LogTrimmed { .. }
                | OperatorChange::LogPadded { .. }
                | OperatorChange::RestoreChunk { .. }
                | OperatorChange::RestoreEnv { .. }
                | OperatorChange::Restored { .. }
                | OperatorChange::HeldApproved { .. } => (None, None, None, None),
            },
            Event::Pool(event) => {
                let machine = self.worker.as_ref().filter(|id| event.change.machines().contains(id));
                (None, None, machine, Some(&event.pool))
            }
            Event::Worker(event) => (None, None, Some(&event.worker), Some(&event.pool)),
            Event::Sandbox(event) => {
                (Some(&event.tenant), Some(&event.sandbox), event.worker.as_ref(), Some(&event.pool))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{WorkerChange, WorkerEvent, WorkerUid};

    fn raised() -> Event {
        let change = WorkerChange::EpochRaised { epoch: 5.into() };
        WorkerEvent {
            worker: "w1".parse().unwrap(),
            uid: WorkerUid::new(1),
            pool: PoolId::default(),
            asked_by: None,
            change,
        }
        .into()
    }

    #[test]
    fn an_item_is_flat() {
        assert_eq!(
            serde_json::to_value(FeedItem::new(7, Timestamp::from_millis(0), &raised())).unwrap(),
            json!({"index": 7, "at": "1970-01-01T00:00:00Z", "type": "WorkerEpochRaised", "worker": "w1",
                   "uid": "0000000000000001", "pool": "default", "epoch": 5})
        );
    }

    #[test]
    fn a_tenant_sees_only_its_own_templates() {
        let filter = FeedFilter { tenant: "a".parse().ok(), ..FeedFilter::default() };
        let shown = ["a", "b", ""].map(|tenant| {
            let template = crate::TemplateKey { name: "t".parse().unwrap(), tenant: tenant.parse().ok() };
            filter.passes(&OperatorChange::TemplateDeleted { template }.asked_by(None))
        });
        assert_eq!(shown, [true, false, false]);
    }

    #[test]
    fn an_event_must_pass_every_filter() {
        let mut filter = FeedFilter { worker: "w1".parse().ok(), ..FeedFilter::default() };
        filter.allow_kind("worker_epoch_raised").unwrap();
        assert!(filter.passes(&raised()));
        filter.sandbox = "a".parse().ok();
        assert!(!filter.passes(&raised()));
        assert!(filter.allow_kind("Nonsense").is_err());
    }
}
