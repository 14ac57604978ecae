//! Events about settings, tenants, tokens, templates, jobs and restores.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use utoipa::ToSchema;

use super::build::{BuildJob, Cached};
use super::job::{Capture, SnapshotJob, UploadJob};
use crate::{
    ApiError, AutopilotSettings, Digest, JobId, KeyRing, PartId, SandboxUid, SchedulerSettings, ServerId,
    StoredEnv, Template, TemplateKey, TenantId, TenantLimits, Timestamp, Token, TokenId, Uid,
};
use crate::{Build, BuildFailure, BuildId, BuildTotals};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct OperatorEvent {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<TokenId>,
    pub change: OperatorChange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames, ToSchema)]
pub enum OperatorChange {
    /// The scheduler has new settings.
    SchedulerConfigured {
        #[serde(deserialize_with = "crate::settings::known_fields")]
        settings: SchedulerSettings,
    },
    /// Autopilot has new settings.
    AutopilotConfigured {
        #[serde(deserialize_with = "crate::settings::known_fields")]
        settings: AutopilotSettings,
    },
    /// A tenant was created, or has new limits.
    TenantConfigured {
        tenant: TenantId,
        #[serde(deserialize_with = "crate::settings::known_fields")]
        limits: TenantLimits,
    },
    /// A tenant was deleted, with its ended sandboxes.
    TenantDeleted { tenant: TenantId },
    /// A token was created.
    TokenCreated { token: Token, digest: Digest },
    /// A token works no more.
    TokenRevoked { token: TokenId },
    /// A secret was stored, or has a new value, which `data` has encrypted.
    SecretSaved { secret: crate::Secret, data: crate::EncryptedSecret },
    /// A secret was deleted.
    SecretDeleted { tenant: TenantId, name: crate::SecretName },
    /// An object of the Kubernetes API was created or changed. Its sandbox, if it has one, has the same `id`.
    ManifestSaved {
        tenant: TenantId,
        kind: crate::ManifestKind,
        id: crate::SandboxId,
        name: String,
        uid: Uid,
        data: Arc<crate::ManifestData>,
    },
    /// An object of the Kubernetes API was deleted.
    ManifestDeleted {
        tenant: TenantId,
        kind: crate::ManifestKind,
        id: crate::SandboxId,
        name: String,
        uid: Uid,
    },
    /// A template was added, in place of any with the same name and tenant.
    TemplateSaved { template: Arc<Template> },
    /// A template was deleted.
    TemplateDeleted { template: TemplateKey },
    /// A volume was created.
    VolumeCreated { tenant: TenantId, volume: crate::VolumeName, uid: Uid, size_mib: u32 },
    /// A volume was deleted. Its files are removed next.
    VolumeDeleted { tenant: TenantId, volume: crate::VolumeName, uid: Uid },
    /// A worker has removed the files of a deleted volume from the shared file system.
    VolumeFilesRemoved { uid: Uid },
    /// The region's volumes are on this shared file system. A worker that has another cannot use them.
    VolumeStoreChosen { store: Uid },
    /// A link to a sandbox's port was made. It ends with its sandbox or its token, or when it expires.
    LinkCreated { link: crate::Link, digest: Digest },
    /// A link works no more.
    LinkRevoked { link: crate::Link },
    /// A server was granted the room for a blob, and began to store it.
    UploadStarted { upload: UploadJob },
    /// The blob is stored whole, and has its digest. Any leader can now finish the upload.
    UploadVerified { job: JobId },
    /// The blob can be used. With an `error`, the upload was rolled back instead.
    UploadEnded { job: JobId, error: Option<ApiError> },
    /// A server began to save a sandbox's files, for a template or a fork.
    SnapshotStarted { snapshot: SnapshotJob },
    /// The agent has packed the sandbox's files. The capture replaces any earlier one of the job.
    SnapshotCaptured { job: JobId, server: ServerId, capture: Capture },
    /// The job's server has stopped working on the snapshot, and `server` goes on with it.
    SnapshotTakenOver { job: JobId, server: ServerId },
    /// The template is saved, or the fork's copies are claimed. With an `error`, the snapshot has failed instead.
    SnapshotEnded { job: JobId, server: ServerId, error: Option<ApiError> },
    /// A build was asked for. It waits for its plan.
    BuildCreated { build: Arc<Build> },
    /// The build has its plan, and the leader runs it.
    BuildStarted { tenant: TenantId, build: BuildId, data: Arc<BuildJob> },
    /// The build was broken off, and goes on from its last finished step.
    BuildResumed { tenant: TenantId, build: BuildId },
    /// The build is to fail. It ends once its sandboxes are released.
    BuildCancelled { tenant: TenantId, build: BuildId },
    /// A step's result, or an upload, is kept for the tenant's builds.
    BuildCached { tenant: TenantId, key: Digest, entry: Cached },
    /// The build's templates are saved. With a `failure`, none is. It has `used` these keys of the cache.
    BuildEnded {
        tenant: TenantId,
        build: BuildId,
        failure: Option<BuildFailure>,
        totals: BuildTotals,
        used: Vec<Digest>,
    },
    /// These ended builds, with their logs, and these keys of the cache are forgotten.
    BuildsPruned { tenant: TenantId, builds: Vec<BuildId>, keys: Vec<Digest> },
    /// The log names these parts of checkpoints no more, and never will again, so their chunks are deleted.
    PartsCollected { parts: Vec<PartId> },
    /// A webhook was created or changed. `data` has its secret, encrypted.
    WebhookSaved { webhook: Arc<crate::WebhookConfig>, data: crate::EncryptedSecret },
    /// A webhook was deleted, with the events that waited for it.
    WebhookDeleted { webhook: crate::WebhookKey },
    /// Webhooks have been sent events, which no later leader need send again, or their receivers have begun to fail.
    WebhooksProgressed { progress: Vec<crate::WebhookProgress> },
    /// NATS was asked to remove a peer.
    PeerRemoved { peer: String, reason: String },
    /// The key ring was replaced. `region_key` wraps the newest data key.
    KeysChanged {
        region_key: Option<Uid>,
        #[schema(value_type = Object)]
        data: Arc<KeyRing>,
    },
    /// NATS's store is over half full. Unless `keeps_all_history` is set, the log will be trimmed.
    StoreFilling { used_bytes: u64, limit_bytes: u64, keeps_all_history: bool },
    /// The events up to `through` are gone, and a snapshot stands for them.
    LogTrimmed { through: u64, through_at: Timestamp, reason: String },
    /// Random text, which makes NATS begin a new file, so that a trim deletes the last one whole.
    LogPadded { data: String },
    /// A piece of the state that a restore will put in place, in base64.
    RestoreChunk { data: String },
    /// The `env` of a sandbox in that state, which travels as that of a claim does.
    RestoreEnv {
        uid: SandboxUid,
        env_digest: Digest,
        #[serde(skip)]
        env: Option<Arc<StoredEnv>>,
    },
    /// The state is now the one in this term's chunks. Whoever follows the feed must list again.
    Restored { backup_index: u64, backup_at: Timestamp },
    /// A restore had held these back. Each claim's `SandboxWaiting` follows.
    HeldApproved { tokens: Vec<TokenId>, claims: Vec<SandboxUid> },
}
