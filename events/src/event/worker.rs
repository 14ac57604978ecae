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
    Registered {
        epoch: Epoch,
        labels: Labels,
    },
    /// Its agent appeared, or now says something else of itself.
    Described {
        agent: Arc<AgentProfile>,
    },
    Ready {},
    NotReady {},
    Lost {},
    Relabelled {
        labels: Labels,
    },
    EpochRaised {
        epoch: Epoch,
    },
    EpochObserved {
        epoch: Epoch,
    },
    /// Only the planner gives a reason.
    Cordoned {
        #[serde(default)]
        by: Owner,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Uncordoned {
        #[serde(default)]
        by: Owner,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Draining {
        deadline: Option<Timestamp>,
    },
    Retired {},
    /// Its machine is being scaled in, so it stays retired for good.
    Tombstoned {},
    /// It kept failing starts.
    SetAside {
        until: Timestamp,
    },
    Reinstated {},
    /// The warm sandboxes that it is to keep, in place of any before.
    WarmShared {
        version: u64,
        shares: Vec<WarmShare>,
    },
    /// It is to keep no warm sandbox, and its agent has said that it holds none.
    WarmCleared {},
    /// Its roster has a sandbox that is not bound to it, which will be stopped.
    StrayFound {
        stray: RosterEntry,
        give_up_at: Timestamp,
    },
    /// After a restore, its roster has a sandbox that the backup lacks. That keeps its room, and finishes its lease.
    StraySpared {
        stray: RosterEntry,
    },
    /// After a restore, it joined with sandboxes. It is left alone until its agent has said which.
    Unverified {},
    /// Its agent has reported since the restore.
    Verified {},
    /// These sandboxes are no concern of it any more: the agent says that they are gone, or their leases ran out.
    StopsSettled {
        uids: Vec<SandboxUid>,
    },
    /// It will be deleted once its sandboxes have crashed for this reason.
    Deleting {
        reason: Reason,
    },
    Deleted {},
}
