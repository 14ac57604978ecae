//! What executors ask of the leader.

use std::time::Duration;

use sandfleet_events::executor::Inventory;
use sandfleet_events::{ApiError, PoolId};
use sandfleet_model::{Caller, Reported};

use crate::errors::try_again;
use crate::state::Api;

/// Covers the `scale_in`s that a broken consumer held back, and skew against NATS's clock.
/// An older one is decided again after `boot_timeout`.
const REPLAY_MARGIN: Duration = Duration::from_mins(2);

impl Api {
    /// Makes the pool's consumer ready for an executor that starts.
    pub async fn rewind_decisions(&self, pool: &PoolId) -> Result<(), ApiError> {
        let needed_since = self.view.first_awaited_machine(pool).unwrap_or_else(crate::clock::now);
        self.link()?.bus.rewind_decisions(pool, needed_since - REPLAY_MARGIN).await.map_err(try_again)
    }

    /// The stream keeps it for the next leader. The planner gets it directly, so that the next read shows it.
    pub async fn report_machines(
        &self,
        caller: &Caller,
        pool: PoolId,
        inventory: Inventory,
    ) -> Result<(), ApiError> {
        inventory.check()?;
        let fleet = self.fleet(caller).await?;
        self.view.pool(&pool)?;
        let stored = self.link()?.bus.publish_inventory(&pool, &inventory).await;
        let sequence = stored.map_err(try_again)?;
        fleet.inventory(pool, Reported { inventory, sequence, at: crate::clock::now() }).await
    }
}
