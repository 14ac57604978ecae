//! What each table of tenants' assets must answer, for snapshots, restores and the deletion of a tenant.

use sandfleet_events::{TenantId, Timestamp};

/// Whether a record of this tenant, made at this time, belongs to a tenant that was deleted.
pub(crate) type IsGone<'a> = &'a dyn Fn(&TenantId, Timestamp) -> bool;

pub(crate) trait AssetTable {
    fn is_empty(&self) -> bool;

    /// What must go before the tenant can, in words that follow "tenant acme has".
    fn blocks_deletion_of(&self, tenant: &TenantId) -> Option<String>;

    fn forget(&mut self, is_gone: IsGone<'_>);

    /// `self` is a backup's, and becomes the restored table. With `is_own_past`, `present` follows from the backup, so
    /// whatever `present` lacks was deleted.
    fn merge(&mut self, present: &Self, is_own_past: bool);
}
