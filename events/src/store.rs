//! How full NATS's store is.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Timestamp;
use crate::growing::growing;

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct StoreStatus {
        /// On the NATS node that is fullest.
        pub used_bytes: u64,
        pub limit_bytes: u64,
        /// This region's log.
        pub log_bytes: u64,
        /// The log has no event before this one.
        pub first_index: u64,
        pub first_at: Option<Timestamp>,
        /// The setting `snapshots.keep_all_history`.
        pub keeps_all_history: bool,
        /// False while only the reserve is left.
        pub takes_claims: bool,
        /// With S3, the last event that this server knows to be archived.
        #[serde(default)]
        pub archived_index: Option<u64>,
        /// Why the log cannot be archived now. Nothing newer is trimmed meanwhile.
        #[serde(default)]
        pub archive_error: Option<String>,
    }
}
