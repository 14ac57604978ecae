//! A sandbox, as replies show it.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::words::words;
use crate::{
    Egress, Env, Epoch, Labels, LeaseRequest, Pin, PoolId, RegionId, Resources, SandboxId, Saved, TemplateId,
    TenantId, Timestamp, Uid, WorkerId,
};

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Sandbox {
        pub id: SandboxId,
        pub uid: Uid,
        pub tenant: TenantId,
        /// Rises with every event about this sandbox.
        pub version: u64,
        pub created_at: Timestamp,
        pub spec: Arc<SandboxSpec>,
        pub status: SandboxStatus,
        /// Set where an answer could be from any of several regions.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub region: Option<RegionId>,
    }
}

growing! {
    /// What a claim asked for, with defaults filled in. Renewals and clamps never change it.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct SandboxSpec {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub template: Option<TemplateId>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub image: Option<String>,
        /// Set with `template` or `image`, once the claim is accepted.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub pin: Option<Box<Pin>>,
        pub cpu_millis: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub cpu_max_millis: Option<u32>,
        pub memory_mib: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub memory_max_mib: Option<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub ttl_seconds: Option<u64>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub shutdown_time: Option<Timestamp>,
        pub priority: u32,
        pub class: Class,
        pub pool: PoolId,
        #[serde(default, skip_serializing_if = "Labels::is_empty")]
        pub selector: Labels,
        #[serde(default, skip_serializing_if = "Labels::is_empty")]
        pub labels: Labels,
        /// Holds the real values only in a `start` order.
        #[serde(default, skip_serializing_if = "Env::is_empty")]
        pub env: Env,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub command: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub process: Option<Box<crate::Process>>,
        pub network: Network,
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::egress::known_lists")]
        pub egress: Option<Box<Egress>>,
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::ingress::known_fields")]
        pub ingress: Option<Box<crate::Ingress>>,
        pub on_deadline: OnDeadline,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub auto_resume: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub idle_pause_seconds: Option<u32>,
        /// Shown only if it is false.
        #[serde(default = "by_default_true", skip_serializing_if = "bool::clone")]
        pub movable: bool,
        /// Shown only if it is false.
        #[serde(default = "by_default_true", skip_serializing_if = "bool::clone")]
        pub pause_memory: bool,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub volumes: Vec<crate::MountedVolume>,
    }
}

fn by_default_true() -> bool {
    true
}

impl SandboxSpec {
    /// The room that the sandbox takes on a worker.
    pub fn size(&self) -> Resources {
        Resources { cpu_millis: self.cpu_millis, memory_mib: self.memory_mib, slots: 1 }
    }

    #[doc(hidden)]
    pub fn has_public_ports(&self) -> bool {
        self.ingress.as_ref().is_some_and(|ingress| ingress.public)
    }

    /// The `Host` that the claim wants this port to see, if it names one.
    #[doc(hidden)]
    pub fn host_for(&self, port: std::num::NonZeroU16) -> Option<String> {
        self.ingress.as_ref()?.host_for(port)
    }

    /// Whether a command, a file or a port resumes the sandbox when it is paused.
    pub fn wakes_on_call(&self) -> bool {
        self.auto_resume || self.idle_pause_seconds.is_some()
    }

    #[doc(hidden)]
    pub fn lease(&self) -> LeaseRequest {
        LeaseRequest::new(self.ttl_seconds, self.shutdown_time)
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct SandboxStatus {
        pub state: SandboxState,
        /// Null while it waits for room, or is hibernated.
        pub worker: Option<WorkerId>,
        /// The worker's epoch when the sandbox was bound.
        pub epoch: Option<Epoch>,
        /// When the lease ends.
        pub deadline: Option<Timestamp>,
        /// Whether the worker has confirmed this `deadline`, and any pause or resumption.
        pub confirmed: bool,
        pub reason: Option<Reason>,
        pub exit_code: Option<i32>,
        /// Why a claim waits, which limit a living sandbox has hit, why a save has failed, or more on why one ended.
        pub message: Option<String>,
        pub ended_at: Option<Timestamp>,
        /// What of a paused sandbox would survive its machine.
        #[serde(default)]
        pub saved: Option<Saved>,
        /// How often it has changed its worker.
        #[serde(default)]
        pub moves: u32,
    }
}

words! {
    SandboxState { Pending, Starting, Running, Paused, Crashed, Ended }

    /// Why a sandbox crashed or ended.
    Reason {
        WorkerRestarted, WorkerLost, WorkerDeleted, StartFailed, Vanished, OutOfMemory,
        Released, Expired, Exited, Drained, Preempted, NoCapacity,
    }

    #[derive(Default)]
    Class { #[default] Service, Batch }

    #[derive(Default)]
    Network { #[default] None, Outbound }

    #[derive(Default)]
    OnDeadline { #[default] End, Pause }
}

impl SandboxState {
    pub fn is_live(self) -> bool {
        !matches!(self, Self::Crashed | Self::Ended)
    }
}

impl Reason {
    /// The state that a sandbox is left in.
    pub fn state(self) -> SandboxState {
        match self {
            Self::WorkerRestarted
            | Self::WorkerLost
            | Self::WorkerDeleted
            | Self::StartFailed
            | Self::Vanished
            | Self::OutOfMemory => SandboxState::Crashed,
            Self::Released
            | Self::Expired
            | Self::Exited
            | Self::Drained
            | Self::Preempted
            | Self::NoCapacity
            | Self::Unknown => SandboxState::Ended,
        }
    }
}

/// What names a sandbox within a region.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(clippy::exhaustive_structs)]
pub struct SandboxKey {
    pub tenant: TenantId,
    pub id: SandboxId,
}

impl fmt::Display for SandboxKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tenant == TenantId::default() {
            write!(f, "{}", self.id)
        } else {
            write!(f, "{} of tenant {}", self.id, self.tenant)
        }
    }
}
