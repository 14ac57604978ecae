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
