//! What a server asks of an agent when it opens a tunnel.

use sandfleet_events::agent::SaveOrder;
use sandfleet_events::{ChunkId, Digest, PartId, SandboxUid};
use serde::{Deserialize, Serialize};

use super::pump::MIN_WINDOW;
use super::volume::VolumeCall;

/// The reason with which an agent refuses a tunnel of which no byte has reached the sandbox.
pub const SANDBOX_AWAY: &str = "the sandbox is frozen, or has left this worker";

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
    /// The agent writes the `Refusal`s of the sandbox's uplink as one `Page` in JSON, the latest first.
    Refusals,
    /// The agent hands over the sandbox's files, as `sandfleet_blobs::handoff` describes.
    Snapshot {
        most_bytes: u64,
        /// The agent may store them in S3 itself. An agent of release 0.1.0 ignores it.
        #[serde(default)]
        offers_urls: bool,
    },
    /// As `Snapshot`, but the layer also has all that the snapshots in the sandbox's image have.
    MergedSnapshot { most_bytes: u64, offers_urls: bool },
    /// The agent stores a checkpoint, leaves the sandbox as it was, and writes the `SaveOutcome` as a line of JSON.
    Checkpoint,
    /// The agent that the sandbox is to move to fetches chunks of its open `save`, and then writes `{}`.
    Prefetch { save: PartId },
    /// The agent writes the guest's program that it has offered for a save.
    GuestProgram { digest: Digest },
    /// The agent answers a [`VolumeCall`], which needs no sandbox.
    Volume,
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
    /// With [`Service::Guest`]: a move would cut the call, since no server could take it up again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_transfer: bool,
    /// With [`Service::Usage`]: the answer is to have the past too. An agent of release 0.1.0 ignores it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wants_history: bool,
    /// With [`Service::Checkpoint`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub save: Option<Box<SaveOrder>>,
    /// With [`Service::Prefetch`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chunks: Vec<ChunkId>,
    /// With [`Service::Volume`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Box<VolumeCall>>,
}

impl TunnelRequest {
    pub fn new(sandbox: SandboxUid, service: Service) -> Self {
        Self {
            sandbox,
            service,
            window: Some(MIN_WINDOW),
            follower: None,
            is_transfer: false,
            wants_history: false,
            save: None,
            chunks: Vec::new(),
            volume: None,
        }
    }
}

/// One who has read the first `offset` bytes of a main command's output, and will ask for more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogFollower {
    pub id: sandfleet_events::ExecId,
    pub offset: u64,
}
