//! Reads of the key ring, and of who may enter sandboxes.

use std::sync::Arc;

use sandfleet_events::{KeyRing, Role, TenantId, Token, TokenId};

use super::View;
use crate::state::locks::{read, write};

/// The tenant whose sandboxes this token can get access tokens for. An admin acts as tenant `default`.
fn enters(token: &Token) -> Option<TenantId> {
    matches!(token.role, Role::Admin | Role::Tenant).then(|| token.tenant.clone().unwrap_or_default())
}

impl View {
    /// Call it while the view still has the token.
    pub(super) fn end_earlier_access_of(&self, token: &TokenId) {
        if self.key_ring().earlier_access_key.is_some() {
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
