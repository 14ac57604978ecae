//! The ways into the running actors.

use std::sync::Arc;

use sandfleet_actors::{Clock, Fleet, VirtualClock};
use sandfleet_events::{PoolId, Timestamp};
use sandfleet_model::View;

pub(crate) struct Region {
    pub fleet: Fleet,
    pub view: Arc<View>,
    pub pool: PoolId,
    pub clock: Arc<VirtualClock>,
}

impl Region {
    pub async fn sleep_until(&self, time: Timestamp) {
        if time > self.clock.now() {
            tokio::time::sleep(time.since(self.clock.now())).await;
        }
    }
}
