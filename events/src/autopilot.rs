//! NATS's peers and sandfleet's servers: their health, and the settings by which they are looked after.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::resources::within;
use crate::words::words;
use crate::{ApiError, Timestamp, duration_within};

const MOST_PEERS: u32 = 255;
const HOUR: Duration = Duration::from_hours(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AutopilotSettings {
    /// Remove a dead voter once a stable spare can take its place, and forget dead spares and servers.
    pub cleanup_dead_servers: bool,
    /// How late a healthy peer's or server's heartbeat may be. A server's are 1 s apart, and a voter's up to
    /// 2 s.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub last_contact_threshold: Duration,
    /// How many frames of the log a healthy peer or server may lack. A replica that is behind must also have
    /// stored one within 5 s.
    pub max_trailing_logs: u64,
    /// No peer is removed, even by an operator, if fewer than this would be left.
    #[schema(maximum = 255)]
    pub min_quorum: u32,
    /// How long a peer or server must have been healthy, or dead, before that is acted on.
    #[serde(with = "crate::duration")]
    #[schema(value_type = String, format = "humantime")]
    pub server_stabilization_time: Duration,
    /// Keep the log's replicas in distinct zones, by NATS's server tag `zone:NAME`.
    pub enable_redundancy_zones: bool,
    /// Do not move leadership to newer servers.
    pub disable_upgrade_migration: bool,
    /// Tell what is newer by `server --upgrade-version` and NATS's tag `upgrade_version:1.2`, and not by the
    /// release.
    pub enable_custom_upgrades: bool,
}

impl Default for AutopilotSettings {
    fn default() -> Self {
        Self {
            cleanup_dead_servers: true,
            last_contact_threshold: Duration::from_millis(200),
            max_trailing_logs: 250,
            min_quorum: 0,
            server_stabilization_time: Duration::from_secs(10),
            enable_redundancy_zones: false,
            disable_upgrade_migration: false,
            enable_custom_upgrades: false,
        }
    }
}

impl AutopilotSettings {
    /// Refuses values that could not work, by their key.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        within("min_quorum", self.min_quorum, 0, MOST_PEERS)?;
        duration_within(
            "last_contact_threshold",
            self.last_contact_threshold,
            Duration::from_millis(1),
            HOUR,
        )?;
        duration_within(
            "server_stabilization_time",
            self.server_stabilization_time,
            Duration::ZERO,
            24 * HOUR,
        )
    }
}

words! {
    #[derive(Default, PartialOrd, Ord)]
    PeerKind { #[default] Nats, Sandfleet }
}

/// A NATS server, or a sandfleet server. What cannot be known is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Peer {
    pub kind: PeerKind,
    pub id: String,
    pub name: String,
    pub address: Option<String>,
    pub version: Option<String>,
    pub upgrade_version: Option<String>,
    /// The newest revision of the stored formats that a sandfleet server can read.
    pub reads_revision: Option<u32>,
    /// The id of the key with which a sandfleet server wraps data keys.
    pub region_key: Option<crate::Uid>,
    pub zone: Option<String>,
    /// It leads the log's Raft group, or the region.
    pub leader: bool,
    /// It holds a replica of the log. No sandfleet server does.
    pub voter: bool,
    #[serde(with = "crate::duration")]
    #[schema(value_type = Option<String>)]
    pub last_contact: Option<Duration>,
    /// Raft's term, or the region's.
    pub term: Option<u64>,
    /// The last frame of the log that it has.
    pub index: Option<u64>,
    pub healthy: bool,
    /// Since when `healthy` has been as it is, as far as the server that answers has seen.
    pub stable_since: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Health {
    pub healthy: bool,
    /// How many more of the log's replicas may fail before writes stop.
    pub failure_tolerance: u32,
    pub servers: Vec<Peer>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RaftConfiguration {
    /// NATS's peers.
    pub servers: Vec<Peer>,
    /// The last event that the server which answers has applied.
    pub index: u64,
}
