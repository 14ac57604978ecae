//! Tenants that were deleted, so that nothing of theirs reaches a later tenant of the same name.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{TenantId, Timestamp};
use serde::{Deserialize, Serialize};

pub(crate) type Deletions = Arc<BTreeMap<TenantId, Deletion>>;

/// The last time that a name was given up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Deletion {
    pub at: Timestamp,
    /// The name's events up to this one are an earlier tenant's.
    pub index: u64,
}
