//! The bodies of `api.<tenant>.<verb>` that differ from HTTP's, where the id is in the path.

use std::time::Duration;

use sandfleet_events::{ExecId, ExecResult, PauseWait, SandboxId, TemplateId, Timestamp, WorkerId};
use serde::{Deserialize, Serialize};

/// How long a claim waits for its sandbox to run, or to be placed.
pub const DEFAULT_CLAIM_TIMEOUT: Duration = Duration::from_mins(1);
/// How long a renewal waits for the worker to confirm it.
pub const DEFAULT_RENEW_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a request waits for a sandbox to be saved, restored or moved.
pub const DEFAULT_SAVE_TIMEOUT: Duration = Duration::from_mins(1);

/// For `get`, `release` and `logs`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    pub id: SandboxId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RenewRequest {
    pub id: SandboxId,
    pub ttl_seconds: Option<u64>,
    pub shutdown_time: Option<Timestamp>,
    #[serde(default, with = "sandfleet_events::duration")]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PauseRequest {
    pub id: SandboxId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<PauseWait>,
    #[serde(default, with = "sandfleet_events::duration", skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResumeRequest {
    pub id: SandboxId,
    pub ttl_seconds: Option<u64>,
    pub shutdown_time: Option<Timestamp>,
    #[serde(default, with = "sandfleet_events::duration")]
    pub timeout: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// A server asks for the sake of a call, so an idle sandbox keeps the lease that it had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_wake: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MoveRequest {
    pub id: SandboxId,
    pub worker: Option<WorkerId>,
    #[serde(default, with = "sandfleet_events::duration")]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    pub id: SandboxId,
    pub name: Option<TemplateId>,
    pub memory: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    pub id: SandboxId,
    /// What HTTP calls `id`.
    pub fork_id: Option<SandboxId>,
    pub count: Option<u32>,
    pub ttl_seconds: Option<u64>,
    pub memory: Option<bool>,
    #[serde(default, with = "sandfleet_events::duration")]
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    pub id: SandboxId,
    pub command: Vec<String>,
    pub stdin: Option<String>,
    pub timeout_seconds: Option<u32>,
    /// What HTTP calls `id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exec_id: Option<ExecId>,
    /// After this long the answer is [`ExecAnswer::Unfinished`], so that a caller can tell a lost one from a slow one.
    #[serde(default, with = "sandfleet_events::duration", skip_serializing_if = "Option::is_none")]
    pub wait: Option<Duration>,
    /// An earlier request with this `exec_id` may have run, so this one waits while the sandbox is paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_repeat: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum ExecAnswer {
    Ended(ExecResult),
    /// Send the same request again.
    Unfinished {
        unfinished: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateLinkRequest {
    pub id: SandboxId,
    pub port: u16,
    pub ttl_seconds: Option<u64>,
    pub keep_host: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RevokeLinkRequest {
    pub id: SandboxId,
    pub link: sandfleet_events::LinkId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetricsRequest {
    pub id: SandboxId,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

/// For `get_volume` and `delete_volume`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedVolume {
    pub name: sandfleet_events::VolumeName,
}

/// For `list_volumes`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumePage {
    pub page_size: Option<u64>,
    pub page_token: Option<String>,
}
