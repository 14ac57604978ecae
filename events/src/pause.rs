//! Requests to pause, resume and move a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::words::words;
use crate::{LeaseRequest, Timestamp, WorkerId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PauseOptions {
    /// By default true. With false, only the files are saved, and the sandbox then gives up its room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

words! {
    /// How far a pause must get before it is answered. `hibernated` also gives up the room now.
    #[derive(Default)]
    PauseWait { #[default] Frozen, Saved, Hibernated }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// The new lease's length. With none, or 0, the claim's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u64>,
    /// Rounded up to a whole second. It beats `ttl_seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown_time: Option<Timestamp>,
    /// By default true. With false, the sandbox starts afresh from its files, and runs its `command` again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

impl ResumeOptions {
    #[doc(hidden)]
    pub fn lease(&self) -> LeaseRequest {
        LeaseRequest::new(self.ttl_seconds, self.shutdown_time)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MoveOptions {
    /// A worker of the sandbox's pool. With none, the planner chooses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<WorkerId>,
}
