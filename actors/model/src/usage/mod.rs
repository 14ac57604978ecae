//! What tenants have used. It is part of the state, so it outlives a trim and is in every backup.

mod buckets;
pub(crate) mod ledger;
pub(crate) mod span;
