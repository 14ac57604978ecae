//! This server's region keys, and the data keys that it has opened with them.

use std::sync::Mutex;

use sandfleet_events::Digest;
use sandfleet_model::{Keys, RegionKeys};

pub(crate) struct ServerKeys {
    pub region: RegionKeys,
    /// The variable that the first comes from.
    pub source: Option<&'static str>,
    /// Set if that is the admin token.
    pub token: Option<Digest>,
    pub opened: Mutex<Keys>,
}
