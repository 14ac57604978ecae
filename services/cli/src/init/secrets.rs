//! A cluster's secrets, and what a host's certificate is for.

use serde::{Deserialize, Serialize};

use crate::private_file::new_secret;

#[derive(Serialize, Deserialize)]
pub(super) struct Secrets {
    pub admin_token: String,
    pub nats_password: String,
    pub nats_system_password: String,
    pub route_password: String,
    /// Of a hub, for the regions' links.
    #[serde(default = "new_secret")]
    pub link_password: String,
    pub issuer_seed: String,
    pub issuer_key: String,
    pub certificate: String,
    pub key: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A NATS node is also a client, of the other nodes.
    Nats,
    Server,
}

impl Purpose {
    pub fn name(self) -> &'static str {
        if self == Self::Nats { "nats" } else { "server" }
    }
}
