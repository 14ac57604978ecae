//! The state of a pool, as a round is given it.

use sandfleet_events::{PoolId, PoolSettings, Timestamp};

use crate::rules::placement::members::Members;
use crate::rules::placement::queue::Queue;
use crate::rules::placement::underway::Moves;
use crate::rules::placement::warm::WarmPools;
use crate::view::View;

pub(crate) struct Facts<'a> {
    pub pool: &'a PoolId,
    pub settings: &'a PoolSettings,
    pub now: Timestamp,
    pub members: &'a Members,
    pub queue: &'a Queue,
    pub warm: &'a WarmPools,
    pub moves: &'a Moves,
    pub suspects_network: bool,
    /// Placement is paused, so no machine is added or removed.
    pub is_paused: bool,
    /// Tells which ids belong to other pools, and which sandboxes can move.
    pub view: &'a View,
}
