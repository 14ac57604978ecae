//! One attempt at a build, and what it has taken: sandboxes, holds on blobs, and entries of the cache.

use std::sync::{Arc, Mutex, MutexGuard};

use sandfleet_events::{
    ApiError, Build, BuildId, BuildJob, BuildTotals, Digest, Image, Labels, SandboxKey, TenantId,
};
use sandfleet_model::{BuildRecord, Caller};

use super::log::Log;
use crate::state::{Api, Hold};
use crate::templates::manifests::Manifest;

/// Each of a build's sandboxes has this label, with the build's id.
const BUILD_LABEL: &str = "sandfleet/build";

pub(super) struct Run {
    pub api: Arc<Api>,
    pub build: Arc<Build>,
    pub job: Arc<BuildJob>,
    pub caller: Caller,
    /// How many attempts came before this one.
    pub attempt: u32,
    pub log: Log,
    taken: Mutex<Taken>,
}

#[derive(Default)]
pub(super) struct Taken {
    /// Those that may be live.
    pub sandboxes: Vec<SandboxKey>,
    pub claims: u32,
    pub used_keys: Vec<Digest>,
    pub totals: BuildTotals,
    holds: Vec<Hold>,
}

pub(super) fn labels_of(build: BuildId) -> Labels {
    Labels::new([(BUILD_LABEL, build.to_string())]).expect("the label is well-formed")
}

impl Run {
    /// None unless the build is `building`.
    pub fn new(api: Arc<Api>, record: BuildRecord) -> Option<Self> {
        let job = record.job?;
        Some(Self {
            api,
            log: Log::new(record.build.id),
            build: record.build,
            caller: Caller { token: job.asked_by.clone(), is_admin: job.is_admin },
            job,
            attempt: record.resumes,
            taken: Mutex::default(),
        })
    }

    pub fn tenant(&self) -> &TenantId {
        &self.build.tenant
    }

    pub fn taken(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().expect("a panic ends the process")
    }

    pub async fn hold(&self, blob: Digest) {
        if self.taken().holds.iter().all(|hold| hold.digest != blob) {
            let hold = self.api.blobs.hold(blob).await;
            self.taken().holds.push(hold);
        }
    }

    pub async fn hold_layers(&self, image: &Image) {
        for layer in &image.layers {
            self.hold(layer.digest).await;
        }
    }

    /// The image stays for as long as this attempt, whatever becomes of the template or the entry that names it.
    pub async fn open_image(&self, digest: Digest) -> Result<Image, ApiError> {
        self.hold(digest).await;
        let image = self.api.image(digest).await?;
        self.hold_layers(&image).await;
        Ok(image)
    }

    /// Its layers are stored already.
    pub async fn store_image(&self, image: &Image) -> Result<Digest, ApiError> {
        let manifest = Manifest::of(image)?;
        let digest = manifest.digest;
        self.hold(digest).await;
        self.api.store_manifest(manifest, Some(self.tenant())).await?;
        Ok(digest)
    }
}
