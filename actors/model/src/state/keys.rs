//! The state's key ring. It has the keys only wrapped.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandfleet_events::{KeyRing, TenantId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct KeyRecord {
    pub ring: Arc<KeyRing>,
    /// Access tokens of revision 1 do not say which API key they came from, so a tenant's all end with any of its keys.
    pub without_earlier_access: BTreeSet<TenantId>,
}

impl KeyRecord {
    /// A restore loses no key. Where both have one, it keeps the later wrapping.
    pub(crate) fn with_those_of(mut self, backup: Self) -> Self {
        let ring = Arc::make_mut(&mut self.ring);
        for theirs in &backup.ring.data_keys {
            match ring.data_keys.iter_mut().find(|own| own.id == theirs.id) {
                Some(own) if own.rewraps < theirs.rewraps => own.clone_from(theirs),
                Some(_) => {}
                None => ring.data_keys.push(theirs.clone()),
            }
        }
        ring.data_keys.sort_by_key(|key| key.created_at);
        if ring.earlier_access_key.is_none() {
            ring.earlier_access_key.clone_from(&backup.ring.earlier_access_key);
        }
        self.without_earlier_access.extend(backup.without_earlier_access);
        self
    }
}
