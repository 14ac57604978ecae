//! An image's JSON, which is a blob like its layers.

use std::convert::Infallible;

use sandfleet_bus::internal::Bus;
use sandfleet_events::{ApiError, Digest, Encoding, Image, TenantId};
use sandfleet_images::{MAX_LAYERS, MAX_MANIFEST_BYTES, MAX_SNAPSHOT_DEPTH};

use super::{Hold, Incoming};
use crate::api::{Api, try_again};

/// Every sandbox's guest is given these.
const MAX_SETUP_BYTES: usize = 64 << 10;

pub(super) fn missing(digest: Digest) -> ApiError {
    ApiError::not_found(format!(
        "this region does not have blob {digest:.12}, as after a restore from a backup: add the template again"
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
        _ => Ok(()),
    }
}

/// None if it is not stored, or is damaged.
pub(super) async fn read(bus: &Bus, digest: Digest) -> Result<Option<Image>, ApiError> {
    let Some(seal) = bus.seal_of(digest).await.map_err(try_again)? else { return Ok(None) };
    let json = bus.read_piece(seal.upload, 0).await.map_err(try_again)?;
    Ok(json.filter(|json| Digest::of(&[json]) == digest).and_then(|json| serde_json::from_slice(&json).ok()))
}

impl Api {
    pub async fn image(&self, digest: Digest) -> Result<Image, ApiError> {
        read(&self.link()?.bus, digest).await?.ok_or_else(|| missing(digest))
    }

    /// Stores an image whose layers are all there. The first hold is on its JSON, and the rest on those.
    pub async fn store_image(&self, image: &Image, tenant: Option<&TenantId>) -> Result<Vec<Hold>, ApiError> {
        let json = Encoding::Json.encode(image);
        let (digest, bytes) = (Digest::of(&[&json]), json.len() as u64);
        if bytes > MAX_MANIFEST_BYTES {
            return Err(ApiError::invalid("image: is over 256 KiB as JSON: shorten its env"));
        }
        let mut holds = vec![self.blobs.hold(digest).await];
        for layer in &image.layers {
            let hold = self.blobs.hold(layer.digest).await;
            if self.blob_size(&hold).await? != Some(layer.bytes) {
                return Err(ApiError::conflict(format!(
                    "image: layer {} of {} bytes is not stored: PUT it to /v1/blobs first",
                    layer.digest, layer.bytes
                )));
            }
            holds.push(hold);
        }
        if self.blob_size(&holds[0]).await?.is_none() || read(&self.link()?.bus, digest).await?.is_none() {
            let body = futures::stream::iter([Ok::<_, Infallible>(json.into())]);
            self.store_blob(&holds[0], Incoming { bytes, tenant, body }).await?;
        }
        // A snapshot is not what a layer awaits, though it may lie on that layer.
        holds.iter().filter(|_| tenant.is_none()).for_each(Hold::stop_awaiting);
        Ok(holds)
    }
}
