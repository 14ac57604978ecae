//! A sandbox's present lists, and what its uplink has refused.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::header::EgressHeader;
use super::host::Destination;
use crate::Timestamp;
use crate::growing::growing;

growing! {
    /// Attempts of one kind, to reach one place, that were refused.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Refusal {
        /// The name that the sandbox asked for, if it gave one. It is the sandbox's own text.
        pub host: Option<String>,
        /// Null for a question to the name server.
        #[schema(value_type = Option<String>)]
        pub address: Option<IpAddr>,
        pub port: Option<u16>,
        /// Such as `dns`, `tcp` or `udp`.
        pub protocol: String,
        /// Which rule refused it, in words.
        pub reason: String,
        pub count: u64,
        pub first_at: Timestamp,
        pub last_at: Timestamp,
    }
}

growing! {
    /// What a sandbox may reach now, and what it was refused.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct EgressStatus {
        pub allow: Vec<Destination>,
        pub deny: Vec<Destination>,
        pub headers: Vec<EgressHeader>,
        /// Whether the sandbox cannot run under any earlier lists.
        pub confirmed: bool,
        /// On its present worker, the latest first. Only `GET` has it, and not if that worker cannot say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub refused: Option<Vec<Refusal>>,
    }
}
