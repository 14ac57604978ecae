//! The blobs that a state needs, held so that none is collected while a backup or a restore relies on it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use sandfleet_events::{ApiError, Digest, ErrorCode};
use sandfleet_model::Snapshot;

use crate::state::{Api, Hold};

/// An image that a template or a live sandbox starts from.
pub(super) struct NeededImage {
    pub digest: Digest,
    /// Such as `template deps of tenant acme`.
    pub user: String,
    /// Its manifest and its layers, or why the manifest cannot be read.
    pub blobs: Result<Vec<Digest>, ApiError>,
}

pub(super) struct Needs {
    pub images: Vec<NeededImage>,
    pub holds: BTreeMap<Digest, Hold>,
}

/// Otherwise the blob is missing or damaged, and trying again would not help.
pub(super) fn is_outage(error: &ApiError) -> bool {
    !matches!(error.code, ErrorCode::NotFound | ErrorCode::Internal)
}

/// Each image with its users. This looks at every sandbox, so call it where blocking is allowed.
pub(super) fn images_of(state: &Snapshot) -> BTreeMap<Digest, String> {
    let mut names = BTreeMap::<Digest, Vec<String>>::new();
    for template in state.templates() {
        let tenant = template.tenant.as_ref().map(|tenant| format!(" of tenant {tenant}"));
        names.entry(template.image).or_default().push(format!(
            "{}{}",
            template.name,
            tenant.unwrap_or_default()
        ));
    }
    let user = |image: Digest| match names.get(&image).map(Vec::as_slice).unwrap_or_default() {
        [] => format!("the sandboxes of image {image:.12}"),
        [only] => format!("template {only}"),
        [first, others @ ..] => format!("template {first} and {} more", others.len()),
    };
    state.images_in_use().into_iter().map(|image| (image, user(image))).collect()
}

impl Needs {
    /// After one outage it reads no other manifest, since each would take as long to fail.
    pub async fn hold(api: &Api, images: BTreeMap<Digest, String>) -> Self {
        let mut needs = Self { images: Vec::new(), holds: BTreeMap::new() };
        let mut outage: Option<ApiError> = None;
        for (digest, user) in images {
            needs.hold_blob(api, digest).await;
            let manifest = match &outage {
                Some(outage) => Err(outage.clone()),
                None => api.image(digest).await,
            };
            outage = manifest.as_ref().err().filter(|error| is_outage(error)).cloned();
            let blobs: Result<Vec<_>, _> =
                manifest.map(|image| image.layers.iter().map(|layer| layer.digest).chain([digest]).collect());
            for &blob in blobs.as_deref().unwrap_or_default() {
                needs.hold_blob(api, blob).await;
            }
            needs.images.push(NeededImage { digest, user, blobs });
        }
        needs
    }

    async fn hold_blob(&mut self, api: &Api, digest: Digest) {
        if let Entry::Vacant(entry) = self.holds.entry(digest) {
            entry.insert(api.blobs.hold(digest).await);
        }
    }
}
