//! The view's scheduler and autopilot settings, tenants, tokens and templates.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLockReadGuard};

use sandfleet_events::{
    ApiError, AutopilotSettings, OperatorChange, Page, SchedulerSettings, Tenant, TenantId, TenantLimits,
    Timestamp, Versioned,
};

use super::tokens::Tokens;
use super::{Deletion, Deletions, Templates, View, read, write};

#[derive(Default)]
pub(crate) struct Controls {
    pub scheduler: Versioned<SchedulerSettings>,
    pub autopilot: Versioned<AutopilotSettings>,
    pub tenants: BTreeMap<TenantId, Versioned<TenantLimits>>,
    pub deletions: Deletions,
    pub tokens: Tokens,
    pub templates: Templates,
}

impl Controls {
    pub fn tenant(&self, id: &TenantId) -> Result<&Versioned<TenantLimits>, ApiError> {
        let missing =
            || ApiError::not_found(format!("there is no tenant {id}: list the tenants to see their names"));
        self.tenants.get(id).ok_or_else(missing)
    }
}

impl View {
    pub(super) fn apply_control(&self, index: u64, at: Timestamp, change: &OperatorChange) {
        let mut controls = write(&self.controls);
        match change {
            OperatorChange::SchedulerConfigured { settings } => {
                if controls.scheduler.settings.pause_placement && !settings.pause_placement {
                    write(&self.region).milestones.resumed_at = at;
                }
                controls.scheduler.set(settings.clone(), index);
            }
            OperatorChange::AutopilotConfigured { settings } => {
                controls.autopilot.set(settings.clone(), index)
            }
            OperatorChange::TenantConfigured { tenant, limits } => {
                controls.tenants.entry(tenant.clone()).or_default().set(limits.clone(), index);
            }
            OperatorChange::TenantDeleted { tenant } => {
                controls.tenants.remove(tenant);
                controls.note_deletion(tenant, Deletion { at, index });
                drop(controls);
                self.drop_records_of(tenant);
            }
            OperatorChange::HeldApproved { tokens, claims } => {
                tokens.iter().for_each(|token| controls.tokens.approve(token));
                if !claims.is_empty() {
                    write(&self.region).milestones.resumed_at = at;
                }
            }
            OperatorChange::TokenCreated { token, digest } => controls.tokens.create(token.clone(), *digest),
            OperatorChange::TokenRevoked { token } => controls.tokens.revoke(token),
            OperatorChange::TemplateSaved { template } => controls.templates.save(Arc::clone(template)),
            OperatorChange::TemplateDeleted { template } => controls.templates.delete(template),
            _ => {}
        }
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
        Ok(Tenant::new(id.clone(), self.usage_of(id), self.controls().tenant(id)?.clone()))
    }

    /// In the order of their names.
    pub fn list_tenants(
        &self,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Tenant>, ApiError> {
        let (paging, controls) = (self.paging::<TenantId>(page_size, page_token)?, self.controls());
        let show = |(id, limits): (&TenantId, &Versioned<TenantLimits>)| {
            (id.clone(), Tenant::new(id.clone(), self.usage_of(id), limits.clone()))
        };
        Ok(paging.fill(controls.tenants.range(paging.rest()).map(show)))
    }
}
