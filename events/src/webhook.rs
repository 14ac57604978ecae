//! Webhooks: URLs that are sent the feed's events.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::VariantNames;
use utoipa::ToSchema;

use crate::event::NEVER_SENT;
use crate::growing::growing;
use crate::id::WebhookId;
use crate::lifecycle::LifecycleStep;
use crate::{ApiError, FeedFilter, SecretValue, TenantId, Timestamp};

const MAX_URL_BYTES: usize = 2048;
const MAX_NAME_BYTES: usize = 256;
const MAX_SECRET_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewWebhook {
    /// `https://` or `http://`. A tenant's must lead to a public address.
    pub url: String,
    /// Types of the feed's events, such as `SandboxEnded`. With none, all of them.
    #[serde(default)]
    pub types: Vec<String>,
    /// For people to read.
    #[serde(default)]
    pub name: Option<String>,
    /// The default is true.
    #[serde(default)]
    pub enabled: Option<bool>,
    /// `whsec_` and 24 to 64 bytes in base64. With none, the server makes one.
    #[serde(default)]
    pub secret: Option<SecretValue>,
}

impl NewWebhook {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), types: Vec::new(), name: None, enabled: None, secret: None }
    }
}

/// A field that is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct WebhookChanges {
    /// Events that wait go to the new URL.
    pub url: Option<String>,
    pub types: Option<Vec<String>>,
    pub name: Option<String>,
    /// While it is false, nothing is sent and no event is added. Those that wait are kept.
    pub enabled: Option<bool>,
    /// `whsec_` and 24 to 64 bytes in base64.
    pub secret: Option<SecretValue>,
}

impl From<NewWebhook> for WebhookChanges {
    fn from(NewWebhook { url, types, name, enabled, secret }: NewWebhook) -> Self {
        Self { url: Some(url), types: Some(types), name, enabled, secret }
    }
}

impl WebhookChanges {
    /// Refuses what is too long, and spells the types as the feed does.
    #[doc(hidden)]
    pub fn validate(self) -> Result<Self, ApiError> {
        for (field, text, most) in [
            ("url", self.url.as_deref(), MAX_URL_BYTES),
            ("name", self.name.as_deref(), MAX_NAME_BYTES),
            ("secret", self.secret.as_ref().map(SecretValue::expose), MAX_SECRET_BYTES),
        ] {
            if let Some(bytes) = text.map(str::len).filter(|bytes| !(1..=most).contains(bytes)) {
                return Err(ApiError::invalid(format!("{field}: has {bytes} bytes: send 1 to {most}")));
            }
        }
        let types = self.types.as_deref().map(known_types).transpose();
        Ok(Self { types: types.map_err(|error| ApiError::invalid(format!("types: {error}")))?, ..self })
    }
}

fn is_e2b_type(name: &str) -> bool {
    LifecycleStep::VARIANTS.contains(&name)
}

fn known_types(names: &[String]) -> Result<Vec<String>, ApiError> {
    let mut filter = FeedFilter::default();
    let mut of_e2b = BTreeSet::new();
    for name in names {
        if is_e2b_type(name.trim()) {
            of_e2b.insert(name.trim());
        } else {
            filter.allow_kind(name)?;
        }
    }
    let of_feed: BTreeSet<_> = filter.kinds().iter().copied().collect();
    if let Some(kind) = of_feed.iter().find(|kind| NEVER_SENT.contains(kind)) {
        return Err(ApiError::invalid(format!("{kind} is never sent to a webhook: leave it out")));
    }
    if !of_e2b.is_empty() && !of_feed.is_empty() {
        return Err(ApiError::invalid(
            "E2B's events have another form than the feed's: use a webhook for each",
        ));
    }
    Ok(of_e2b.into_iter().chain(of_feed).map(str::to_owned).collect())
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Webhook {
        pub id: WebhookId,
        /// With none it is an admin's, and gets the events of every tenant and of the fleet.
        pub tenant: Option<TenantId>,
        pub name: Option<String>,
        pub url: String,
        /// With none, all of them.
        pub types: Vec<String>,
        pub enabled: bool,
        /// An admin gave the URL, so it may lead to any address.
        pub is_trusted: bool,
        pub created_at: Timestamp,
        pub status: WebhookStatus,
    }
}

impl Webhook {
    /// Whether it is sent E2B's events, in E2B's form.
    #[doc(hidden)]
    pub fn is_e2b(&self) -> bool {
        are_e2b_types(&self.types)
    }
}

#[doc(hidden)]
pub fn are_e2b_types(types: &[String]) -> bool {
    types.first().is_some_and(|name| is_e2b_type(name))
}

growing! {
    /// How deliveries have gone. It is up to a second behind.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct WebhookStatus {
        /// How many events wait.
        pub pending: u64,
        pub oldest_pending_at: Option<Timestamp>,
        pub delivered: u64,
        /// How many events were given up, because too many waited or the receiver refused them for 3 days.
        pub dropped: u64,
        /// No event with a later index was given up. The feed has them for as long as the log does.
        pub last_dropped_index: Option<u64>,
        /// Set if the last attempt failed: when the first in that row did.
        pub failing_since: Option<Timestamp>,
        /// Why it failed.
        pub message: Option<String>,
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct IssuedWebhook {
        #[serde(flatten)]
        pub webhook: Webhook,
        /// It signs the deliveries, and is shown only this once.
        pub secret: SecretValue,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Event;

    fn types(names: &str) -> Result<String, String> {
        let names: Vec<_> = names.split(' ').map(str::to_owned).collect();
        known_types(&names).map(|types| types.join(" ")).map_err(|error| error.message)
    }

    #[test]
    fn types_are_spelt_as_in_the_feed_and_are_of_one_form() {
        assert_eq!(types("sandbox_ended SandboxEnded workerlost").unwrap(), "SandboxEnded WorkerLost");
        assert_eq!(types("sandbox.lifecycle.killed").unwrap(), "sandbox.lifecycle.killed");
        for names in ["Nonsense", "sandbox.lifecycle.killed SandboxEnded", "WebhooksProgressed"] {
            assert!(types(names).is_err(), "{names}");
        }
        assert!(NEVER_SENT.iter().all(|name| Event::kinds().any(|kind| kind == *name)));
    }
}
