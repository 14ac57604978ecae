//! What callers, agents and executors ask for.

use std::time::Duration;

use sandfleet_events::agent::{EpochBump, Heartbeat, Reports};
use sandfleet_events::executor::Inventory;
use sandfleet_events::{
    ApiError, Approval, Digest, Encoding, Join, LeaseRequest, SandboxKey, Saved, Template, TemplateKey,
    TenantId, Timestamp, Token, TokenId, WorkerId, WorkerUpdate,
};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::records::sandbox::Receipt;
use crate::state::jobs::JobStep;

/// Whose request it is. The default is sandfleet's own.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub token: Option<TokenId>,
    /// An admin may claim while `reject_claims` is set.
    pub is_admin: bool,
}

/// The way back to a caller. It holds the caller's place in its lane until it is used or dropped.
pub struct Reply<T> {
    pub caller: Caller,
    answer: oneshot::Sender<Result<T, ApiError>>,
    _pass: OwnedSemaphorePermit,
}

impl<T> Reply<T> {
    pub fn new(caller: Caller, pass: OwnedSemaphorePermit) -> (Self, oneshot::Receiver<Result<T, ApiError>>) {
        let (answer, answered) = oneshot::channel();
        (Self { caller, answer, _pass: pass }, answered)
    }

    pub(super) fn send(self, answer: Result<T, ApiError>) {
        // A caller that hung up needs no answer.
        let _ = self.answer.send(answer);
    }
}

/// What a caller asks of a sandbox. It follows the claim from actor to actor, and only the holder answers.
pub struct Request {
    pub key: SandboxKey,
    pub action: Action,
    pub reply: Reply<Receipt>,
}

#[derive(Clone, Debug)]
pub enum Action {
    Release,
    Change(LeaseChange),
    /// Replaces its lists and headers.
    ChangeEgress(Option<Box<sandfleet_events::Egress>>),
    /// To this worker, or to one that the Planner chooses.
    Move(Option<WorkerId>),
}

/// Each gives a sandbox a new lease. The default of the last three is the ttl that it was claimed with.
#[derive(Clone, Copy, Debug)]
pub enum LeaseChange {
    Renew(LeaseRequest),
    /// With `hibernates`, the sandbox gives up its room as soon as it is saved.
    Pause {
        keeps: Saved,
        hibernates: bool,
    },
    Resume(LeaseRequest),
    /// A resume for a call, which never shortens the lease that an idle sandbox had.
    Wake(LeaseRequest),
    /// A hibernated sandbox starts afresh from its files. Any other is resumed.
    Restart(LeaseRequest),
}

impl LeaseChange {
    /// A pause with the defaults.
    pub const PAUSE: Self = Self::Pause { keeps: Saved::Memory, hibernates: false };

    pub(crate) fn lease(self) -> LeaseRequest {
        match self {
            Self::Renew(lease) | Self::Resume(lease) | Self::Wake(lease) | Self::Restart(lease) => lease,
            Self::Pause { .. } => LeaseRequest::Default,
        }
    }
}

/// Each acts only if its `uid` and `version`, where given, are the record's.
#[derive(Clone, Debug)]
pub enum Operation {
    Update(Box<WorkerUpdate>),
    Cordon { uid: Option<String> },
    Uncordon { uid: Option<String> },
    Drain { uid: Option<String>, within: Option<Duration> },
    Delete { uid: Option<String>, version: Option<u64> },
}

/// New values, by the name of the setting.
pub type Changes = serde_json::Map<String, serde_json::Value>;

/// Each `cas`, if it is given, must be the present `modify_index`.
pub enum Control {
    ConfigureScheduler {
        changes: Changes,
        cas: Option<u64>,
    },
    ConfigureAutopilot {
        changes: Changes,
        cas: Option<u64>,
    },
    ConfigureTenant {
        tenant: TenantId,
        changes: Changes,
        cas: Option<u64>,
    },
    DeleteTenant(TenantId),
    CreateToken {
        token: Token,
        digest: Digest,
    },
    RevokeToken(TokenId),
    ChangeWebhook(Box<crate::state::webhooks::WebhookRequest>),
    CreateLink {
        link: sandfleet_events::Link,
        digest: Digest,
    },
    RevokeLink(sandfleet_events::Link),
    /// For any manifest but a sandbox's.
    Manifest(Box<super::manifests::ManifestRequest>),
    /// Its `cas` is the secret's version, or 0 if it must be new.
    SaveSecret {
        tenant: TenantId,
        name: sandfleet_events::SecretName,
        secret: sandfleet_events::NewSecret,
        cas: Option<u64>,
    },
    DeleteSecret {
        tenant: TenantId,
        name: sandfleet_events::SecretName,
    },
    /// Lets through what a restore has held back.
    Approve(Approval),
    /// Replaces any template of the same name and tenant.
    SaveTemplate(Template),
    DeleteTemplate(TemplateKey),
    Build(Box<crate::state::builds::BuildCommand>),
    Volume(VolumeControl),
    /// The step and the template that it `saves` are committed together, or neither is.
    AdvanceJob {
        step: Box<JobStep>,
        saves: Option<Template>,
    },
    Join {
        with: TokenId,
        join: Join,
    },
    NotePeerRemoved {
        peer: String,
        reason: String,
    },
}

pub enum VolumeControl {
    Create {
        tenant: TenantId,
        wanted: sandfleet_events::NewVolume,
    },
    Delete {
        tenant: TenantId,
        name: sandfleet_events::VolumeName,
    },
    /// For volumes that were created before any worker had a shared file system.
    ChooseStore,
    /// The files of this deleted volume are gone.
    NoteRemoved(sandfleet_events::Uid),
}

/// An inventory, as its stream has it.
pub struct Reported {
    pub inventory: Inventory,
    /// The inventory's place in the stream. An inventory may arrive twice, and after a later one.
    pub sequence: u64,
    pub at: Timestamp,
}

/// A message from an agent.
pub enum Signal {
    Heartbeat { heartbeat: Box<Heartbeat>, encoding: Encoding, heard_at: Timestamp },
    EpochBump { bump: EpochBump, reply: Reply<()> },
    Reports(Reports),
}

impl Signal {
    /// The signal's name in the count of dropped messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Heartbeat { .. } => "heartbeats",
            Self::EpochBump { .. } => "epochs",
            Self::Reports(_) => "reports",
        }
    }
}
