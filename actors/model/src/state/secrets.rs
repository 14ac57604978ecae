//! The tenants' secrets, encrypted.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{ApiError, EncryptedSecret, Secret, SecretName, TenantId};
use serde::{Deserialize, Serialize};

use super::asset_table::{AssetTable, IsGone};

/// It is replaced whenever one of them changes, so its address tells whether any has.
pub type TenantSecrets = Arc<BTreeMap<SecretName, Arc<StoredSecret>>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Secrets(BTreeMap<TenantId, TenantSecrets>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredSecret {
    pub about: Secret,
    pub value: EncryptedSecret,
}

impl Secrets {
    pub fn of(&self, tenant: &TenantId) -> Option<&TenantSecrets> {
        self.0.get(tenant)
    }

    pub fn find(&self, tenant: &TenantId, name: &SecretName) -> Option<&Arc<StoredSecret>> {
        self.of(tenant)?.get(name)
    }

    pub fn get(&self, tenant: &TenantId, name: &SecretName) -> Result<&Arc<StoredSecret>, ApiError> {
        self.find(tenant, name).ok_or_else(|| {
            ApiError::not_found(format!("there is no secret {name}: list the secrets to see their names"))
        })
    }

    pub fn save(&mut self, secret: Arc<StoredSecret>) {
        let own = self.0.entry(secret.about.tenant.clone()).or_default();
        Arc::make_mut(own).insert(secret.about.name.clone(), secret);
    }

    pub fn delete(&mut self, tenant: &TenantId, name: &SecretName) {
        let Some(own) = self.0.get_mut(tenant) else { return };
        Arc::make_mut(own).remove(name);
        if own.is_empty() {
            self.0.remove(tenant);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<StoredSecret>> {
        self.0.values().flat_map(|own| own.values())
    }
}

/// Whether nothing has changed between two looks at one tenant's secrets.
pub(crate) fn is_same(before: Option<&TenantSecrets>, after: Option<&TenantSecrets>) -> bool {
    before.map(Arc::as_ptr) == after.map(Arc::as_ptr)
}

impl AssetTable for Secrets {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// They go with their tenant.
    fn blocks_deletion_of(&self, _: &TenantId) -> Option<String> {
        None
    }

    fn forget(&mut self, is_gone: IsGone<'_>) {
        let gone = self.all().filter(|secret| is_gone(&secret.about.tenant, secret.about.created_at));
        for secret in gone.cloned().collect::<Vec<_>>() {
            self.delete(&secret.about.tenant, &secret.about.name);
        }
    }

    /// A value that was replaced or deleted may have leaked, so no restore brings it back if it can know that.
    fn merge(&mut self, present: &Self, is_own_past: bool) {
        if is_own_past {
            return self.clone_from(present);
        }
        for secret in present.all() {
            let earlier = self.find(&secret.about.tenant, &secret.about.name);
            if earlier.is_none_or(|earlier| earlier.about.updated_at <= secret.about.updated_at) {
                self.save(Arc::clone(secret));
            }
        }
    }
}
