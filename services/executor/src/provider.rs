//! What makes and deletes machines.

use sandfleet_events::Creation;
use sandfleet_events::executor::Machine;

/// A call can be cut short, and is then made again unless the list shows that it has worked.
pub trait Provider: Send + Sync + 'static {
    fn create(&self, machine: &Creation) -> impl Future<Output = anyhow::Result<()>> + Send;

    fn delete(&self, machine: &Machine) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Every machine of the pool, or an error. Never a part of them.
    fn list(&self) -> impl Future<Output = anyhow::Result<Vec<Machine>>>;
}

/// Why a cloud would not create a machine, in words that the plan may show. Any other error of [`Provider::create`]
/// stays in the executor's log, since it may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// The cloud has no such machine to give, or the account may have no more. It is reported at once.
    #[error("sold out: {0}")]
    SoldOut(String),
    /// The cloud asks for fewer calls. This says nothing of the group, so it does not count as an attempt.
    #[error("throttled: {0}")]
    Throttled(String),
    #[error("{0}")]
    Other(String),
}
