//! A region's data keys: as the log keeps them, which is wrapped, and as an operator sees them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::{Timestamp, Uid};

/// A key that is encrypted under another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::exhaustive_structs)]
pub struct Wrapped {
    /// The id of the key that opens it.
    pub under: Uid,
    #[serde(with = "hex")]
    pub nonce: [u8; 16],
    #[serde(with = "hex")]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::exhaustive_structs)]
pub struct StoredKey {
    pub id: Uid,
    pub created_at: Timestamp,
    pub key: Wrapped,
    /// How often it has been wrapped anew.
    #[serde(default)]
    pub rewraps: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(clippy::exhaustive_structs)]
pub struct KeyRing {
    /// Oldest first. Each is wrapped by a region key.
    pub data_keys: Vec<StoredKey>,
    /// Set once the ring signs E2B's access tokens. Revision 1 kept a key for that in a stream.
    pub signs_access: bool,
    /// That key, wrapped by a data key. It is good only for sandboxes from before its `created_at`.
    pub earlier_access_key: Option<StoredKey>,
}

growing! {
    /// The region's keys, as the server that answers has them. It holds no secret.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct KeyStatus {
        /// The id of the region key with which this server wraps data keys.
        pub region_key: Uid,
        /// The variable that it comes from. Null if none is set, and the key lasts only as long as the process.
        pub source: Option<String>,
        /// Oldest first.
        pub data_keys: Vec<DataKey>,
        pub warnings: Vec<String>,
    }
}

growing! {
    /// A key that encrypts `env` values, and signs access tokens.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct DataKey {
        pub id: Uid,
        pub created_at: Timestamp,
        /// The id of the region key that wraps it.
        pub region_key: Uid,
        /// Whether this server has that key.
        pub is_open: bool,
    }
}
