//! Events about a pool and its machines.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use utoipa::ToSchema;

use crate::{GroupId, Labels, PoolId, PoolSettings, Resources, Timestamp, TokenId, WorkerId, WorkerUid};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PoolEvent {
    pub pool: PoolId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: PoolChange,
}

impl PoolEvent {
    pub fn new(pool: PoolId, change: PoolChange) -> Self {
        Self { pool, asked_by: None, change }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames, ToSchema)]
#[strum(prefix = "Pool")]
pub enum PoolChange {
    /// The pool has new settings.
    Configured {
        #[serde(deserialize_with = "crate::pool::known_settings")]
        settings: Arc<PoolSettings>,
    },
    /// Every machine that the pool has now is to be replaced.
    RollStarted {},
    /// The planner asked for machines. `capacity` and `labels` are the group's.
    ScaledOut {
        group: GroupId,
        machines: Vec<WorkerId>,
        capacity: Resources,
        labels: Labels,
        asked_at: Timestamp,
        reason: String,
    },
    /// The inventory has a machine that the planner did not ask for.
    MachineAdopted { machine: WorkerId, group: GroupId, found_at: Timestamp },
    /// The machine's worker is ready for the first time.
    MachineBooted {
        machine: WorkerId,
        booted_at: Timestamp,
        /// The labels of the abilities that it has.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        abilities: Option<Labels>,
    },
    /// `successor` will take the place of `machine`.
    SuccessorChosen { machine: WorkerId, successor: WorkerId },
    /// The machine is to be deleted. No worker can register under its id again.
    ScaledIn { machine: WorkerId, uid: Option<WorkerUid>, reason: String },
    /// The machine has left the inventory, and has no worker.
    MachineGone { machine: WorkerId },
    /// Other groups are tried first up to `until`, and this one not at all before `retry_at`.
    GroupBackedOff { group: GroupId, since: Timestamp, retry_at: Timestamp, until: Timestamp, reason: String },
}

impl PoolChange {
    /// The machines that it is about.
    pub fn machines(&self) -> &[WorkerId] {
        match self {
            Self::ScaledOut { machines, .. } => machines,
            Self::MachineAdopted { machine, .. }
            | Self::MachineBooted { machine, .. }
            | Self::SuccessorChosen { machine, .. }
            | Self::ScaledIn { machine, .. }
            | Self::MachineGone { machine } => std::slice::from_ref(machine),
            Self::Configured { .. } | Self::RollStarted {} | Self::GroupBackedOff { .. } => &[],
        }
    }
}
