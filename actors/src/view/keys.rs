//! The view's key ring. It has the keys only wrapped.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandfleet_events::{KeyRing, OperatorChange, Role, TenantId, Token, TokenId};
use serde::{Deserialize, Serialize};

use super::{View, read, write};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct KeyRecord {
    ring: Arc<KeyRing>,
    /// Access tokens of revision 1 do not say which API key they came from, so a tenant's all end with any of its keys.
    without_earlier_access: BTreeSet<TenantId>,
}

impl KeyRecord {
    /// A restore loses no key. Where both have one, it keeps the later wrapping.
    pub(super) fn with_those_of(mut self, backup: Self) -> Self {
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

/// The tenant whose sandboxes this token can get access tokens for. An admin acts as tenant `default`.
fn enters(token: &Token) -> Option<TenantId> {
    matches!(token.role, Role::Admin | Role::Tenant).then(|| token.tenant.clone().unwrap_or_default())
}

impl View {
    /// Call it while the view still has a token that `change` revokes.
    pub(super) fn apply_to_keys(&self, change: &OperatorChange) {
        if let OperatorChange::KeysChanged { data, .. } = change {
            write(&self.keys).ring = Arc::clone(data);
        } else if let OperatorChange::TokenRevoked { token } = change
            && self.key_ring().earlier_access_key.is_some()
        {
            let tenant = self.token(token).ok().and_then(|token| enters(&token));
            write(&self.keys).without_earlier_access.extend(tenant);
        }
    }

    pub fn key_ring(&self) -> Arc<KeyRing> {
        Arc::clone(&read(&self.keys).ring)
    }

    pub fn keeps_earlier_access(&self, tenant: &TenantId) -> bool {
        !read(&self.keys).without_earlier_access.contains(tenant)
    }

    /// Each with the tenant whose sandboxes it can get access tokens for. Some may have expired.
    pub fn tokens_with_access(&self) -> Vec<(TenantId, TokenId)> {
        self.controls().tokens.iter().filter_map(|token| Some((enters(token)?, token.id.clone()))).collect()
    }
}
