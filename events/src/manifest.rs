//! Manifests: the objects that `sandfleet kubernetes` keeps in the log. Servers store their text, and never read it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    ApiError, Claim, Driver, EncryptedSecret, Pin, Reason, SandboxId, SandboxKey, SandboxSpec, SandboxState,
    SecretValue, TemplateId, TemplateSettings, TenantId, Timestamp, Uid, WorkerId,
};

/// As an image, and unless a template has this name, it stands for the worker's own `/usr`.
pub const BASE_IMAGE: &str = "base";
const MAX_NAME_BYTES: usize = 253;
/// The event must fit a frame that is nearly full.
const MAX_BYTES: usize = 384 << 10;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ManifestKind {
    /// The manifest belongs to the sandbox of the same id.
    Sandbox,
    Template,
    WarmPool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ManifestKey {
    pub tenant: TenantId,
    pub kind: ManifestKind,
    pub id: SandboxId,
}

impl ManifestKey {
    pub fn of_sandbox(SandboxKey { tenant, id }: SandboxKey) -> Self {
        Self { tenant, kind: ManifestKind::Sandbox, id }
    }

    pub fn sandbox(&self) -> SandboxKey {
        SandboxKey { tenant: self.tenant.clone(), id: self.id.clone() }
    }

    /// The tenant's template that keeps the sandboxes of the warm pool with this `uid`.
    pub fn warm_template(&self, uid: Uid) -> TemplateId {
        format!("{:.100}_{uid}", self.id).parse().expect("an id is a template's name")
    }
}

/// A manifest's content, as the log has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ManifestData {
    pub document: String,
    /// What the document leaves out, such as `env` values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<EncryptedSecret>,
    /// The document has a change that has yet to reach its sandbox.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_due: bool,
}

/// What a manifest shows of its sandbox. It outlasts the sandbox's own record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManifestStatus {
    pub uid: Uid,
    pub state: SandboxState,
    /// When the sandbox entered that state.
    pub since: Timestamp,
    /// The sandbox is paused, and its worker has confirmed that.
    pub is_frozen: bool,
    pub worker: Option<WorkerId>,
    pub deadline: Option<Timestamp>,
    pub reason: Option<Reason>,
    pub exit_code: Option<i32>,
    pub message: Option<String>,
}

/// A manifest as replies show it, or a live sandbox that has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub key: ManifestKey,
    pub name: String,
    pub uid: Uid,
    pub created_at: Timestamp,
    pub create_index: u64,
    /// That of the last event that changed what is shown here.
    pub modify_index: u64,
    pub content: ManifestContent,
    /// None until a sandbox is claimed for it.
    pub status: Option<ManifestStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ManifestContent {
    Document {
        document: String,
        secrets: Option<SecretValue>,
        /// The manifest has secrets that this token may not see, or that this server lacks the key to.
        is_redacted: bool,
    },
    /// The sandbox was claimed by other means.
    Spec(Arc<SandboxSpec>),
}

/// Creates or replaces a manifest, and in the same commit may claim its sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ManifestWrite {
    pub name: String,
    pub document: String,
    pub secrets: Option<SecretValue>,
    pub is_due: bool,
    /// The present `modify_index`, or 0 if the manifest must be new.
    pub cas: u64,
    pub claim: Option<Box<ManifestClaim>>,
    /// For a warm pool: the write is refused if its tenant may not keep this much warm.
    pub warm: Option<WarmRequest>,
    pub is_dry_run: bool,
}

impl ManifestWrite {
    /// What it takes in the log, which has secrets in hexadecimal.
    pub fn bytes(&self) -> usize {
        self.document.len() + 2 * self.secrets.as_ref().map_or(0, |secrets| secrets.expose().len())
    }

    pub fn check(&self) -> Result<(), ApiError> {
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) {
            return Err(ApiError::invalid(format!("name: use 1 to {MAX_NAME_BYTES} bytes")));
        }
        if self.bytes() > MAX_BYTES {
            let message = format!(
                "the object takes {} bytes, where env values count twice: send at most {MAX_BYTES}",
                self.bytes()
            );
            return Err(ApiError::new(crate::ErrorCode::TooLarge, message));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ManifestClaim {
    /// With no `network`, it gets `outbound` if its pool offers that.
    pub claim: Claim,
    /// A template, [`BASE_IMAGE`], or else an image in a registry.
    pub image: String,
    pub needs: PinNeeds,
    /// The warm pool whose sandboxes it is to be like.
    pub warm_pool: Option<SandboxId>,
    /// How long the answer may wait for a pull.
    #[serde(default, with = "crate::duration")]
    pub pull_timeout: Option<Duration>,
}

/// What a sandbox asks of the driver and the disk that its template gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinNeeds {
    pub driver: Option<Driver>,
    pub min_disk_mib: Option<u32>,
    pub max_disk_mib: Option<u32>,
}

impl PinNeeds {
    /// It narrows what a template allows, and never widens it.
    pub fn narrow(self, mut pin: Pin) -> Result<Pin, ApiError> {
        if let Some((wanted, own)) = self.driver.zip(pin.driver).filter(|(wanted, own)| wanted != own) {
            return Err(ApiError::invalid(format!(
                "driver: its template runs on {own}, and not on {wanted}"
            )));
        }
        if self.driver == Some(Driver::Bubblewrap) && !pin.is_on_host {
            return Err(ApiError::invalid("driver: bubblewrap cannot run an image: name another, or none"));
        }
        self.check_disk(Some(&pin))?;
        pin.driver = pin.driver.or(self.driver);
        pin.disk_mib = pin.disk_mib.min(self.max_disk_mib.unwrap_or(u32::MAX).max(1));
        Ok(pin)
    }

    pub fn check_disk(self, pin: Option<&Pin>) -> Result<(), ApiError> {
        let most = pin.map_or_else(|| TemplateSettings::default().disk_mib, |pin| pin.disk_mib);
        if let Some(wanted) = self.min_disk_mib.filter(|&wanted| wanted > most) {
            return Err(ApiError::invalid(format!(
                "disk: its image has {most} MiB, and not {wanted}: ask for less, or use a template with more"
            )));
        }
        if self.max_disk_mib.is_some() && pin.is_none_or(|pin| pin.is_on_host) {
            return Err(ApiError::invalid("disk: only a sandbox with an image has a disk to limit"));
        }
        Ok(())
    }
}

/// The sandboxes that a warm pool is to keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WarmRequest {
    pub count: u32,
    /// As in [`ManifestClaim`].
    pub image: String,
    pub needs: PinNeeds,
    pub cpu_millis: Option<u32>,
    pub memory_mib: Option<u32>,
    pub pool: crate::PoolId,
}

impl WarmRequest {
    pub fn settings_over(&self, mut settings: TemplateSettings) -> TemplateSettings {
        settings.warm = self.count;
        settings.warm_pool = self.pool.clone();
        settings.cpu_millis = self.cpu_millis.unwrap_or(settings.cpu_millis);
        settings.memory_mib = self.memory_mib.unwrap_or(settings.memory_mib);
        settings
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WarmCounts {
    pub placed: u32,
    pub ready: u32,
}

/// One line of the stream of changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ManifestChange {
    Saved(Box<Manifest>),
    Removed {
        key: ManifestKey,
        name: String,
        index: u64,
    },
    /// Every change up to this index has been sent.
    Reached(u64),
}
