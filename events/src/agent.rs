//! What agents and the server say to each other. Unknown fields are ignored, so that versions can mix.

#[allow(clippy::exhaustive_structs)]
mod egress;
mod reading;
mod recall;
#[allow(clippy::exhaustive_enums, clippy::exhaustive_structs)]
mod saving;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::shortened;
use crate::growing::growing;
use crate::{
    Digest, Encoding, Epoch, GroupId, InstanceId, Labels, Pin, Platform, PoolId, Resources, SandboxId,
    SandboxSpec, Saves, Timestamp, Uid, WarmShare, WarmStock, WorkerId,
};
#[doc(hidden)]
pub use egress::{EgressOrder, EgressPolicy, EgressReport, EgressStamp};
pub use recall::{Finished, Living, Origin, Recollection, Tenancy};
#[doc(hidden)]
pub use saving::{RestoreOrder, SaveOrder, SaveOutcome};

/// How often an agent beats, unless the server asks for another pace.
#[doc(hidden)]
pub const DEFAULT_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// How long past its deadline an agent lets a sandbox run, so that a renewal on its way still lands.
pub const LEASE_GRACE: Duration = Duration::from_secs(1);
/// How much longer an agent that cannot freeze waits where `on_deadline` is `pause`, before it ends the sandbox.
pub const PAUSE_GRACE: Duration = Duration::from_secs(5);
/// How long an agent keeps a frozen sandbox past its deadline, unless its orders say otherwise.
pub const DEFAULT_MAX_OUTAGE: Duration = Duration::from_hours(1);
/// An agent that is stopping has this label, as `true`.
#[doc(hidden)]
pub const DRAINING_LABEL: &str = "sandfleet/draining";
/// The most sandboxes that a `roster` order can ask about.
#[doc(hidden)]
pub const MAX_ROSTER: usize = 4096;
const MAX_MESSAGE_CHARS: usize = 500;

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Heartbeat {
        pub worker: WorkerId,
        #[serde(default)]
        pub pool: PoolId,
        pub instance: InstanceId,
        pub epoch: Epoch,
        pub capacity: Resources,
        #[serde(default)]
        pub labels: Labels,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub group: Option<GroupId>,
        /// How many sandboxes the agent holds.
        #[serde(default)]
        pub sandboxes: u32,
        /// The [`roster_digest`] of its running sandboxes. An agent that sends it answers `roster` orders.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub roster_digest: Option<Uid>,
        /// How often it beats. An agent that sends it follows `pace` orders.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub interval_millis: Option<u64>,
        /// With a higher `epoch`: sandboxes that had ended by themselves, and so did not crash with the rest.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub earlier_exits: Vec<Report>,
        /// With a higher `epoch`: what it has tried to start. Any other claim that was bound to it never ran, and is placed again.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub earlier_starts: Option<EarlierStarts>,
        /// An agent that sends it follows `warm` orders.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub warm: Option<WarmStock>,
        /// Its machine's wall clock. It only lets the server name a clock that is wrong.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub clock: Option<Timestamp>,
        /// The last proof of its last `revoked` order, or zero before the first. An agent that sends it gets such orders.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub last_revocation: Option<Uid>,
        /// The memory that it can restore. An agent that sends it follows `save`, `restore` and `prefetch` orders.
        #[doc(hidden)]
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<Vec<Platform>>)]
        pub platforms: Option<Arc<[Platform]>>,
        /// The agent is stopping, and then ends the sandboxes that it still holds. Those that can, leave before.
        #[doc(hidden)]
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub stops_in_millis: Option<u64>,
    }
}

impl Heartbeat {
    pub fn new(worker: WorkerId, instance: InstanceId, epoch: Epoch, capacity: Resources) -> Self {
        Self {
            worker,
            pool: PoolId::default(),
            instance,
            epoch,
            capacity,
            labels: Labels::default(),
            group: None,
            sandboxes: 0,
            roster_digest: None,
            interval_millis: None,
            earlier_exits: Vec::new(),
            earlier_starts: None,
            warm: None,
            clock: None,
            last_revocation: None,
            platforms: None,
            stops_in_millis: None,
        }
    }
}

/// The latest sandboxes that an agent has tried to start, whatever became of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct EarlierStarts {
    /// It cannot vouch for the epochs before this one.
    pub since: Epoch,
    pub uids: Vec<Uid>,
}

impl EarlierStarts {
    pub fn new(since: Epoch, uids: Vec<Uid>) -> Self {
        Self { since, uids }
    }
}

/// What the log keeps of a heartbeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[doc(hidden)]
#[allow(clippy::exhaustive_structs)]
pub struct AgentProfile {
    pub instance: InstanceId,
    pub capacity: Resources,
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupId>,
    /// How its orders are written.
    pub encoding: Encoding,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_warm: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Platform>>)]
    pub platforms: Option<Arc<[Platform]>>,
}

/// The sum of `uid * (2 * version + 1)` over sandboxes, modulo 2^64.
pub fn roster_digest(sandboxes: impl IntoIterator<Item = (Uid, u64)>) -> Uid {
    let terms = sandboxes.into_iter().map(|(uid, version)| uid.0.wrapping_mul(version << 1 | 1));
    Uid(terms.fold(0, u64::wrapping_add))
}

/// Says that a worker restarted, and its sandboxes are gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct EpochBump {
    pub worker: WorkerId,
    pub instance: InstanceId,
    pub epoch: Epoch,
}

impl EpochBump {
    pub fn new(worker: WorkerId, instance: InstanceId, epoch: Epoch) -> Self {
        Self { worker, instance, epoch }
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Orders {
        /// The agent that is meant. Another one under the same worker id must not act.
        pub instance: InstanceId,
        /// The log that the orders follow from.
        pub log: Uid,
        /// Other logs whose sandboxes a restore has brought into this one.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub merged_logs: Vec<Uid>,
        /// When their sender became the leader. Orders of an earlier leader than the last one heard are late.
        #[serde(default)]
        pub elected_at: Timestamp,
        /// The log's time when they were sent. A lease lasts from then until its deadline.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub sent_at: Option<Timestamp>,
        /// How long to keep a sandbox frozen once its lease has run out, if no order comes.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub max_outage_seconds: Option<u64>,
        /// The same where `on_deadline` is `pause`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub max_paused_seconds: Option<u64>,
        pub orders: Vec<Order>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Order {
    #[non_exhaustive]
    Start {
        #[serde(flatten)]
        target: Target,
        spec: Arc<SandboxSpec>,
        /// For the agent's log. Without it, the claim goes by the sandbox's uid.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        request_id: Option<crate::RequestId>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tenancy: Option<Tenancy>,
        /// Only if the spec has headers, or its lists have been changed. It beats the spec's.
        #[doc(hidden)]
        #[serde(default, skip_serializing_if = "Option::is_none")]
        egress: Option<Arc<EgressOrder>>,
    },
    Renew(Target),
    Pause(Target),
    Resume(Target),
    Stop(Target),
    #[doc(hidden)]
    Save {
        #[serde(flatten)]
        target: Target,
        save: Arc<SaveOrder>,
    },
    #[doc(hidden)]
    Restore {
        #[serde(flatten)]
        target: Target,
        spec: Arc<SandboxSpec>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        request_id: Option<crate::RequestId>,
        tenancy: Tenancy,
        restore: Arc<RestoreOrder>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        egress: Option<Arc<EgressOrder>>,
    },
    /// New lists or values for a sandbox. Only an agent with the label `sandfleet/egress` gets it.
    #[doc(hidden)]
    Egress {
        uid: Uid,
        egress: Arc<EgressOrder>,
    },
    /// Get this image ready for a sandbox that is about to move here, and name it in `prefetched`.
    #[doc(hidden)]
    Prefetch {
        pin: Pin,
    },
    /// Stop the sandboxes of earlier epochs, and take this one.
    #[non_exhaustive]
    Epoch {
        epoch: Epoch,
    },
    /// Report how any of `expected` ended, and list what is running.
    #[non_exhaustive]
    Roster {
        nonce: Uid,
        expected: Vec<Uid>,
        /// After a restore: also say what you know of these.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        recall: Option<Vec<Uid>>,
    },
    /// Remember these proofs that tokens were revoked, for a region that is restored from an older backup.
    #[non_exhaustive]
    Revoked {
        proofs: Vec<Uid>,
    },
    /// Keep these warm sandboxes, and no others. An order of a lower version than the last is late.
    #[non_exhaustive]
    Warm {
        version: u64,
        shares: Vec<WarmShare>,
    },
    /// Beat at this interval.
    #[non_exhaustive]
    Pace {
        interval_millis: u64,
    },
    /// Something that the agent's operator should read.
    #[non_exhaustive]
    Notice {
        message: String,
    },
    /// A kind from a later release, to be skipped.
    Unknown,
}

/// Only a server sends orders.
#[doc(hidden)]
impl Order {
    pub fn start(
        target: Target,
        spec: Arc<SandboxSpec>,
        request_id: Option<crate::RequestId>,
        tenancy: Tenancy,
        egress: Option<Arc<EgressOrder>>,
    ) -> Self {
        Self::Start { target, spec, request_id, tenancy: Some(tenancy), egress }
    }

    pub fn epoch(epoch: Epoch) -> Self {
        Self::Epoch { epoch }
    }

    pub fn roster(nonce: Uid, expected: Vec<Uid>, recall: Option<Vec<Uid>>) -> Self {
        Self::Roster { nonce, expected, recall }
    }

    pub fn revoked(proofs: Vec<Uid>) -> Self {
        Self::Revoked { proofs }
    }

    pub fn warm(version: u64, shares: Vec<WarmShare>) -> Self {
        Self::Warm { version, shares }
    }

    pub fn pace(interval_millis: u64) -> Self {
        Self::Pace { interval_millis }
    }

    pub fn notice(message: String) -> Self {
        Self::Notice { message }
    }
}

growing! {
    /// The sandbox that an order is about.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Target {
        pub id: SandboxId,
        pub uid: Uid,
        /// To be echoed in the report.
        pub version: u64,
        pub epoch: Epoch,
        pub deadline: Timestamp,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Reports {
    pub instance: InstanceId,
    pub epoch: Epoch,
    #[serde(default)]
    pub reports: Vec<Report>,
    /// The answer to a `roster` order. It is read after `reports`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roster: Option<Roster>,
    /// The images of `prefetch` orders that it has ready, or has given up on.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub prefetched: Vec<Digest>,
    /// Answers to `egress` orders.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress: Vec<EgressReport>,
}

impl Reports {
    pub fn new(instance: InstanceId, epoch: Epoch, reports: Vec<Report>) -> Self {
        Self { instance, epoch, reports, roster: None, prefetched: Vec::new(), egress: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Report {
    pub id: SandboxId,
    pub uid: Uid,
    /// That of the latest order that the agent has carried out.
    pub version: u64,
    pub state: ReportedState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Why a sandbox `exited`, if not because its command did or an order said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Which limit a `running` or `paused` sandbox has hit, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strain: Option<String>,
    /// What the agent could save of a `running` or `paused` sandbox.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saves: Option<Saves>,
    /// How its last `save` order has ended.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub save: Option<Box<SaveOutcome>>,
    /// The `running` sandbox has been idle for its `idle_pause_seconds`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_idle: bool,
}

impl Report {
    pub fn new(id: SandboxId, uid: Uid, version: u64, state: ReportedState) -> Self {
        Self {
            id,
            uid,
            version,
            state,
            exit_code: None,
            message: None,
            cause: None,
            strain: None,
            saves: None,
            save: None,
            is_idle: false,
        }
    }

    /// The message, cut to the length that the log keeps.
    #[doc(hidden)]
    pub fn short_message(&self) -> Option<String> {
        self.message.as_deref().map(|message| shortened(message, MAX_MESSAGE_CHARS))
    }

    #[doc(hidden)]
    pub fn short_save_failure(&self) -> Option<String> {
        let SaveOutcome::Failed { message, .. } = self.save.as_deref()? else { return None };
        Some(shortened(message, MAX_MESSAGE_CHARS))
    }

    #[doc(hidden)]
    pub fn short_strain(&self) -> Option<String> {
        self.strain.as_deref().map(|strain| shortened(strain, MAX_MESSAGE_CHARS))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReportedState {
    /// It has the order, and is still getting the image ready.
    Starting,
    Running,
    Paused,
    Exited,
    /// It never ran, and may be tried elsewhere.
    Failed,
    /// A state from a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    Expired,
    OutOfMemory,
    Vanished,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Roster {
    /// From the order.
    pub nonce: Uid,
    pub sandboxes: Vec<RosterEntry>,
    /// Those of the order's `expected` whose exits it has just reported. If such a report is lost, the server asks again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ended: Vec<Uid>,
    /// If the order had `recall`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recollection: Option<Box<Recollection>>,
}

impl Roster {
    pub fn new(nonce: Uid, sandboxes: Vec<RosterEntry>) -> Self {
        Self { nonce, sandboxes, ended: Vec::new(), recollection: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RosterEntry {
    pub id: SandboxId,
    pub uid: Uid,
    pub version: u64,
    /// These three let a restored region take up what its backup lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<Resources>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_paused: bool,
}

impl RosterEntry {
    pub fn new(id: SandboxId, uid: Uid, version: u64) -> Self {
        Self { id, uid, version, deadline: None, size: None, is_paused: false }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_order_is_one_flat_map() {
        let target = Target {
            id: "a".parse().unwrap(),
            uid: Uid(1),
            version: 2,
            epoch: 3.into(),
            deadline: Timestamp::from_millis(0),
        };
        assert_eq!(
            serde_json::to_value(Order::Stop(target)).unwrap(),
            json!({"kind": "stop", "id": "a", "uid": "0000000000000001", "version": 2, "epoch": 3,
                   "deadline": "1970-01-01T00:00:00Z"})
        );
    }

    #[test]
    fn an_unknown_kind_of_order_spoils_no_other() {
        let message = Encoding::MessagePack.encode(&json!({
            "instance": "i", "log": "0000000000000001", "later": true,
            "orders": [{"kind": "teleport", "to": "w2"}, {"kind": "epoch", "epoch": 5}],
        }));
        let orders: Orders = Encoding::MessagePack.decode(&message).unwrap();
        assert_eq!(orders.orders, [Order::Unknown, Order::Epoch { epoch: 5.into() }]);
    }
}
