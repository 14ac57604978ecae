//! A worker as replies show it, and the requests that change one.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::words::words;
use crate::{
    Epoch, GroupId, InstanceId, Labels, PoolId, Resources, SandboxId, SandboxState, TenantId, Timestamp, Uid,
    WorkerId,
};

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Worker {
        pub id: WorkerId,
        pub uid: Uid,
        /// Rises when `epoch`, `labels`, the state or the drain deadline changes.
        pub version: u64,
        pub pool: PoolId,
        pub group: Option<GroupId>,
        pub epoch: Epoch,
        /// The operator's labels. They win over the agent's.
        pub labels: Labels,
        pub status: WorkerStatus,
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct WorkerStatus {
        pub state: WorkerState,
        /// Set while it is `cordoned`.
        pub cordoned_by: Option<Owner>,
        /// Whether its heartbeats arrive.
        pub ready: bool,
        /// Whether it has been silent for so long that its sandboxes were given up.
        pub lost: bool,
        /// No binding of an earlier epoch is left.
        pub observed_epoch: Epoch,
        pub sandboxes: u32,
        /// How many warm sandboxes it is to keep. They are not in `allocated`, and give way to claims.
        #[serde(default)]
        pub warm: u32,
        pub capacity: Resources,
        pub allocated: Resources,
        /// The agent's labels.
        pub labels: Labels,
        pub instance: Option<InstanceId>,
        /// When a drain ends the sandboxes that are left.
        pub drain_deadline: Option<Timestamp>,
        /// It kept failing starts, and gets no claims until then.
        pub set_aside_until: Option<Timestamp>,
        /// Only when one worker that is `draining` is read: what the drain waits for.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub message: Option<String>,
        /// Only in the answer to a drain that asked for more time than an earlier one gave: which deadline holds.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub warning: Option<String>,
    }
}

words! {
    WorkerState { Active, Cordoned, Draining, Retired }

    /// Who asked for a cordon. The planner lifts only its own.
    #[derive(Default)]
    Owner { #[default] Operator, Planner }
}

growing! {
    /// A sandbox's place on a worker.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Binding {
        pub id: SandboxId,
        pub uid: Uid,
        pub tenant: TenantId,
        pub epoch: Epoch,
        pub state: SandboxState,
        pub deadline: Timestamp,
        pub cpu_millis: u32,
        pub memory_mib: u32,
    }
}

/// Registers a worker ahead of its first heartbeat.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewWorker {
    pub id: WorkerId,
    pub pool: Option<PoolId>,
    pub epoch: Option<Epoch>,
    pub labels: Option<Labels>,
    /// Ignored.
    #[serde(default, skip_serializing)]
    #[schema(value_type = Option<Object>)]
    pub status: IgnoredAny,
}

impl NewWorker {
    pub fn new(id: WorkerId) -> Self {
        Self { id, pool: None, epoch: None, labels: None, status: IgnoredAny }
    }
}

/// A worker as it was read, with new `labels` or a higher `epoch`. An omitted field keeps its value.
#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct WorkerUpdate {
    /// Text, so that any wrong uid is a conflict.
    pub uid: String,
    pub version: u64,
    pub id: Option<WorkerId>,
    pub pool: Option<PoolId>,
    pub group: Option<GroupId>,
    pub epoch: Option<Epoch>,
    pub labels: Option<Labels>,
    /// Ignored.
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    pub status: IgnoredAny,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct UidGuard {
    /// Act only on the record with this uid.
    pub uid: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Drain {
    /// Act only on the record with this uid.
    pub uid: Option<String>,
    /// End the sandboxes that are left after this long. Without it they finish their leases.
    pub deadline_seconds: Option<u64>,
}
