//! Reads of the scheduler's and autopilot's settings, and of the tenants.

use std::sync::RwLockReadGuard;

use sandfleet_events::{
    ApiError, AutopilotSettings, Page, SchedulerSettings, Tenant, TenantId, TenantLimits, Token, Versioned,
};

use super::View;
use crate::state::controls::Controls;
use crate::state::locks::read;

impl View {
    /// Whether creating this tenant would give it the name of an earlier one.
    pub fn would_reuse(&self, name: &TenantId) -> bool {
        let controls = self.controls();
        !controls.tenants.contains_key(name) && controls.may_have_been_deleted(name)
    }

    /// The last event that this token must not see, because it may be that of an earlier tenant of its name.
    pub fn hidden_through(&self, token: &Token) -> u64 {
        let controls = self.controls();
        token
            .tenant
            .as_ref()
            .and_then(|name| controls.deletions.get(name))
            .map_or(0, |deletion| deletion.index)
    }

    /// Tells apart the tenants that have had one name. It is 0 for the first.
    pub fn last_deletion(&self, name: &TenantId) -> u64 {
        self.controls().deletions.get(name).map_or(0, |deletion| deletion.index)
    }

    pub(crate) fn controls(&self) -> RwLockReadGuard<'_, Controls> {
        read(&self.controls)
    }

    pub fn scheduler(&self) -> Versioned<SchedulerSettings> {
        self.controls().scheduler.clone()
    }

    pub fn autopilot(&self) -> Versioned<AutopilotSettings> {
        self.controls().autopilot.clone()
    }

    /// None for a tenant that was never created, which has no limits.
    pub fn limits_of(&self, tenant: &TenantId) -> Option<TenantLimits> {
        self.controls().tenants.get(tenant).map(|limits| limits.settings.clone())
    }

    pub fn tenant(&self, id: &TenantId) -> Result<Tenant, ApiError> {
        Ok(self.show_tenant(id, self.controls().tenant(id)?))
    }

    fn show_tenant(&self, id: &TenantId, limits: &Versioned<TenantLimits>) -> Tenant {
        let mut tenant = Tenant::new(id.clone(), self.usage_of(id), limits.clone());
        tenant.checkpoint_bytes = self.checkpoint_bytes(id);
        tenant
    }

    /// In the order of their names.
    pub fn list_tenants(
        &self,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Tenant>, ApiError> {
        let (paging, controls) = (self.paging::<TenantId>(page_size, page_token)?, self.controls());
        let show =
            |(id, limits): (&TenantId, &Versioned<TenantLimits>)| (id.clone(), self.show_tenant(id, limits));
        Ok(paging.fill(controls.tenants.range(paging.rest()).map(show)))
    }
}
