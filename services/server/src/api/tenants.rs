//! What the actors cannot see of a tenant: its claims on the work queue.

use sandfleet_events::{ApiError, TenantId};

use crate::errors::try_again;
use crate::state::Api;

impl Api {
    /// A queued claim names only a tenant, so it must not be left for the next one of that name.
    pub async fn check_queue_is_empty(&self, tenant: &TenantId) -> Result<(), ApiError> {
        if self.link()?.bus.has_queued_claims(tenant).await.map_err(try_again)? {
            return Err(ApiError::conflict(format!(
                "the work queue has claims for tenant {tenant}: try again once they are taken, and released"
            )));
        }
        Ok(())
    }

    /// Call this before anything that would create this tenant.
    pub async fn check_may_create(&self, tenant: &TenantId) -> Result<(), ApiError> {
        if self.view.would_reuse(tenant) { self.check_queue_is_empty(tenant).await } else { Ok(()) }
    }
}
