//! Events about a sandbox, from its claim to its end.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use utoipa::ToSchema;

use super::saving::{Pause, Resumption, Save, SaveFailure};
use crate::{
    Checkpoint, Digest, Epoch, PoolId, Reason, RequestId, Resources, SandboxId, SandboxKey, SandboxSpec,
    SandboxUid, Saves, StoredEnv, TenantId, Timestamp, TokenId, WorkerId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SandboxEvent {
    pub sandbox: SandboxId,
    pub tenant: TenantId,
    pub uid: SandboxUid,
    pub pool: PoolId,
    /// The worker that it is bound to, before or by this event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<WorkerId>,
    /// The sandbox's version after this event.
    pub version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: SandboxChange,
}

impl SandboxEvent {
    pub fn key(&self) -> SandboxKey {
        SandboxKey { tenant: self.tenant.clone(), id: self.sandbox.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames, ToSchema)]
#[strum(prefix = "Sandbox")]
pub enum SandboxChange {
    /// A claim was accepted.
    Claimed {
        created_at: Timestamp,
        spec: Arc<SandboxSpec>,
        /// The caller's name for its request.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        request_id: Option<RequestId>,
        /// Stands for `env` in the hash chain.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        env_digest: Option<Digest>,
        /// Travels in the frame's own section, never with the event.
        #[serde(skip)]
        env: Option<Arc<StoredEnv>>,
        /// The sandbox starts as a copy of this.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        checkpoint: Option<Arc<Checkpoint>>,
    },
    /// The claim found no room, or now waits for another reason.
    Waiting { message: String },
    /// The claim was given to a worker, and its lease began.
    Bound {
        epoch: Epoch,
        size: Resources,
        bound_at: Timestamp,
        deadline: Timestamp,
        /// The sandbox starts from an image or a checkpoint, so a failure to start may be no fault of the worker's.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_pinned: bool,
        /// The worker is to restore it by `deadline`, and leave it frozen. Its own lease begins with `SandboxResumed`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_restore: bool,
    },
    /// The agent is still getting the image ready, which does not count against a ttl.
    Delayed { deadline: Timestamp },
    /// The sandbox runs. `deadline` is set if the time of a slow start was given back.
    Started {
        /// The version that the agent echoed.
        confirmed: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        deadline: Option<Timestamp>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        saves: Option<Saves>,
    },
    /// The lease has a new deadline. For an idle or moving sandbox, that is the lease it will run on.
    Renewed { deadline: Timestamp },
    /// The sandbox is to be paused, and its lease is replaced by one of `max_paused`.
    Paused {
        deadline: Timestamp,
        /// With none, it is not saved.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pause: Option<Box<Pause>>,
    },
    /// The sandbox is to run again, on a new lease. This spends its checkpoint.
    Resumed { deadline: Timestamp },
    /// The agent has carried out the order of this version.
    LeaseConfirmed {
        confirmed: u64,
        /// Set if the log did not know this of the sandbox.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        saves: Option<Saves>,
    },
    /// The agent is to freeze the sandbox and store a checkpoint, for a pause or a move.
    SaveStarted { save: Arc<Save> },
    /// The checkpoint is stored, so the sandbox would survive its machine.
    Saved { checkpoint: Arc<Checkpoint> },
    /// The sandbox stays as it was: paused, or running if it was to move.
    SaveFailed { failure: Box<SaveFailure> },
    /// The sandbox is paused, and is only a checkpoint. It ends at `deadline` unless it is resumed.
    Hibernated {
        deadline: Timestamp,
        /// As in its pause.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lease_until: Option<Timestamp>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
    },
    /// The moving sandbox has left its worker, and is to be restored on another.
    Departed { resumption: Box<Resumption> },
    /// The saved sandbox is to be placed and restored.
    Woken { resumption: Box<Resumption> },
    /// After a restore, the agent has a later lease than the backup. The version leaps to the agent's.
    LeaseAdopted { deadline: Timestamp, is_paused: bool },
    /// The sandbox has hit one of its limits, and lives on. With no message, that is over.
    Strained {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
        since: Timestamp,
    },
    /// The sandbox has new lists and headers, in place of those in its spec.
    EgressChanged {
        #[serde(
            default,
            skip_serializing_if = "Option::is_none",
            deserialize_with = "crate::egress::known_lists"
        )]
        egress: Option<Box<crate::Egress>>,
        changed_at: Timestamp,
    },
    /// The agent enforces the sandbox's latest lists.
    EgressConfirmed {},
    /// The sandbox did not start, and waits for a worker again.
    Requeued {
        message: String,
        /// The agent never had the order, so the same worker may be tried again.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_untried: bool,
        /// The agent may hold a restored copy, which has never run.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        needs_stop: bool,
    },
    /// The sandbox was lost, or could not start.
    Crashed(Ending),
    /// The sandbox ended in order. `preempted_by` is the uid of a claim that took its room.
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub reason: Reason,
    pub ended_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The agent may still be running the sandbox, and must be told to stop.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_stop: bool,
    /// The uid of the claim that its room went to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preempted_by: Option<SandboxUid>,
}

impl SandboxChange {
    pub fn ending(&self) -> Option<&Ending> {
        match self {
            Self::Crashed(ending) | Self::Ended(ending) => Some(ending),
            Self::Claimed { .. }
            | Self::Waiting { .. }
            | Self::Bound { .. }
            | Self::Delayed { .. }
            | Self::Started { .. }
            | Self::Renewed { .. }
            | Self::Paused { .. }
            | Self::Resumed { .. }
            | Self::LeaseConfirmed { .. }
            | Self::LeaseAdopted { .. }
            | Self::Strained { .. }
            | Self::EgressChanged { .. }
            | Self::EgressConfirmed {}
            | Self::SaveStarted { .. }
            | Self::Saved { .. }
            | Self::SaveFailed { .. }
            | Self::Hibernated { .. }
            | Self::Departed { .. }
            | Self::Woken { .. }
            | Self::Requeued { .. } => None,
        }
    }
}

impl From<Ending> for SandboxChange {
    fn from(ending: Ending) -> Self {
        if ending.reason.state() == crate::SandboxState::Crashed {
            Self::Crashed(ending)
        } else {
            Self::Ended(ending)
        }
    }
}
