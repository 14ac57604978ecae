//! Events about a worker.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use utoipa::ToSchema;

use crate::agent::{AgentProfile, RosterEntry};
use crate::{
    Epoch, Labels, Owner, PoolId, Reason, SandboxUid, Timestamp, TokenId, WarmShare, WorkerId, WorkerUid,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WorkerEvent {
    pub worker: WorkerId,
    pub uid: WorkerUid,
    pub pool: PoolId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: WorkerChange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames, ToSchema)]
#[strum(prefix = "Worker")]
pub enum WorkerChange {
    /// A new worker was recorded.
    Registered { epoch: Epoch, labels: Labels },
    /// The worker's agent appeared, or now says something else of itself.
    Described { agent: Arc<AgentProfile> },
    /// The worker's heartbeats arrive.
    Ready {},
    /// The worker has been silent for `not_ready_after`.
    NotReady {},
    /// The worker has been silent for `lost_after`, and its sandboxes crash.
    Lost {},
    /// An operator changed the worker's labels.
    Relabelled { labels: Labels },
    /// The sandboxes of earlier epochs are dead.
    EpochRaised { epoch: Epoch },
    /// No binding of an earlier epoch is left.
    EpochObserved { epoch: Epoch },
    /// The worker gets no more claims. Only the planner gives a reason.
    Cordoned {
        #[serde(default)]
        by: Owner,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// The worker takes claims again.
    Uncordoned {
        #[serde(default)]
        by: Owner,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// The worker retires once it is empty.
    Draining { deadline: Option<Timestamp> },
    /// The worker is empty, and out of service.
    Retired {},
    /// The worker's machine is being scaled in, so it stays retired for good.
    Tombstoned {},
    /// The worker kept failing starts, and gets no claims for a while.
    SetAside { until: Timestamp },
    /// The worker is no longer set aside.
    Reinstated {},
    /// The warm sandboxes that the worker is to keep, in place of any before.
    WarmShared { version: u64, shares: Vec<WarmShare> },
    /// The worker is to keep no warm sandbox, and its agent has said that it holds none.
    WarmCleared {},
    /// The agent holds a sandbox that is not bound to its worker, which will be stopped.
    StrayFound { stray: RosterEntry, give_up_at: Timestamp },
    /// After a restore, the agent holds a sandbox that the backup lacks. That keeps its room, and finishes
    /// its lease.
    StraySpared { stray: RosterEntry },
    /// A restore brought the worker back with sandboxes. It is left alone until its agent has reported.
    Unverified {},
    /// The worker's agent has reported since the restore.
    Verified {},
    /// These sandboxes need no more `stop` orders: the agent says that they are gone, or their leases ran
    /// out.
    StopsSettled { uids: Vec<SandboxUid> },
    /// The worker will be deleted once its sandboxes have crashed for this reason.
    Deleting { reason: Reason },
    /// The worker's record is gone.
    Deleted {},
}
