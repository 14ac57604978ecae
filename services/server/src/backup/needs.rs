//! The blobs that a state needs, held so that none is collected while a backup or a restore relies on it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use sandfleet_events::{ApiError, Checkpoint, Digest, ErrorCode, PartId};
use sandfleet_model::Snapshot;

use crate::state::{Api, Hold, Pinned};

/// An image that a template or a live sandbox starts from, or the program of the guests in some checkpoints.
pub(super) struct NeededImage {
    pub digest: Digest,
    /// Such as `template deps of tenant acme`.
    pub user: String,
    /// Its manifest and its layers, or why the manifest cannot be read.
    pub blobs: Result<Vec<Digest>, ApiError>,
}

pub(super) struct NeededPart {
    pub bytes: u64,
    /// One of its users.
    pub user: String,
}

/// What a state names.
pub(super) struct Names {
    /// Each with its users.
    images: BTreeMap<Digest, String>,
    guests: BTreeSet<Digest>,
    pub parts: BTreeMap<PartId, NeededPart>,
}

pub(super) struct Needs {
    pub images: Vec<NeededImage>,
    pub holds: BTreeMap<Digest, Hold>,
    /// The caller holds these.
    pub parts: BTreeMap<PartId, NeededPart>,
}

/// Otherwise the blob is missing or damaged, and trying again would not help.
pub(super) fn is_outage(error: &ApiError) -> bool {
    !matches!(error.code, ErrorCode::NotFound | ErrorCode::Internal)
}

fn images_of(state: &Snapshot) -> BTreeMap<Digest, String> {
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

impl Names {
    /// This looks at every sandbox, so call it where blocking is allowed.
    pub fn of(state: &Snapshot) -> Self {
        let mut names = Self { images: images_of(state), guests: BTreeSet::new(), parts: BTreeMap::new() };
        let kept: HashSet<_> = state.checkpoints().map(|checkpoint| checkpoint.id).collect();
        let mut add = |checkpoint: Option<&Arc<Checkpoint>>, user: &dyn Fn() -> String| {
            let Some(checkpoint) = checkpoint.filter(|checkpoint| kept.contains(&checkpoint.id)) else {
                return;
            };
            names.guests.extend(checkpoint.memory.as_ref().and_then(|platform| platform.guest));
            // The simulated driver stores nothing.
            for part in checkpoint.parts.iter().filter(|part| part.bytes > 0) {
                names.parts.entry(part.id).or_insert_with(|| NeededPart { bytes: part.bytes, user: user() });
            }
        };
        for template in state.templates() {
            add(template.checkpoint.as_ref(), &|| format!("template {}", template.name));
        }
        for sandbox in state.live_sandboxes() {
            add(sandbox.last_checkpoint(), &|| format!("sandbox {}", sandbox.key));
        }
        names
    }

    pub fn to_pin(&self) -> HashMap<Pinned, Option<u64>> {
        let images = self.images.keys().copied().map(Pinned::Image);
        let guests = self.guests.iter().copied().map(Pinned::Guest);
        let parts = self.parts.iter().map(|(&id, part)| (Pinned::Part(id), Some(part.bytes)));
        images.chain(guests).map(|what| (what, None)).chain(parts).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.images.is_empty() && self.guests.is_empty() && self.parts.is_empty()
    }
}

impl Needs {
    /// After one outage it reads no other manifest, since each would take as long to fail.
    pub async fn hold(api: &Api, Names { images, guests, parts }: Names) -> Self {
        let mut needs = Self { images: Vec::new(), holds: BTreeMap::new(), parts };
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
        for digest in guests {
            needs.hold_blob(api, digest).await;
            let user = format!("the saved memory that has guest {digest:.12}");
            needs.images.push(NeededImage { digest, user, blobs: Ok(vec![digest]) });
        }
        needs
    }

    async fn hold_blob(&mut self, api: &Api, digest: Digest) {
        if let Entry::Vacant(entry) = self.holds.entry(digest) {
            entry.insert(api.blobs.hold(digest).await);
        }
    }
}
