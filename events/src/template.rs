//! Templates, and the images that they pin.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::resources::within;
use crate::{
    ApiError, Checkpoint, Digest, Driver, PoolId, Resources, SandboxId, TemplateId, TenantId, Timestamp,
};

/// A worker has this label, as `true`, if one of its drivers runs images.
pub const IMAGES_LABEL: &str = "sandfleet/images";
/// Likewise if it can give a sandbox the network `outbound`.
pub const OUTBOUND_LABEL: &str = "sandfleet/outbound";
const MAX_WARM: u32 = 1000;
const MAX_DISK_MIB: u32 = 1 << 20;
const MAX_SOURCE_BYTES: usize = 1024;

/// What a sandbox's files start from. It is stored as JSON, and named by the digest of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Image {
    /// Its layers lie over the worker's own `/usr`, as in a snapshot of a sandbox that had no template.
    pub is_on_host: bool,
    /// From the bottom up.
    pub layers: Vec<Layer>,
    pub env: BTreeMap<String, String>,
    /// Whom commands run as. With none, `user` if the image has one, and otherwise root.
    pub user: Option<String>,
    /// Where commands start. With none, in their user's home.
    pub workdir: Option<String>,
    /// A service that each of its sandboxes has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup: Option<crate::Startup>,
}

/// A tar file with OCI's whiteouts: plain, gzip or zstd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Layer {
    #[schema(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
    pub digest: Digest,
    pub bytes: u64,
    /// What a sandbox wrote, with the whiteouts of overlayfs. These come last.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_snapshot: bool,
}

impl Layer {
    pub fn new(digest: Digest, bytes: u64) -> Self {
        Self { digest, bytes, is_snapshot: false }
    }
}

/// A tenant's own template hides a shared one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[allow(clippy::exhaustive_structs, reason = "these two are what a name is")]
pub struct TemplateKey {
    pub name: TemplateId,
    /// With none, every tenant may use it.
    pub tenant: Option<TenantId>,
}

impl fmt::Display for TemplateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.tenant {
            None => write!(f, "{}", self.name),
            Some(tenant) => write!(f, "{} of tenant {tenant}", self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Template {
    pub name: TemplateId,
    /// With none, every tenant may use it.
    pub tenant: Option<TenantId>,
    pub created_at: Timestamp,
    /// The digest of its [`Image`].
    #[schema(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
    pub image: Digest,
    /// As in its image. Any driver can run such a template.
    pub is_on_host: bool,
    /// The size of its layers together, as they are stored.
    pub bytes: u64,
    /// Where the image came from, for people to read.
    pub source: String,
    /// Set if it is a snapshot.
    pub snapshot_of: Option<SandboxId>,
    /// Set if a build has made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<crate::BuildId>,
    pub settings: TemplateSettings,
    /// For a snapshot with memory, the main program that runs in it. It becomes the `command` of each claim.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// Set if its sandboxes start from a checkpoint over the image, as those of a snapshot with memory do.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Arc<Checkpoint>>,
}

impl Template {
    #[doc(hidden)]
    pub fn new(key: TemplateKey, digest: Digest, image: &Image, source: String, now: Timestamp) -> Self {
        Self {
            name: key.name,
            tenant: key.tenant,
            created_at: now,
            image: digest,
            is_on_host: image.is_on_host,
            bytes: image.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.bytes)),
            source,
            snapshot_of: None,
            build: None,
            settings: TemplateSettings::default(),
            command: Vec::new(),
            checkpoint: None,
        }
    }

    /// Whether its sandboxes start with the memory and processes of the one that it is a snapshot of.
    pub fn has_memory(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.memory.is_some())
    }

    pub fn key(&self) -> TemplateKey {
        TemplateKey { name: self.name.clone(), tenant: self.tenant.clone() }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        if self.source.len() > MAX_SOURCE_BYTES {
            return Err(ApiError::invalid(format!(
                "source: is too long: use at most {MAX_SOURCE_BYTES} bytes"
            )));
        }
        if self.settings.driver == Some(Driver::Bubblewrap) && !self.is_on_host {
            return Err(ApiError::invalid(
                "driver: bubblewrap cannot run an image: use runc, runsc or qemu, or name none",
            ));
        }
        if self.checkpoint.is_some() && self.settings.warm > 0 {
            return Err(ApiError::invalid(
                "warm: a template that starts from a checkpoint cannot be kept warm: set it to 0",
            ));
        }
        self.settings.check()
    }

    #[doc(hidden)]
    pub fn pin(&self) -> Pin {
        let TemplateSettings { driver, disk_mib, .. } = self.settings;
        Pin { image: self.image, is_on_host: self.is_on_host, driver, disk_mib, has_command: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct TemplateSettings {
    /// With none, the worker's first that can run it.
    pub driver: Option<Driver>,
    /// For claims that name no size, and for warm sandboxes. Default 500.
    #[schema(minimum = 1, maximum = 1000000000)]
    pub cpu_millis: u32,
    /// For claims that name none, and are promised less. With none, they do not burst.
    #[schema(minimum = 1, maximum = 1000000000)]
    pub cpu_max_millis: Option<u32>,
    /// For claims that name no size, and for warm sandboxes. Default 512.
    #[schema(minimum = 1, maximum = 1000000000)]
    pub memory_mib: u32,
    /// How much a sandbox may write over the image. Default 10,240.
    #[schema(minimum = 1, maximum = 1048576)]
    pub disk_mib: u32,
    /// How many sandboxes are kept started, for claims to take. Default 0.
    #[schema(maximum = 1000)]
    pub warm: u32,
    /// Where they are kept.
    pub warm_pool: PoolId,
}

impl Default for TemplateSettings {
    fn default() -> Self {
        Self {
            driver: None,
            cpu_millis: crate::resources::DEFAULT_CPU_MILLIS,
            cpu_max_millis: None,
            memory_mib: crate::resources::DEFAULT_MEMORY_MIB,
            disk_mib: 10_240,
            warm: 0,
            warm_pool: PoolId::default(),
        }
    }
}

impl TemplateSettings {
    pub fn size(&self) -> Resources {
        Resources { cpu_millis: self.cpu_millis, memory_mib: self.memory_mib, slots: 1 }
    }

    /// Refuses values that could not work, by their key.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        within("cpu_millis", self.cpu_millis, 1, Resources::MAX.cpu_millis)?;
        within("cpu_max_millis", self.cpu_max_millis.unwrap_or(1), 1, Resources::MAX.cpu_millis)?;
        within("memory_mib", self.memory_mib, 1, Resources::MAX.memory_mib)?;
        within("disk_mib", self.disk_mib, 1, MAX_DISK_MIB)?;
        within("warm", self.warm, 0, MAX_WARM).map(drop)
    }
}

growing! {
    /// What a claim's template stood for when it was made. A later change of the template leaves it as it is.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
    pub struct Pin {
        #[schema(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
        pub image: Digest,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub is_on_host: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub driver: Option<Driver>,
        pub disk_mib: u32,
        /// The sandbox's `command` is that of a template with memory, and was not in its claim.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub has_command: bool,
    }
}
