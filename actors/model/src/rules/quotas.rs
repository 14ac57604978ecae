//! What tenants have under way, and whether one may make another claim.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use sandfleet_events::{ApiError, ErrorCode, Resources, SandboxSpec, TenantId, TenantLimits, Usage};

use crate::rules::commands::batch::Batch;
use crate::state::sandboxes::tally;

/// What tenants with limits have claimed, and the view does not show yet.
#[derive(Clone, Default)]
pub(crate) struct Uncommitted(Arc<Mutex<HashMap<TenantId, Usage>>>);

impl Uncommitted {
    fn all(&self) -> MutexGuard<'_, HashMap<TenantId, Usage>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub fn of(&self, tenant: &TenantId) -> Usage {
        self.all().get(tenant).copied().unwrap_or_default()
    }

    /// The claim stops counting here in the very step in which the view starts to, so no claim counts twice.
    pub fn count_until_committed(&self, tenant: TenantId, size: Resources, batch: &mut Batch) {
        tally(&mut self.all(), &tenant, size, u64::saturating_add);
        let uncommitted = self.clone();
        batch.after_commit(move || tally(&mut uncommitted.all(), &tenant, size, u64::saturating_sub));
    }
}

/// `used` are what the tenant has already.
pub(crate) fn check_limits(
    tenant: &TenantId,
    limits: &TenantLimits,
    used: [Usage; 2],
    spec: &SandboxSpec,
) -> Result<(), ApiError> {
    let forbidden = |message| Err(ApiError::new(ErrorCode::Forbidden, message));
    if spec.priority > limits.max_priority {
        let (priority, most) = (spec.priority, limits.max_priority);
        return forbidden(format!(
            "priority: {priority} is above what tenant {tenant} may use: send {most} or less"
        ));
    }
    if let Some(pools) = limits.pools.as_ref().filter(|pools| !pools.contains(&spec.pool)) {
        let allowed = pools.iter().map(|pool| pool.as_str()).collect::<Vec<_>>().join(", ");
        return forbidden(format!("pool: tenant {tenant} may not use {}: use one of [{allowed}]", spec.pool));
    }
    if let Some((limit, most)) =
        spec.memory_max_mib.zip(limits.max_memory_mib).filter(|&(limit, most)| u64::from(limit) > most)
    {
        return forbidden(format!(
            "memory_max_mib: {limit} is above the quota of tenant {tenant}: send {most} or less"
        ));
    }
    let most = limits.most_cpu_max(spec.cpu_millis);
    if let Some(limit) = spec.cpu_max_millis.filter(|&limit| limit > most) {
        return forbidden(format!(
            "cpu_max_millis: {limit} is above what max_cpu_millis and max_burst_factor allow tenant {tenant}: \
             send {most} or less"
        ));
    }
    check_quotas(tenant, limits, used, spec.size())
}

/// A hibernated sandbox still counts as a sandbox, so its resume wants no slot.
pub(crate) fn check_quotas(
    tenant: &TenantId,
    limits: &TenantLimits,
    used: [Usage; 2],
    size: Resources,
) -> Result<(), ApiError> {
    let quotas = [
        ("sandboxes", limits.max_sandboxes, used.map(|used| used.sandboxes), size.slots),
        ("cpu_millis", limits.max_cpu_millis, used.map(|used| used.cpu_millis), size.cpu_millis),
        ("memory_mib", limits.max_memory_mib, used.map(|used| used.memory_mib), size.memory_mib),
    ];
    for (name, most, [committed, uncommitted], wanted) in
        quotas.into_iter().filter(|&(.., wanted)| wanted > 0)
    {
        let used = committed + uncommitted;
        if let Some(most) = most.filter(|&most| used + u64::from(wanted) > most) {
            return Err(ApiError::new(
                ErrorCode::Quota,
                format!(
                    "tenant {tenant} has {used} of its {most} {name}, and this claim needs {wanted}: \
                     release a sandbox, or have max_{name} raised"
                ),
            ));
        }
    }
    Ok(())
}

/// How many claims wait in all of a region's queues together.
#[derive(Default)]
pub(crate) struct Waiting {
    total: Cell<usize>,
    by_tenant: RefCell<HashMap<TenantId, u64>>,
}

impl Waiting {
    pub fn total(&self) -> usize {
        self.total.get()
    }

    pub fn of(&self, tenant: &TenantId) -> u64 {
        self.by_tenant.borrow().get(tenant).copied().unwrap_or(0)
    }

    pub fn add(&self, tenant: &TenantId) {
        self.total.update(|total| total + 1);
        *self.by_tenant.borrow_mut().entry(tenant.clone()).or_default() += 1;
    }

    pub fn remove(&self, tenant: &TenantId) {
        self.total.update(|total| total - 1);
        let mut by_tenant = self.by_tenant.borrow_mut();
        if let Some((tenant, count @ 2..)) = by_tenant.remove_entry(tenant) {
            by_tenant.insert(tenant, count - 1);
        }
    }
}
