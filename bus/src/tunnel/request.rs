//! What a server asks of an agent when it opens a tunnel.

use sandfleet_events::SandboxUid;
use serde::{Deserialize, Serialize};

use super::pump::MIN_WINDOW;

/// What the far end of a tunnel is joined to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    /// The guest's socket.
    Guest,
    /// The agent writes the sandbox's `Logs` as JSON.
    Logs,
    /// The agent writes the sandbox's `SandboxUsage` as JSON.
    Usage,
    /// The agent writes the values of the sandbox's `env` as JSON, which only the guest still has.
    Env,
    /// The agent hands over the sandbox's files, as `sandfleet_blobs::handoff` describes.
    Snapshot {
        most_bytes: u64,
        /// The agent may store them in S3 itself. An agent of release 0.1.0 ignores it.
        #[serde(default)]
        offers_urls: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelRequest {
    pub sandbox: SandboxUid,
    pub service: Service,
    /// What the agent may send before the server has granted more. An agent of release 0.1.0 ignores it.
    #[serde(default)]
    pub window: Option<u64>,
    /// With [`Service::Logs`]. An agent of release 0.1.0 ignores it too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follower: Option<LogFollower>,
}

impl TunnelRequest {
    pub fn new(sandbox: SandboxUid, service: Service) -> Self {
        Self { sandbox, service, window: Some(MIN_WINDOW), follower: None }
    }
}

/// One who has read the first `offset` bytes of a main command's output, and will ask for more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogFollower {
    pub id: sandfleet_events::ExecId,
    pub offset: u64,
}
