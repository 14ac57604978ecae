//! Which blobs the log names. It names an image's manifest, and only that names the layers.

use std::collections::{HashMap, HashSet};

use futures::StreamExt;
use sandfleet_events::{ApiError, Digest, ErrorCode, Layer};
use sandfleet_model::View;

use super::recovery::{Recovery, Wanted};
use crate::state::{Api, Freshness};

const READS_AT_ONCE: usize = 8;
/// Of the lost blobs, in a warning.
const MAX_SHOWN: usize = 10;

pub(super) struct Named {
    pub blobs: HashSet<Digest>,
    /// Why an image's layers are not known. Any blob may then be one of them.
    pub doubt: Option<ApiError>,
}

/// It lasts for one term, and remembers what never changes, so that a round reads only what is new.
#[derive(Default)]
pub(super) struct Names {
    layers: HashMap<Digest, Vec<Layer>>,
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

    /// On the way it recovers the named blobs that are not among the `sealed`.
    pub async fn read(&mut self, api: &Api, sealed: &HashSet<Digest>) -> Result<Named, ApiError> {
        // Jobs come first, since one that ends meanwhile leaves a template or a sandbox.
        api.read(Freshness::Fresh).await?;
        let jobs = api.jobs();
        let mut images = api.scan(Freshness::Stale, View::images_in_use).await?;
        images.extend(jobs.snapshots.values().filter_map(|snapshot| snapshot.job.base));
        let captures = jobs.snapshots.values().filter_map(|snapshot| snapshot.capture.as_ref());
        let mut blobs: HashSet<_> =
            captures.flat_map(|capture| [capture.layer.digest, capture.template.image]).collect();
        blobs.extend(jobs.uploads.values().map(|upload| upload.job.blob));
        blobs.extend(&images);
        drop(jobs);

        let lost = images.iter().filter(|image| !sealed.contains(image));
        let lost = lost.map(|&digest| Wanted { digest, bytes: None }).collect();
        let mut doubt = self.recovery.recover(api, lost).await.err();

        self.layers.retain(|image, _| images.contains(image));
        let unread: Vec<_> = images.into_iter().filter(|image| !self.layers.contains_key(image)).collect();
        let reads =
            futures::stream::iter(unread).map(|digest| async move { (digest, api.image(digest).await) });
        let mut reads = reads.buffer_unordered(READS_AT_ONCE).boxed();
        while let Some((digest, image)) = reads.next().await {
            match image {
                Ok(image) => drop(self.layers.insert(digest, image.layers)),
                // No store has any of it, so it can never name a layer.
                Err(error) if error.code == ErrorCode::NotFound => {}
                Err(error) if error.code == ErrorCode::Internal => doubt = Some(error),
                // The other reads would wait for the same outage.
                Err(error) => return Ok(Named { blobs, doubt: Some(error) }),
            }
        }

        let layers: HashMap<_, _> =
            self.layers.values().flatten().map(|layer| (layer.digest, layer.bytes)).collect();
        blobs.extend(layers.keys());
        let lost = layers.into_iter().filter(|(digest, _)| !sealed.contains(digest));
        let lost = lost.map(|(digest, bytes)| Wanted { digest, bytes: Some(bytes) }).collect();
        if let Err(error) = self.recovery.recover(api, lost).await {
            tracing::debug!("could not recover a layer: {error}");
        }
        self.recovery.forget_settled(&blobs, sealed);
        Ok(Named { blobs, doubt })
    }
}
