//! What a restore has held back, because nobody could vouch for it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::{Sandbox, Token, TokenId, Uid, WorkerId};

growing! {
    /// Each list has at most its first 1,000.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Held {
        /// They may have been revoked since the backup.
        pub tokens: Vec<Token>,
        pub token_count: u64,
        /// They may have run since the backup.
        pub claims: Vec<Sandbox>,
        pub claim_count: u64,
        /// Their agents have yet to say what they know, and no claim can be approved before.
        pub awaited_workers: Vec<WorkerId>,
    }
}

/// Which of the held tokens may be used, and which of the held claims may be placed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Approval {
    pub all_tokens: bool,
    pub all_claims: bool,
    pub tokens: Vec<TokenId>,
    /// By their uids.
    pub claims: Vec<Uid>,
}
