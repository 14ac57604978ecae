//! Which blobs the log names. It names an image's manifest, and only that names the layers. It names the
//! programs of checkpoints' guests itself. A backup pins blobs in the same way.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::StreamExt;
use sandfleet_events::{ApiError, Digest, ErrorCode, Layer};
use sandfleet_model::{ImageUser, SnapshotRecord, View};

use super::recovery::{Recovery, Wanted};
use crate::state::{Api, Freshness, Pinned, Pins};

const READS_AT_ONCE: usize = 8;
/// Of the lost blobs, in a warning.
const MAX_SHOWN: usize = 10;

pub(super) struct Named {
    pub blobs: HashSet<Digest>,
    /// The images whose layers are not known.
    pub unknown: HashSet<Digest>,
    /// Why that is so, for one of them.
    pub doubt: Option<ApiError>,
}

/// Remembers for one term what never changes, so that a round reads only what is new.
#[derive(Default)]
pub(super) struct Names {
    layers: HashMap<Digest, Vec<Layer>>,
    pinned_layers: HashMap<Digest, Vec<Layer>>,
    recovery: Recovery,
}

impl Names {
    /// Set while the log names a blob that no store has whole.
    pub fn warning(&self) -> Option<String> {
        let lost = self.recovery.lost();
        let first: Vec<_> = lost.iter().take(MAX_SHOWN).map(|digest| format!("{digest:.12}")).collect();
        (!lost.is_empty()).then(|| {
            format!(
                "{} blobs that templates or sandboxes need are in no store ({}): \
                 restore a backup that has them, or add those templates again",
                lost.len(),
                first.join(", ")
            )
        })
    }

    /// Also recovers the named blobs that are not among the `sealed`.
    pub async fn read(&mut self, api: &Api, sealed: &HashSet<Digest>) -> Result<Named, ApiError> {
        // Jobs come first, since one that ends meanwhile leaves a template or a sandbox.
        api.read(Freshness::Fresh).await?;
        let jobs = api.jobs();
        let mut users = api.scan(Freshness::Stale, View::image_users).await?;
        let mut blobs: HashSet<_> = jobs.uploads.values().map(|upload| upload.job.blob).collect();
        for SnapshotRecord { job, capture, .. } in jobs.snapshots.values() {
            blobs.extend(capture.iter().flat_map(|capture| {
                capture.layer.map(|layer| layer.digest).into_iter().chain([capture.template.image])
            }));
            if let Some(base) = job.base {
                users.entry(base).or_insert_with(|| ImageUser::Sandbox(job.source()));
            }
        }
        let of_jobs = jobs.snapshots.values().flat_map(|record| {
            let captured = record.capture.as_ref().and_then(|capture| capture.template.checkpoint.as_ref());
            record.job.checkpoint.iter().chain(captured)
        });
        let mut guests: HashSet<_> =
            of_jobs.filter_map(|checkpoint| checkpoint.memory.as_ref()?.guest).collect();
        guests.extend(api.view.guests_in_use());
        blobs.extend(users.keys().chain(&guests));
        drop(jobs);

        let mut lost = Vec::new();
        for (&digest, user) in users.iter().filter(|(image, _)| !sealed.contains(*image)) {
            lost.push(Wanted { digest, bytes: None, tenant: user.tenant().cloned() });
        }
        let recovered = self.recovery.recover(api, lost).await;
        let mut named = self.read_manifests(api, &users, recovered.err()).await;
        named.blobs = blobs;

        let mut lost: Vec<_> =
            guests.difference(sealed).map(|&digest| Wanted { digest, bytes: None, tenant: None }).collect();
        let mut layers = HashSet::new();
        for (image, layers_of_image) in &self.layers {
            for layer in layers_of_image {
                if layers.insert(layer.digest) && !sealed.contains(&layer.digest) {
                    let tenant = users[image].tenant().filter(|_| layer.is_snapshot).cloned();
                    lost.push(Wanted { digest: layer.digest, bytes: Some(layer.bytes), tenant });
                }
            }
        }
        named.blobs.extend(layers);
        if named.doubt.as_ref().is_none_or(|doubt| doubt.code == ErrorCode::Internal)
            && let Err(error) = self.recovery.recover(api, lost).await
        {
            tracing::debug!("could not recover a layer: {error}");
        }
        self.recovery.forget_settled(&named.blobs, sealed);
        Ok(named)
    }

    /// The blobs that backups pin. A pin keeps what is `sealed`, and has nothing recovered.
    pub async fn pinned(
        &mut self,
        api: &Api,
        pins: &Pins,
        sealed: &HashSet<Digest>,
    ) -> Result<HashSet<Digest>, ApiError> {
        let mut blobs: HashSet<_> =
            sealed.iter().copied().filter(|&blob| pins.has(Pinned::Guest(blob))).collect();
        let images: Vec<_> = sealed.iter().copied().filter(|&blob| pins.has(Pinned::Image(blob))).collect();
        self.pinned_layers.retain(|&image, _| pins.has(Pinned::Image(image)));
        for image in images {
            if !self.layers.contains_key(&image) && !self.pinned_layers.contains_key(&image) {
                match api.image(image).await {
                    Ok(manifest) => drop(self.pinned_layers.insert(image, manifest.layers)),
                    // No restore could use an image whose manifest is lost or damaged.
                    Err(error) if matches!(error.code, ErrorCode::NotFound | ErrorCode::Internal) => {}
                    Err(error) => return Err(error),
                }
            }
            blobs.insert(image);
            blobs.extend(self.pinned_layers.get(&image).into_iter().flatten().map(|layer| layer.digest));
        }
        Ok(blobs)
    }

    /// Reads those that are new to this term. `unrecovered` says why a manifest with no seal may yet come back.
    async fn read_manifests(
        &mut self,
        api: &Api,
        users: &BTreeMap<Digest, ImageUser>,
        unrecovered: Option<ApiError>,
    ) -> Named {
        self.layers.retain(|image, _| users.contains_key(image));
        let mut unknown: HashSet<_> =
            users.keys().filter(|image| !self.layers.contains_key(*image)).copied().collect();
        let unread: Vec<_> = unknown.iter().copied().collect();
        let reads =
            futures::stream::iter(unread).map(|digest| async move { (digest, api.image(digest).await) });
        let mut reads = reads.buffer_unordered(READS_AT_ONCE).boxed();
        let mut doubt = None;
        while let Some((digest, image)) = reads.next().await {
            let error = match image {
                Ok(image) => {
                    self.layers.insert(digest, image.layers);
                    None
                }
                // With no error of recovery, no store has any of the manifest, so it can never name a layer.
                Err(error) if error.code == ErrorCode::NotFound => unrecovered.clone(),
                Err(error) => Some(error),
            };
            let Some(error) = error else {
                unknown.remove(&digest);
                continue;
            };
            let user = &users[&digest];
            let message =
                format!("the layers of {user} are not known ({error}). If that cannot be mended, delete it");
            doubt = Some(ApiError::new(error.code, message));
            // The other reads would wait for the same outage.
            if error.code != ErrorCode::Internal {
                break;
            }
        }
        Named { blobs: HashSet::new(), unknown, doubt }
    }
}
