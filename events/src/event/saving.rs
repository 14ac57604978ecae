//! What events say of pauses, saves and moves.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};
use utoipa::ToSchema;

use crate::{KeySource, PartId, SandboxUid, SaveFailureCause, Saved, Timestamp, WorkerId};

/// How a sandbox came to be paused, and what is to become of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pause {
    pub cause: PauseCause,
    pub since: Timestamp,
    /// The most that is to be saved.
    pub keeps: Saved,
    /// The sandbox gives up its room as soon as it is saved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hibernates: bool,
    /// The lease that an idle sandbox had. It can be renewed, and a call that wakes the sandbox honours it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_until: Option<Timestamp>,
    /// The uid of the claim that takes its room.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preempted_by: Option<SandboxUid>,
    /// That claim is of the sandbox's own tenant, whose storage limit then applies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_by_own_tenant: bool,
    /// The deadline with which it runs on, if that limit calls the preemption off. None if it was paused before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ran_until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PauseCause {
    Request,
    Deadline,
    Idle,
    Preemption,
    Drain,
}

/// One attempt to store a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Save {
    /// The part that it stores its chunks in.
    pub id: PartId,
    pub keeps: Saved,
    pub key: KeySource,
    /// The checkpoint whose parts it may use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<PartId>,
    pub started_at: Timestamp,
    /// The tenant has not asked for it, so its storage limit does not apply.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_exempt: bool,
    /// Open transfers and connections to ports first get a short time to end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_transfers: bool,
    /// With none, the sandbox is paused.
    #[serde(default, rename = "move", skip_serializing_if = "Option::is_none")]
    pub for_move: Option<Move>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Move {
    pub reason: MoveReason,
    /// The worker that has room kept for the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<WorkerId>,
    /// It does not wait for a moment with no connection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_forced: bool,
}

impl Move {
    /// Whether its worker is about to go, so that nothing may be copied ahead first.
    pub fn is_urgent(&self) -> bool {
        self.is_forced && self.reason != MoveReason::Request
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MoveReason {
    Request,
    Drain,
    Roll,
    Consolidation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SaveFailure {
    pub cause: SaveFailureCause,
    pub message: String,
    /// Only a request tries again before then.
    pub retry_at: Timestamp,
}

/// A saved sandbox's way back to a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Resumption {
    pub since: Timestamp,
    /// With `files`, it starts afresh.
    pub keeps: Saved,
    /// The length of its lease, from when it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u64>,
    /// It beats `ttl_seconds`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// This is the second half of a move, so its client takes it to be running.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_move: bool,
}
