//! Tenants, and what each may have.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::claim::MAX_PRIORITY;
use crate::resources::within;
use crate::{ApiError, PoolId, TenantId, Versioned};

const MAX_POOLS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Tenant {
    pub id: TenantId,
    pub usage: Usage,
    #[serde(flatten)]
    pub limits: Versioned<TenantLimits>,
}

impl Tenant {
    pub fn new(id: TenantId, usage: Usage, limits: Versioned<TenantLimits>) -> Self {
        Self { id, usage, limits }
    }
}

/// Null means no limit. Lowering one ends no sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TenantLimits {
    pub max_sandboxes: Option<u64>,
    pub max_cpu_millis: Option<u64>,
    pub max_memory_mib: Option<u64>,
    /// Claims that found no room.
    pub max_waiting: Option<u64>,
    #[schema(minimum = 1, maximum = 100)]
    pub max_priority: u32,
    /// The pools that it may claim in.
    #[schema(max_items = 64)]
    pub pools: Option<Vec<PoolId>>,
}

impl Default for TenantLimits {
    fn default() -> Self {
        let (max_sandboxes, max_cpu_millis, max_memory_mib, pools) = Default::default();
        // The queue is the one thing that a tenant could fill at no cost.
        let max_waiting = Some(1000);
        Self { max_sandboxes, max_cpu_millis, max_memory_mib, max_waiting, max_priority: MAX_PRIORITY, pools }
    }
}

impl TenantLimits {
    /// Refuses values that could not work, by their key.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        if self.pools.as_ref().is_some_and(|pools| pools.len() > MAX_POOLS) {
            return Err(ApiError::invalid(format!(
                "pools: are too many: name at most {MAX_POOLS}, or send null"
            )));
        }
        within("max_priority", self.max_priority, 1, MAX_PRIORITY).map(drop)
    }
}

/// What a tenant's live sandboxes take, waiting claims included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Usage {
    pub sandboxes: u64,
    pub cpu_millis: u64,
    pub memory_mib: u64,
}
