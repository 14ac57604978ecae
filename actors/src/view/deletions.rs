//! Tenants that were deleted, so that nothing of theirs reaches a later tenant of the same name.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{TenantId, Timestamp, Token};
use serde::{Deserialize, Serialize};

use super::{Controls, View, write};

/// Past this many names, the oldest that no tenant has is forgotten. Changing it changes what a log replays to.
const MAX_NAMES: usize = 100_000;

pub(crate) type Deletions = Arc<BTreeMap<TenantId, Deletion>>;

/// The last time that a name was given up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Deletion {
    pub at: Timestamp,
    /// The name's events up to this one are an earlier tenant's.
    pub index: u64,
}

impl Controls {
    pub(super) fn note_deletion(&mut self, tenant: &TenantId, deletion: Deletion) {
        let deletions = Arc::make_mut(&mut self.deletions);
        deletions.insert(tenant.clone(), deletion);
        if deletions.len() > MAX_NAMES {
            let unused = deletions.iter().filter(|(name, _)| !self.tenants.contains_key(name));
            let oldest = unused.min_by_key(|(_, deletion)| deletion.at).map(|(name, _)| name.clone());
            oldest.map(|name| deletions.remove(&name));
        }
    }

    /// Once names are being forgotten, any may have had a tenant.
    pub fn may_have_been_deleted(&self, tenant: &TenantId) -> bool {
        self.deletions.contains_key(tenant) || self.deletions.len() >= MAX_NAMES
    }
}

impl View {
    /// In revision 1 a deletion left the tenant's records, and an old log must replay as it did.
    pub(super) fn drop_records_of(&self, tenant: &TenantId) {
        if self.revision() >= 2 {
            self.sandboxes.drop_ended_of(tenant);
            write(&self.spills).forget_tenant(tenant);
        }
    }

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
}
