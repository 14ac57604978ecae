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
    /// What its checkpoints take in the blob store. What several share counts once.
    #[serde(default)]
    pub checkpoint_bytes: u64,
    #[serde(flatten)]
    pub limits: Versioned<TenantLimits>,
}

impl Tenant {
    pub fn new(id: TenantId, usage: Usage, limits: Versioned<TenantLimits>) -> Self {
        Self { id, usage, checkpoint_bytes: 0, limits }
    }
}

/// Null means no limit. Lowering one ends no sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TenantLimits {
    /// Live sandboxes, waiting claims included. A claim past this gets 429 `quota`.
    pub max_sandboxes: Option<u64>,
    /// The CPU that those sandboxes are promised together, in thousandths. A claim whose `cpu_max_millis` is above
    /// this gets 403.
    pub max_cpu_millis: Option<u64>,
    /// A claim whose `cpu_max_millis` is over this many times its `cpu_millis` gets 403. With 1, none bursts.
    #[schema(minimum = 1)]
    pub max_burst_factor: Option<u32>,
    /// The memory of those sandboxes together. A claim whose `memory_max_mib` is above this gets 403.
    pub max_memory_mib: Option<u64>,
    /// What its snapshots, forks and checkpoints may take in the blob store. With null, `images.max_tenant_mib`.
    pub max_stored_mib: Option<u64>,
    /// The `size_mib` of its volumes together. A volume past this gets 429 `quota`.
    pub max_volume_mib: Option<u64>,
    /// Claims that wait for room. A further one that finds no room gets 429 `quota`.
    pub max_waiting: Option<u64>,
    /// A claim of higher priority gets 403. This also lowers the default priority of 50.
    #[schema(minimum = 1, maximum = 100)]
    pub max_priority: u32,
    /// The pools that the tenant may claim in. A claim for another gets 403.
    #[schema(max_items = 64)]
    pub pools: Option<Vec<PoolId>>,
    /// Requests on each server and in each lane. The work queue counts as a lane.
    #[schema(minimum = 1)]
    pub max_requests_per_second: Option<u64>,
    /// The bodies of those requests, other than files and ports.
    #[schema(minimum = 1)]
    pub max_mib_per_second: Option<u64>,
    /// HTTP connections to each server, and apart from those, connections to NATS.
    #[schema(minimum = 1)]
    pub max_connections: Option<u64>,
}

impl Default for TenantLimits {
    fn default() -> Self {
        Self {
            max_sandboxes: None,
            max_cpu_millis: None,
            max_burst_factor: None,
            max_memory_mib: None,
            max_stored_mib: None,
            max_volume_mib: None,
            // A tenant could fill the queue at no cost.
            max_waiting: Some(1000),
            max_priority: MAX_PRIORITY,
            pools: None,
            max_requests_per_second: Some(100_000),
            max_mib_per_second: Some(128),
            max_connections: Some(8192),
        }
    }
}

impl TenantLimits {
    /// The highest `cpu_max_millis` of a sandbox that is promised `cpu_millis`.
    #[doc(hidden)]
    pub fn most_cpu_max(&self, cpu_millis: u32) -> u32 {
        let by_quota = self.max_cpu_millis.and_then(|most| most.try_into().ok()).unwrap_or(u32::MAX);
        let by_factor = self.max_burst_factor.map_or(u32::MAX, |factor| factor.saturating_mul(cpu_millis));
        by_quota.min(by_factor).max(cpu_millis)
    }

    /// Refuses values that could not work, by their key.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        if self.pools.as_ref().is_some_and(|pools| pools.len() > MAX_POOLS) {
            return Err(ApiError::invalid(format!(
                "pools: are too many: name at most {MAX_POOLS}, or send null"
            )));
        }
        for (key, limit) in [
            ("max_requests_per_second", self.max_requests_per_second),
            ("max_mib_per_second", self.max_mib_per_second),
            ("max_connections", self.max_connections),
        ] {
            if limit == Some(0) {
                return Err(ApiError::invalid(format!(
                    "{key}: 0 would keep the tenant from renewing its leases: send 1 or more, or null, which the CLI calls none"
                )));
            }
        }
        within("max_burst_factor", self.max_burst_factor.unwrap_or(1), 1, u32::MAX)?;
        within("max_priority", self.max_priority, 1, MAX_PRIORITY).map(drop)
    }
}

/// What a tenant's live sandboxes take, waiting claims included. A hibernated one takes no CPU or memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Usage {
    pub sandboxes: u64,
    pub cpu_millis: u64,
    pub memory_mib: u64,
}
