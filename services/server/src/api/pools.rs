//! An inventory that comes by HTTP.

use sandfleet_actors::{Caller, Clock, Reported, SystemClock};
use sandfleet_events::executor::Inventory;
use sandfleet_events::{ApiError, PoolId};

use super::{Api, try_again};

impl Api {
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
        fleet.inventory(pool, Reported { inventory, sequence, at: SystemClock.now() }).await
    }
}
