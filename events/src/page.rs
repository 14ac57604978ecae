//! Lists, a page at a time.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Labels, PoolId, SandboxState, WorkerId};

/// The default page size, and the largest.
pub const MAX_PAGE_SIZE: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it back as `page_token`. Null on the last page.
    pub next_page_token: Option<String>,
    /// Following the event feed from here misses no change.
    pub index: u64,
}

impl<T> Page<T> {
    pub fn new(items: Vec<T>, next_page_token: Option<String>, index: u64) -> Self {
        Self { items, next_page_token, index }
    }
}

/// Which sandboxes to list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SandboxQuery {
    /// Any of these states. With none, the live ones.
    pub state: Vec<SandboxState>,
    pub worker: Option<WorkerId>,
    pub pool: Option<PoolId>,
    /// All of these labels.
    pub labels: Labels,
    pub page_size: Option<u64>,
    pub page_token: Option<String>,
}
