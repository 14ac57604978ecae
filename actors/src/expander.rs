//! The way to an expander in another process.

use futures::future::BoxFuture;
use sandfleet_events::{GroupId, PoolId};
use sandfleet_model::Expansion;

pub trait RemoteExpander: Send + Sync {
    /// The groups that it prefers, or why it could not say. It must not block, and must time out.
    fn best(
        &self,
        pool: &PoolId,
        options: Vec<Expansion>,
    ) -> BoxFuture<'static, Result<Vec<GroupId>, String>>;
}
