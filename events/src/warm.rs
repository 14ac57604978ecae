//! Warm pools: sandboxes that are started ahead of their claims.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::shortened;
use crate::growing::growing;
use crate::{Pin, Resources, Template, TemplateId, TemplateKey, TenantId};

const MAX_TROUBLE_CHARS: usize = 300;

growing! {
    /// So many warm sandboxes of one template: all that it asks for, or one worker's part of them.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct WarmShare {
        pub template: TemplateKey,
        pub pin: Pin,
        /// Of each.
        pub size: Resources,
        /// How far the template's claims burst. A virtual machine must boot with that many CPUs.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub cpu_max_millis: Option<u32>,
        pub count: u32,
    }
}

impl WarmShare {
    #[doc(hidden)]
    pub fn all_of(template: &Template) -> Self {
        let settings = &template.settings;
        Self {
            template: template.key(),
            pin: template.pin(),
            size: settings.size(),
            cpu_max_millis: settings.cpu_max_millis,
            count: settings.warm,
        }
    }

    /// Whether the two differ at most in their counts.
    #[doc(hidden)]
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.template, self.pin, self.size) == (&other.template, other.pin, other.size)
            && self.cpu_max_millis == other.cpu_max_millis
    }

    /// The room that they all take.
    #[doc(hidden)]
    pub fn room(shares: &[Self]) -> Resources {
        shares.iter().fold(Resources::default(), |sum, share| sum + share.size.times(share.count))
    }
}

growing! {
    /// What a heartbeat says of its agent's warm sandboxes.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    #[serde(default)]
    pub struct WarmStock {
        /// That of the latest `warm` order, or 0.
        pub version: u64,
        /// How many it has, with those that are being started or removed.
        pub held: u32,
        /// How many a claim could take now, for each share of that order.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ready: Vec<u32>,
        /// Why one failed to start, while it waits to try again.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub trouble: Option<String>,
    }
}

impl WarmStock {
    /// Cut short and quoted, with control characters escaped.
    #[doc(hidden)]
    pub fn quoted_trouble(&self) -> Option<String> {
        self.trouble.as_deref().map(|trouble| format!("{:?}", shortened(trouble, MAX_TROUBLE_CHARS)))
    }
}

growing! {
    /// One template's warm sandboxes, as a pool's plan shows them.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct WarmPool {
        pub template: TemplateId,
        pub tenant: Option<TenantId>,
        /// What the template asks for.
        pub wanted: u32,
        /// How many of those workers have room for, and have been told to keep.
        pub placed: u32,
        /// How many of those a claim could take now.
        pub ready: u32,
    }
}
