//! What the log keeps of a build beside what callers see.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{BuildId, BuildPlan, Digest, EncryptedSecret, TokenId};

/// All that a leader needs to run a build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BuildJob {
    /// It has no logins, and its variables have empty values.
    pub plan: BuildPlan,
    /// Those logins and values, as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<EncryptedSecret>,
    /// The sandboxes are claimed, and the templates saved, with this token's rights.
    pub asked_by: Option<TokenId>,
    pub is_admin: bool,
}

/// Bytes that a tenant keeps for later builds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cached {
    /// The manifest of the files after a step, or the one whose layers are the pieces of an upload.
    pub image: Digest,
    /// What the step or the upload has added.
    pub bytes: u64,
    pub origin: CacheOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CacheOrigin {
    Step {
        build: BuildId,
    },
    Upload {
        /// Stands for the tar's names, modes and bytes, and not for its times, owners or compression.
        content: Digest,
    },
}
