//! The vocabulary of sandfleet: ids, resources, events, wire messages and the frame codec. No I/O.
//!
//! What these pages show keeps working in every later release. Those add fields and variants: build a value
//! from [`Default`] or its `new`, then set its fields, and decode replies [`tolerantly`].
//!
//! Hidden items, the log's own types among them, are for sandfleet's crates and change without notice. So do
//! the implementations of `utoipa`'s and `strum`'s traits. Programs read the log's events as [`FeedItem`]s.

#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs)]

pub mod agent;
mod autopilot;
mod build;
#[allow(clippy::exhaustive_enums, clippy::exhaustive_structs)]
mod checkpoint;
mod claim;
#[doc(hidden)]
pub mod closed;
mod digest;
mod driver;
#[doc(hidden)]
pub mod duration;
mod egress;
mod encoding;
mod env;
mod error;
// A match on these has no `_` arm, so a new kind of event fails to compile wherever it must be handled.
#[allow(clippy::exhaustive_enums, clippy::exhaustive_structs)]
mod event;
mod exec;
pub mod executor;
mod feed;
mod fields;
mod fork;
#[doc(hidden)]
#[allow(clippy::exhaustive_enums, clippy::exhaustive_structs)]
pub mod frame;
mod growing;
mod held;
mod id;
mod ingress;
mod keys;
mod labels;
mod lease;
#[allow(clippy::exhaustive_enums, clippy::exhaustive_structs)]
mod lifecycle;
mod link;
#[allow(clippy::exhaustive_enums, clippy::exhaustive_structs)]
mod manifest;
mod metrics;
mod needs;
mod page;
mod pause;
mod plan;
mod pool;
mod process;
mod pull;
mod regions;
mod request_id;
mod resources;
mod sandbox;
mod scheduler;
mod secret;
mod settings;
mod startup;
mod status;
mod store;
mod template;
mod template_id;
mod tenant;
#[doc(hidden)]
#[allow(clippy::exhaustive_structs)]
pub mod text;
mod time;
mod token;
mod uid;
mod upload;
mod usage;
mod volume;
mod warm;
mod webhook;
mod words;
mod worker;

pub use autopilot::{AutopilotSettings, Health, Peer, PeerKind, RaftConfiguration};
pub use build::{
    Build, BuildAction, BuildBase, BuildCache, BuildCopy, BuildFailure, BuildFiles, BuildLog, BuildLogEntry,
    BuildLogKind, BuildPlan, BuildStage, BuildState, BuildStep, BuildTotals, CopySource, NewBuild, NewTags,
};
pub use checkpoint::{CHECKPOINTS_LABEL, Saved};
pub use claim::{Claim, Renewal, Wait};
pub use digest::Digest;
pub use driver::Driver;
pub use egress::{
    AddressRange, Destination, EGRESS_LABEL, Egress, EgressHeader, EgressStatus, HeaderName, HostPattern,
    Refusal,
};
pub use encoding::{Encoding, MAX_MESSAGE_BYTES};
pub use env::Env;
pub use error::{ApiError, ErrorBody, ErrorCode};
pub use exec::{Exec, ExecResult, Logs, SandboxUsage};
pub use feed::{FeedFilter, FeedItem};
pub use fork::{Fork, Forked, Forks, NewSnapshot};
pub use held::{Approval, Held};
pub use id::SecretName;
pub use id::VolumeName;
pub use id::WebhookId;
pub use id::{
    Epoch, ExecId, GroupId, InstanceId, LinkId, PoolId, RegionId, SandboxId, ServerId, TenantId, TokenId,
    Uid, WorkerId,
};
pub use ingress::Ingress;
pub use keys::{DataKey, KeyStatus};
pub use labels::Labels;
pub use link::{IssuedLink, Link, NewLink};
pub use metrics::{Metrics, MetricsSample};
pub use page::{MAX_PAGE_SIZE, Page, SandboxQuery};
pub use pause::{MoveOptions, PauseOptions, PauseWait, ResumeOptions};
pub use plan::{Creation, Deletion, Plan, PlannedMachine, Standing};
pub use pool::{ExpanderKind, Group, Pool, PoolSettings};
pub use process::{PROCESS_LABEL, Process};
pub use pull::RegistryLogin;
pub use regions::{Cursor, MAX_REGIONS, MergedPage, Region, RegionResult, RegionResults};
pub use request_id::RequestId;
pub use resources::Resources;
pub use sandbox::{Class, Network, OnDeadline, Reason, Sandbox, SandboxSpec, SandboxState, SandboxStatus};
pub use scheduler::{Algorithm, Preemption, SchedulerSettings};
pub use secret::{MAX_SECRET_BYTES, NewSecret, Secret, SecretValue};
pub use settings::Versioned;
pub use startup::Startup;
pub use status::{ReleasedCount, Restored, ServerStatus};
pub use store::StoreStatus;
pub use template::{
    IMAGES_LABEL, Image, Layer, OUTBOUND_LABEL, Pin, Template, TemplateKey, TemplateSettings,
};
pub use template_id::TemplateId;
pub use tenant::{Tenant, TenantLimits, Usage};
pub use time::Timestamp;
pub use token::{IssuedToken, Join, NewToken, Role, Token, e2b_key_of, secret_in_e2b_key};
pub use uid::BuildId;
pub use upload::{StoredBlob, TemplateChanges};
pub use usage::{UsageFigures, UsageGap, UsageGroup, UsageQuery, UsageRow, UsageSummary};
pub use volume::{
    EntryAttributes, EntryKind, MountedVolume, NewVolume, VOLUME_STORE_LABEL, VOLUMES_LABEL, Volume,
    VolumeEntry, VolumeMount, VolumePin, VolumeUsage,
};
pub use warm::{WarmPool, WarmShare, WarmStock};
pub use webhook::{IssuedWebhook, NewWebhook, Webhook, WebhookChanges, WebhookStatus};
pub use words::tolerantly;
pub use worker::{
    Binding, Drain, NewWorker, Owner, UidGuard, Worker, WorkerState, WorkerStatus, WorkerUpdate,
};
// No part of the API.
#[doc(hidden)]
pub use {
    checkpoint::{
        Checkpoint, CheckpointKey, ChunkId, KeySource, MAX_PARTS, Part, Platform, SaveFailureCause, Saves,
    },
    claim::ValidClaim,
    egress::known_lists,
    env::{EnvFingerprint, StoredEnv},
    error::excerpt,
    event::{BuildJob, CacheOrigin, Cached},
    event::{
        Capture, Ending, Event, Move, MoveReason, OperatorChange, OperatorEvent, Pause, PauseCause,
        PoolChange, PoolEvent, REVISION, RegionChange, Resumption, SandboxChange, SandboxEvent, Save,
        SaveFailure, SnapshotJob, SnapshotPurpose, UploadJob, WorkerChange, WorkerEvent,
    },
    event::{WebhookConfig, WebhookFailure, WebhookKey, WebhookProgress},
    growing::Fields,
    keys::{KeyRing, StoredKey, Wrapped},
    lease::LeaseRequest,
    lifecycle::{LifecycleEvent, LifecycleStep},
    manifest::{
        BASE_IMAGE, Manifest, ManifestChange, ManifestClaim, ManifestContent, ManifestData, ManifestKey,
        ManifestKind, ManifestStatus, ManifestWrite, PinNeeds, WarmCounts, WarmRequest,
    },
    needs::Ability,
    pool::known_settings,
    sandbox::SandboxKey,
    secret::EncryptedSecret,
    time::{backoff, duration_within},
    uid::{JobId, LogId, PartId, RevocationProof, SandboxUid, WorkerUid},
    webhook::are_e2b_types,
};
