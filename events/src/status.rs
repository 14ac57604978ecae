//! Small replies that describe no single sandbox or worker.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::{RegionId, ServerId, Timestamp};

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct ServerStatus {
        pub region: RegionId,
        /// The server that answered.
        pub server: ServerId,
        /// Null while no server is known to lead.
        pub leader: Option<ServerId>,
        pub is_leader: bool,
        /// The last event that this server has applied.
        pub index: u64,
        /// The revision of the formats that the log is written in.
        #[serde(default)]
        pub revision: u32,
        /// The log's time, which deadlines are in. It can differ from any one machine's clock.
        #[serde(default)]
        pub time: Option<Timestamp>,
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct ReleasedCount {
        pub released: u64,
    }
}

growing! {
    /// What a restore has put in place.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Restored {
        /// The event that made it so.
        pub index: u64,
        pub workers: u64,
        /// The live ones that the backup has.
        pub sandboxes: u64,
        /// Live ones that only the region had, and keeps.
        #[serde(default)]
        pub newer_sandboxes: u64,
        /// Tokens and waiting claims that nobody could vouch for. They wait for an admin's approval.
        #[serde(default)]
        pub held_tokens: u64,
        #[serde(default)]
        pub held_claims: u64,
        /// The backup says that the token which asked was revoked, so it works no more.
        pub is_caller_revoked: bool,
        /// How many blobs the backup held.
        #[serde(default)]
        pub blobs: u64,
        /// One line for each template or image that cannot start, since a blob of it is neither in the backup nor in the store. At most 100.
        #[serde(default)]
        pub missing_blobs: Vec<String>,
    }
}
