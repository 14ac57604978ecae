//! Everything that the log records. Every variant has braces, so that it can gain optional fields.
//!
//! `asked_by` is the token whose request an event answers. Without it, sandfleet decided or an agent reported.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use crate::agent::{AgentProfile, RosterEntry};
use crate::{
    ApiError, AutopilotSettings, Digest, Epoch, GroupId, Labels, Owner, PoolId, PoolSettings, Reason,
    RequestId, Resources, SandboxId, SandboxKey, SandboxSpec, SchedulerSettings, SealedEnv, ServerId,
    Template, TemplateKey, TenantId, TenantLimits, Timestamp, Token, TokenId, Uid, WarmShare, WorkerId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    Region(RegionChange),
    Operator(Box<OperatorEvent>),
    Pool(PoolEvent),
    Worker(WorkerEvent),
    Sandbox(SandboxEvent),
}

impl Event {
    /// The event's name in the feed, such as `SandboxBound`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Region(change) => change.into(),
            Self::Operator(event) => (&event.change).into(),
            Self::Pool(event) => (&event.change).into(),
            Self::Worker(event) => (&event.change).into(),
            Self::Sandbox(event) => (&event.change).into(),
        }
    }

    /// Every name that [`Self::kind`] can give.
    pub fn kinds() -> impl Iterator<Item = &'static str> {
        [
            RegionChange::VARIANTS,
            OperatorChange::VARIANTS,
            PoolChange::VARIANTS,
            WorkerChange::VARIANTS,
            SandboxChange::VARIANTS,
        ]
        .into_iter()
        .flatten()
        .copied()
    }

    pub fn asked_by(&self) -> Option<&TokenId> {
        match self {
            Self::Region(_) => None,
            Self::Operator(event) => event.asked_by.as_ref(),
            Self::Pool(event) => event.asked_by.as_ref(),
            Self::Worker(event) => event.asked_by.as_ref(),
            Self::Sandbox(event) => event.asked_by.as_ref(),
        }
    }

    /// The digest of its `env` values, and their place, if it has any.
    pub(crate) fn env_slot(&mut self) -> Option<(Digest, &mut Option<Arc<SealedEnv>>)> {
        match self {
            Self::Sandbox(SandboxEvent {
                change: SandboxChange::Claimed { env_digest, env, .. }, ..
            }) => Some(((*env_digest)?, env)),
            Self::Operator(event) => match &mut event.change {
                OperatorChange::RestoreEnv { env_digest, env, .. } => Some((*env_digest, env)),
                _ => None,
            },
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[non_exhaustive]
pub enum RegionChange {
    /// `log` is chosen by the first leader, and tells this log from any other.
    LeaderElected { server: ServerId, term: u64, log: Uid },
    /// The first token, which has role `admin`.
    TokenSeeded { digest: Digest },
    /// A claim from the work queue, which has nobody to answer to, was not accepted.
    ClaimRefused { tenant: TenantId, sandbox: Option<SandboxId>, error: ApiError },
    /// A claim went on to another region. Until then, a repeat of it does too, so that it cannot run in both.
    ClaimSpilled { tenant: TenantId, sandbox: SandboxId, until: Timestamp, may_wait: bool, message: String },
    /// Sandboxes that ended before this time can no longer be read, and their ids are free.
    EndedSandboxesDropped { ended_before: Timestamp },
    /// Every decision up to this index is in the stream of decisions.
    DecisionsPublished { through: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperatorEvent {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: OperatorChange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[non_exhaustive]
pub enum OperatorChange {
    SchedulerConfigured {
        #[serde(deserialize_with = "crate::settings::known_fields")]
        settings: SchedulerSettings,
    },
    AutopilotConfigured {
        #[serde(deserialize_with = "crate::settings::known_fields")]
        settings: AutopilotSettings,
    },
    TenantConfigured {
        tenant: TenantId,
        #[serde(deserialize_with = "crate::settings::known_fields")]
        limits: TenantLimits,
    },
    TenantDeleted {
        tenant: TenantId,
    },
    TokenCreated {
        token: Token,
        digest: Digest,
    },
    TokenRevoked {
        token: TokenId,
    },
    /// It replaces any template of the same name and tenant.
    TemplateSaved {
        template: Arc<Template>,
    },
    TemplateDeleted {
        template: TemplateKey,
    },
    /// It only tells of what NATS was asked to do.
    PeerRemoved {
        peer: String,
        reason: String,
    },
    /// A piece of the state that a restore will put in place, in base64.
    RestoreChunk {
        data: String,
    },
    /// The `env` of a sandbox in that state, which travels as that of a claim does.
    RestoreEnv {
        uid: Uid,
        env_digest: Digest,
        #[serde(skip)]
        env: Option<Arc<SealedEnv>>,
    },
    /// The state is now the one in this term's chunks. Whoever follows the feed must list again.
    Restored {
        backup_index: u64,
        backup_at: Timestamp,
    },
}

impl OperatorChange {
    pub fn asked_by(self, asked_by: Option<TokenId>) -> Event {
        Event::Operator(Box::new(OperatorEvent { asked_by, change: self }))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolEvent {
    pub pool: PoolId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: PoolChange,
}

impl PoolEvent {
    pub fn new(pool: PoolId, change: PoolChange) -> Self {
        Self { pool, asked_by: None, change }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[strum(prefix = "Pool")]
#[non_exhaustive]
pub enum PoolChange {
    Configured {
        #[serde(deserialize_with = "crate::pool::known_settings")]
        settings: Arc<PoolSettings>,
    },
    /// Every machine that it has now is to be replaced.
    RollStarted {},
    /// `capacity` and `labels` are the group's.
    ScaledOut {
        group: GroupId,
        machines: Vec<WorkerId>,
        capacity: Resources,
        labels: Labels,
        asked_at: Timestamp,
        reason: String,
    },
    /// The inventory has a machine that the planner did not ask for.
    MachineAdopted { machine: WorkerId, group: GroupId, found_at: Timestamp },
    /// Its worker is ready for the first time.
    MachineBooted {
        machine: WorkerId,
        booted_at: Timestamp,
        /// The labels of the abilities that it has.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        abilities: Option<Labels>,
    },
    /// `successor` will take the place of `machine`.
    SuccessorChosen { machine: WorkerId, successor: WorkerId },
    /// It is also the tombstone: no worker can register under this id again.
    ScaledIn { machine: WorkerId, uid: Option<Uid>, reason: String },
    /// Neither the inventory nor a worker is left of it.
    MachineGone { machine: WorkerId },
    /// Other groups are tried first up to `until`, and this one not at all before `retry_at`.
    GroupBackedOff { group: GroupId, since: Timestamp, retry_at: Timestamp, until: Timestamp, reason: String },
}

impl PoolChange {
    /// The machines that it is about.
    pub fn machines(&self) -> &[WorkerId] {
        match self {
            Self::ScaledOut { machines, .. } => machines,
            Self::MachineAdopted { machine, .. }
            | Self::MachineBooted { machine, .. }
            | Self::SuccessorChosen { machine, .. }
            | Self::ScaledIn { machine, .. }
            | Self::MachineGone { machine } => std::slice::from_ref(machine),
            Self::Configured { .. } | Self::RollStarted {} | Self::GroupBackedOff { .. } => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerEvent {
    pub worker: WorkerId,
    pub uid: Uid,
    pub pool: PoolId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: WorkerChange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[strum(prefix = "Worker")]
#[non_exhaustive]
pub enum WorkerChange {
    Registered {
        epoch: Epoch,
        labels: Labels,
    },
    /// Its agent appeared, or now says something else of itself.
    Described {
        agent: Arc<AgentProfile>,
    },
    Ready {},
    NotReady {},
    Lost {},
    Relabelled {
        labels: Labels,
    },
    EpochRaised {
        epoch: Epoch,
    },
    EpochObserved {
        epoch: Epoch,
    },
    /// Only the planner gives a reason.
    Cordoned {
        #[serde(default)]
        by: Owner,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Uncordoned {
        #[serde(default)]
        by: Owner,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Draining {
        deadline: Option<Timestamp>,
    },
    Retired {},
    /// Its machine is being scaled in, so it stays retired for good.
    Tombstoned {},
    /// It kept failing starts.
    SetAside {
        until: Timestamp,
    },
    Reinstated {},
    /// The warm sandboxes that it is to keep, in place of any before.
    WarmShared {
        version: u64,
        shares: Vec<WarmShare>,
    },
    /// It is to keep no warm sandbox, and its agent has said that it holds none.
    WarmCleared {},
    /// Its roster has a sandbox that is not bound to it, which will be stopped.
    StrayFound {
        stray: RosterEntry,
        give_up_at: Timestamp,
    },
    /// After a restore, its roster has a sandbox that the backup lacks. That keeps its room, and finishes its lease.
    StraySpared {
        stray: RosterEntry,
    },
    /// After a restore, it joined with sandboxes. It is left alone until its agent has said which.
    Unverified {},
    /// Its agent has reported since the restore.
    Verified {},
    /// These sandboxes are no concern of it any more: the agent says that they are gone, or their leases ran out.
    StopsSettled {
        uids: Vec<Uid>,
    },
    /// It will be deleted once its sandboxes have crashed for this reason.
    Deleting {
        reason: Reason,
    },
    Deleted {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxEvent {
    pub sandbox: SandboxId,
    pub tenant: TenantId,
    pub uid: Uid,
    pub pool: PoolId,
    /// The worker that it is bound to, before or by this event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<WorkerId>,
    /// The sandbox's version after this event.
    pub version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: SandboxChange,
}

impl SandboxEvent {
    pub fn key(&self) -> SandboxKey {
        SandboxKey { tenant: self.tenant.clone(), id: self.sandbox.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[strum(prefix = "Sandbox")]
#[non_exhaustive]
pub enum SandboxChange {
    Claimed {
        created_at: Timestamp,
        spec: Arc<SandboxSpec>,
        /// The caller's name for its request.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        request_id: Option<RequestId>,
        /// Stands for `env` in the hash chain.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        env_digest: Option<Digest>,
        /// Travels in the frame's own section, never with the event.
        #[serde(skip)]
        env: Option<Arc<SealedEnv>>,
    },
    /// It found no room, or now waits for another reason.
    Waiting {
        message: String,
    },
    Bound {
        epoch: Epoch,
        size: Resources,
        bound_at: Timestamp,
        deadline: Timestamp,
        /// It starts from an image, so a failure to start may be no fault of the worker's.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_pinned: bool,
    },
    /// Its agent is still getting its image ready, which does not count against a ttl.
    Delayed {
        deadline: Timestamp,
    },
    /// `deadline` is set if a slow start was given back.
    Started {
        /// The version that the agent echoed.
        confirmed: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        deadline: Option<Timestamp>,
    },
    Renewed {
        deadline: Timestamp,
    },
    /// Its lease is replaced by one of `max_paused`.
    Paused {
        deadline: Timestamp,
    },
    Resumed {
        deadline: Timestamp,
    },
    /// The agent has carried out the order of this version.
    LeaseConfirmed {
        confirmed: u64,
    },
    /// After a restore, its agent has a later lease than the backup. The version leaps to the agent's.
    LeaseAdopted {
        deadline: Timestamp,
        is_paused: bool,
    },
    /// It has hit one of its limits, and lives on. With no message, that is over.
    Strained {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
        since: Timestamp,
    },
    /// Its start failed, and it waits for another worker.
    Requeued {
        message: String,
    },
    Crashed(Ending),
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub reason: Reason,
    pub ended_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Its agent may still be running it, and must be told to stop.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_stop: bool,
}

impl SandboxChange {
    pub fn ending(&self) -> Option<&Ending> {
        match self {
            Self::Crashed(ending) | Self::Ended(ending) => Some(ending),
            _ => None,
        }
    }
}

impl From<Ending> for SandboxChange {
    fn from(ending: Ending) -> Self {
        match ending.reason.state() {
            crate::SandboxState::Crashed => Self::Crashed(ending),
            _ => Self::Ended(ending),
        }
    }
}

impl From<RegionChange> for Event {
    fn from(change: RegionChange) -> Self {
        Self::Region(change)
    }
}

impl From<PoolEvent> for Event {
    fn from(event: PoolEvent) -> Self {
        Self::Pool(event)
    }
}

impl From<WorkerEvent> for Event {
    fn from(event: WorkerEvent) -> Self {
        Self::Worker(event)
    }
}

impl From<SandboxEvent> for Event {
    fn from(event: SandboxEvent) -> Self {
        Self::Sandbox(event)
    }
}
