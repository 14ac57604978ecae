//! Links, which open one port of a sandbox to a browser that has no token.

use std::num::NonZeroU16;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::{ApiError, LinkId, SandboxId, SandboxKey, TenantId, Timestamp, TokenId, Uid};

const DEFAULT_TTL_SECONDS: u64 = 3600;
const MAX_TTL_SECONDS: u64 = 30 * 86_400;

/// A request for a link. Every field is optional.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewLink {
    /// How long it works. 0 means the default, which is an hour.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 2592000)]
    pub ttl_seconds: Option<u64>,
    /// Show the program the link's own host name, and not `localhost`. The default is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_host: Option<bool>,
}

impl NewLink {
    #[doc(hidden)]
    pub fn checked_ttl(&self) -> Result<Duration, ApiError> {
        match self.ttl_seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TTL_SECONDS) {
            seconds @ ..=MAX_TTL_SECONDS => Ok(Duration::from_secs(seconds)),
            seconds => Err(ApiError::invalid(format!(
                "ttl_seconds: {seconds} is too long: use at most {MAX_TTL_SECONDS}, which is 30 days"
            ))),
        }
    }
}

growing! {
    /// A link, without its URL.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Link {
        pub id: LinkId,
        pub tenant: TenantId,
        pub sandbox: SandboxId,
        /// The sandbox's. A later sandbox of the same id does not get the link.
        pub uid: Uid,
        #[schema(value_type = u16, minimum = 1, maximum = 65535)]
        pub port: NonZeroU16,
        #[serde(default)]
        pub keep_host: bool,
        pub created_at: Timestamp,
        pub expires_at: Timestamp,
        /// The link ends with this token. Null if the servers' own login to NATS made it.
        pub created_by: Option<TokenId>,
    }
}

impl Link {
    #[doc(hidden)]
    pub fn sandbox_key(&self) -> SandboxKey {
        SandboxKey { tenant: self.tenant.clone(), id: self.sandbox.clone() }
    }
}

growing! {
    /// A link that has just been made.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct IssuedLink {
        /// Whoever has it can use the port. It cannot be shown again.
        pub url: String,
        #[serde(flatten)]
        pub link: Link,
    }
}
