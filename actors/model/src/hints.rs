//! What the Workers and Sandboxes need to know of the Region's state.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandfleet_events::agent::Tenancy;
use sandfleet_events::{SandboxUid, TenantId};

use crate::state::deletions::Deletions;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    pub(crate) deletions: Deletions,
    /// As they are committed.
    pub(crate) secrets: Arc<crate::state::secrets::Secrets>,
    /// The claims that were held when this term began.
    pub(crate) held_claims: Arc<[SandboxUid]>,
    /// The tenants whose tokens are all held back.
    pub(crate) locked_out: Arc<BTreeSet<TenantId>>,
    /// After a restore, an agent may yet bring a later copy of a sandbox that the log has as frozen or hibernated.
    pub(crate) awaits_agents: bool,
}

impl Hints {
    pub(crate) fn tenancy_of(&self, tenant: &TenantId) -> Tenancy {
        Tenancy::new(tenant.clone(), self.deletions.get(tenant).map(|deletion| deletion.at))
    }
}
