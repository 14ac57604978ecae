//! What an agent remembers for the sake of a region that is restored from a backup.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{SandboxSpec, TenantId, Timestamp, Uid};

/// Whose a sandbox is. An agent keeps it as it is, and gives it back when asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Tenancy {
    pub tenant: TenantId,
    /// When an earlier tenant of this name was last deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// When the sandbox was claimed. The key of its access tokens depends on that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_at: Option<Timestamp>,
    /// Shows that a leader gave the sandbox the `egress.headers` of its spec.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress_proof: Option<crate::Digest>,
}

impl Tenancy {
    pub fn new(tenant: TenantId, since: Option<Timestamp>) -> Self {
        Self { tenant, since, created_at: None, egress_proof: None }
    }
}

/// What a sandbox was started with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Origin {
    pub tenancy: Tenancy,
    /// Without the values of its `env`.
    pub spec: Arc<SandboxSpec>,
}

impl Origin {
    /// Takes the values of `env` out.
    pub fn new(tenancy: Tenancy, mut spec: Arc<SandboxSpec>) -> Self {
        if !spec.env.is_empty() {
            let redacted = spec.env.redacted();
            Arc::make_mut(&mut spec).env = redacted;
        }
        Self { tenancy, spec }
    }
}

/// The answer to `recall` in a `roster` order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Recollection {
    /// Those that it holds, or as many as fit the message. The rest are asked for again.
    pub living: Vec<Living>,
    /// Those that it has started, and holds no more.
    pub finished: Vec<Finished>,
    /// What `revoked` orders have told it.
    pub revocations: Vec<Uid>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Living {
    pub uid: Uid,
    /// None if its `start` order had no `tenancy`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

impl Living {
    pub fn new(uid: Uid, origin: Option<Origin>) -> Self {
        Self { uid, origin }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Finished {
    pub uid: Uid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
}

impl Finished {
    pub fn new(uid: Uid, exit_code: Option<i32>) -> Self {
        Self { uid, exit_code }
    }
}
