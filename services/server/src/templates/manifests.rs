//! An image's manifest: its JSON, which is a blob like its layers.

use std::convert::Infallible;

use bytes::Bytes;
use futures::TryStreamExt;
use sandfleet_events::{ApiError, Digest, Encoding, ErrorCode, Image, TenantId};
use sandfleet_images::{MAX_LAYERS, MAX_MANIFEST_BYTES, MAX_SNAPSHOT_DEPTH};

use crate::state::{Api, Hold};

/// Every sandbox's guest is given these.
const MAX_SETUP_BYTES: usize = 64 << 10;

pub(super) struct Manifest {
    pub digest: Digest,
    json: Bytes,
}

impl Manifest {
    pub fn of(image: &Image) -> Result<Self, ApiError> {
        let json = Encoding::Json.encode(image);
        if json.len() as u64 > MAX_MANIFEST_BYTES {
            return Err(ApiError::invalid("image: is over 256 KiB as JSON: shorten its env"));
        }
        Ok(Self { digest: Digest::of(&[&json]), json: json.into() })
    }
}

pub(super) fn missing(digest: Digest) -> ApiError {
    ApiError::not_found(format!(
        "this region does not have blob {digest:.12}, as after the restore of a backup with no blobs: \
         add the template again"
    ))
}

pub(crate) fn check_image(image: &Image) -> Result<(), ApiError> {
    let refuse = |why: String| Err(ApiError::invalid(format!("image: {why}")));
    let snapshots = image.layers.iter().filter(|layer| layer.is_snapshot).count();
    let texts = image.env.iter().flat_map(<[_; 2]>::from).chain(&image.user).chain(&image.workdir);
    match image.layers.len() {
        0 => refuse("has no layer: name an image that has files".to_owned()),
        2.. if image.is_on_host => refuse("is_on_host goes with one layer: send one".to_owned()),
        all if all - snapshots > MAX_LAYERS || snapshots > MAX_SNAPSHOT_DEPTH => {
            refuse(format!("has over {MAX_LAYERS} layers or {MAX_SNAPSHOT_DEPTH} snapshots: merge some"))
        }
        _ if !image.layers.is_sorted_by_key(|layer| layer.is_snapshot) => {
            refuse("has a layer on top of a snapshot: put the snapshots last".to_owned())
        }
        _ if texts.clone().map(String::len).sum::<usize>() > MAX_SETUP_BYTES => {
            refuse("its env, user and workdir are over 64 KiB: shorten them".to_owned())
        }
        _ if texts.clone().any(|text| text.contains('\0'))
            || image.env.keys().any(|name| name.is_empty() || name.contains('=')) =>
        {
            refuse("nothing can hold NUL, and a name in env cannot be empty or hold '='".to_owned())
        }
        _ => image.startup.iter().try_for_each(sandfleet_events::Startup::check),
    }
}

impl Api {
    /// An image that the region lacks has the code `not_found`, and a damaged one `internal`.
    pub async fn image(&self, digest: Digest) -> Result<Image, ApiError> {
        let unsound = || {
            ApiError::new(
                ErrorCode::Internal,
                format!("blob {digest:.12} is no image: add the template again"),
            )
        };
        let blob = self.read_blob(digest).await?.ok_or_else(|| missing(digest))?;
        if blob.bytes > MAX_MANIFEST_BYTES {
            return Err(unsound());
        }
        let json: Vec<Bytes> = blob.body.try_collect().await?;
        serde_json::from_slice(&json.concat()).map_err(|_| unsound())
    }

    /// Stores the manifest anew unless it can be read. The caller keeps the collector off it.
    pub(super) async fn store_manifest(
        &self,
        manifest: Manifest,
        tenant: Option<&TenantId>,
    ) -> Result<(), ApiError> {
        if self.image(manifest.digest).await.is_ok() {
            return Ok(());
        }
        let job = self.upload_job(manifest.digest, manifest.json.len() as u64, tenant);
        self.upload(job, futures::stream::iter([Ok::<_, Infallible>(manifest.json)])).await
    }

    /// Stores an image whose layers are all there. The first hold is on its manifest, and the rest on those.
    pub async fn store_image(&self, image: &Image) -> Result<Vec<Hold>, ApiError> {
        let manifest = Manifest::of(image)?;
        let mut holds = vec![self.blobs.hold(manifest.digest).await];
        for layer in &image.layers {
            let hold = self.blobs.hold(layer.digest).await;
            if self.renew_seal(&hold, |_| {}).await?.is_none_or(|seal| seal.bytes != layer.bytes) {
                return Err(ApiError::conflict(format!(
                    "image: layer {} of {} bytes is not stored: PUT it to /v1/blobs first",
                    layer.digest, layer.bytes
                )));
            }
            holds.push(hold);
        }
        self.renew_seal(&holds[0], |_| {}).await?;
        self.store_manifest(manifest, None).await?;
        // The template that the layers awaited has come.
        for hold in &holds {
            self.renew_seal(hold, |seal| seal.kept_until = None).await?;
        }
        Ok(holds)
    }
}
