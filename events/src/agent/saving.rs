//! Orders and reports about checkpoints. Chunks travel over private tunnels, so only `sandfleet agent` has them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Checkpoint, CheckpointKey, PartId, SaveFailureCause, Saved};

/// Freeze the sandbox, report `paused`, and store a checkpoint. The order is repeated until its [`SaveOutcome`] comes,
/// perhaps with a later version. Whatever the outcome, the sandbox stays frozen until another order says otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SaveOrder {
    pub id: PartId,
    pub keeps: Saved,
    pub key: CheckpointKey,
    /// The one checkpoint whose parts this one may use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<PartId>,
    /// The deadline is that of a running sandbox.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_move: bool,
    /// The move is in no hurry. Before the freeze, store what the sandbox has, have its new worker fetch that, and
    /// wait a little for a moment with no connection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub precopies: bool,
    /// Freeze only at a moment with no connection that a move would cut. If none comes soon, fail as `busy`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_quiet: bool,
    /// First give open transfers and connections to ports a short time to end, and hold new ones back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_transfers: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SaveOutcome {
    /// Every chunk is in the blob store.
    Stored(Arc<Checkpoint>),
    Failed {
        id: PartId,
        cause: SaveFailureCause,
        message: String,
    },
}

/// Start the sandbox from a checkpoint, and report `starting` every few seconds meanwhile.
///
/// A copy then runs, as after `start`. Any other sandbox is reported `paused`, and nothing of it may be seen to run
/// before a later order. If it ends before then, it has `failed`, and its checkpoint still stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RestoreOrder {
    pub checkpoint: Arc<Checkpoint>,
    pub key: CheckpointKey,
    /// With `files`, the sandbox starts afresh.
    pub keeps: Saved,
    /// The version at which this binding began. What the agent holds or remembers of an earlier one is void.
    pub binding: u64,
    /// The checkpoint is of another sandbox.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_copy: bool,
    /// The `env` values are the checkpoint's, since the spec has only their names.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_env: bool,
}
