//! Events about a sandbox, from its claim to its end.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use utoipa::ToSchema;

use crate::{
    Digest, Epoch, PoolId, Reason, RequestId, Resources, SandboxId, SandboxKey, SandboxSpec, SandboxUid,
    StoredEnv, TenantId, Timestamp, TokenId, WorkerId,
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
    },
    /// The claim found no room, or now waits for another reason.
    Waiting { message: String },
    /// The claim was given to a worker, and its lease began.
    Bound {
        epoch: Epoch,
        size: Resources,
        bound_at: Timestamp,
        deadline: Timestamp,
        /// The sandbox starts from an image, so a failure to start may be no fault of the worker's.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_pinned: bool,
    },
    /// The agent is still getting the image ready, which does not count against a ttl.
    Delayed { deadline: Timestamp },
    /// The sandbox runs. `deadline` is set if the time of a slow start was given back.
    Started {
        /// The version that the agent echoed.
        confirmed: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        deadline: Option<Timestamp>,
    },
    /// The lease has a new deadline.
    Renewed { deadline: Timestamp },
    /// The sandbox is to be paused, and its lease is replaced by one of `max_paused`.
    Paused { deadline: Timestamp },
    /// The sandbox is to run again, on a new lease.
    Resumed { deadline: Timestamp },
    /// The agent has carried out the order of this version.
    LeaseConfirmed { confirmed: u64 },
    /// After a restore, the agent has a later lease than the backup. The version leaps to the agent's.
    LeaseAdopted { deadline: Timestamp, is_paused: bool },
    /// The sandbox has hit one of its limits, and lives on. With no message, that is over.
    Strained {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
        since: Timestamp,
    },
    /// The sandbox did not start, and waits for a worker again.
    Requeued {
        message: String,
        /// The agent never had the order, so the same worker may be tried again.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_untried: bool,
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
