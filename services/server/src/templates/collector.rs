//! The leader deletes the blobs that no template or live sandbox has needed for a while, and unfinished uploads.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use sandfleet_actors::View;
use sandfleet_bus::internal::{Bus, Upload};
use sandfleet_events::{ApiError, Digest};
use tokio::time::{Instant, timeout};

use super::{lock, manifests};
use crate::api::{Api, Duty, Freshness, try_again};

const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_mins(1)];

/// What never changes, so that a round reads only what is new. It lasts for one term.
struct Collector<'a> {
    api: &'a Api,
    bus: &'a Bus,
    layers: HashMap<Digest, Vec<Digest>>,
    sealed: HashSet<Upload>,
}

pub(super) async fn run(api: Arc<Api>, bus: Bus) {
    let (mut duty, leads) = (api.duty(), |duty: &Duty| matches!(duty, Duty::Leader(..)));
    let pause = (api.blobs.settings().keep_unused / 4).clamp(PAUSES[0], PAUSES[1]);
    while duty.wait_for(leads).await.is_ok() {
        let mut collector =
            Collector { api: &api, bus: &bus, layers: HashMap::new(), sealed: HashSet::new() };
        loop {
            if let Err(error) = collector.round().await {
                tracing::debug!("could not collect unused blobs: {error}");
            }
            if timeout(pause, duty.changed()).await.is_ok() {
                break;
            }
        }
        // Another leader may use and delete blobs before this one leads again.
        let mut ledger = lock(&api.blobs.ledger);
        ledger.uses.retain(|_, usage| usage.holds > 0);
        ledger.charges.clear();
    }
}

impl Collector<'_> {
    async fn round(&mut self) -> Result<(), ApiError> {
        let (began, uploads) = (Instant::now(), self.bus.uploads().await.map_err(try_again)?);
        let mut copies = HashMap::<Digest, usize>::new();
        uploads.iter().for_each(|upload| *copies.entry(upload.digest).or_default() += 1);
        lock(&self.api.blobs.ledger).uses.retain(|digest, usage| {
            usage.holds > 0
                || usage.unused_since.is_some_and(|since| since > began)
                || copies.contains_key(digest)
        });
        if uploads.is_empty() {
            return Ok(());
        }
        let needed = self.needed().await?;
        for upload in uploads {
            let _alone = self.api.blobs.deleting.lock().await;
            let Some(is_stale) = self.is_stale(upload.digest, needed.contains(&upload.digest), began) else {
                continue;
            };
            // Only a later upload of the same blob takes an upload's seal away.
            let is_known_sealed = self.sealed.contains(&upload) && copies[&upload.digest] == 1;
            if is_stale || !(is_known_sealed || self.check_seal(upload).await?) {
                self.delete(upload).await?;
            }
        }
        Ok(())
    }

    async fn needed(&mut self) -> Result<HashSet<Digest>, ApiError> {
        let images = self.api.scan(Freshness::Fresh, View::images_in_use).await?;
        self.layers.retain(|image, _| images.contains(image));
        for &digest in &images {
            if !self.layers.contains_key(&digest)
                && let Some(image) = manifests::read(self.bus, digest).await?
            {
                self.layers.insert(digest, image.layers.iter().map(|layer| layer.digest).collect());
            }
        }
        Ok(self.layers.values().flatten().copied().chain(images).collect())
    }

    /// Whether it has been unused for long enough. None while it is held, as by an upload.
    fn is_stale(&self, digest: Digest, is_needed: bool, began: Instant) -> Option<bool> {
        let mut ledger = lock(&self.api.blobs.ledger);
        let usage = Some(ledger.uses.entry(digest).or_default()).filter(|usage| usage.holds == 0)?;
        // A hold clears the time. So one that ended after the view was read starts the wait again.
        usage.unused_since = (!is_needed).then(|| usage.unused_since.unwrap_or_else(Instant::now));
        let grace = self.api.blobs.settings().keep_unused;
        Some(usage.unused_since.is_some_and(|since| began.saturating_duration_since(since) >= grace))
    }

    async fn check_seal(&mut self, upload: Upload) -> Result<bool, ApiError> {
        let seal = self.bus.seal_of(upload.digest).await.map_err(try_again)?;
        let Some(seal) = seal.filter(|seal| seal.upload == upload) else { return Ok(false) };
        self.sealed.insert(upload);
        lock(&self.api.blobs.ledger).charges.extend(seal.tenant.map(|tenant| (upload, (tenant, seal.bytes))));
        Ok(true)
    }

    async fn delete(&mut self, upload: Upload) -> Result<(), ApiError> {
        // A leader that was deposed unawares finds out here.
        self.api.read(Freshness::Fresh).await?;
        if !self.api.is_leader() {
            return Err(ApiError::no_leader("the leader has changed"));
        }
        self.bus.delete_upload(upload).await.map_err(try_again)?;
        self.sealed.remove(&upload);
        lock(&self.api.blobs.ledger).charges.remove(&upload);
        tracing::debug!(blob = %upload.digest, "deleted an unused blob");
        Ok(())
    }
}
