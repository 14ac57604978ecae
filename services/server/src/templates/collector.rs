//! The leader deletes the blobs that no template or live sandbox has needed for a while, and unfinished uploads.
//!
//! A deletion can reach NATS after another server has taken over. So it starts by breaking the very seal that was read
//! while this server led, and a later leader renews that seal before it relies on the blob.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::{Bus, Upload};
use sandfleet_events::{ApiError, Digest};
use sandfleet_model::View;
use tokio::time::{Instant, sleep};

use super::{lock, manifests};
use crate::api::{Api, Duty, Freshness, try_again};

const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_mins(1)];

/// It lasts for one term, and remembers what never changes, so that a round reads only what is new.
struct Collector<'a> {
    api: &'a Api,
    bus: &'a Bus,
    layers: HashMap<Digest, Vec<Digest>>,
    sealed: HashSet<Upload>,
    /// A seal may still be on its way to NATS, so these get the same time as an unused blob.
    unsealed_since: HashMap<Upload, Instant>,
}

pub(super) async fn run(api: Arc<Api>, bus: Bus) {
    let (mut duty, leads) = (api.duty(), |duty: &Duty| matches!(duty, Duty::Leader(..)));
    while duty.wait_for(leads).await.is_ok() {
        let (layers, sealed, unsealed_since) = Default::default();
        let collector = Collector { api: &api, bus: &bus, layers, sealed, unsealed_since };
        // A round ends with its term, since a restore or another leader may need what it has found unused.
        tokio::select! {
            biased;
            _ = duty.changed() => {}
            never = collector.keep_collecting() => match never {},
        }
        let mut ledger = lock(&api.blobs.ledger);
        ledger.uses.retain(|_, usage| usage.holds > 0);
        ledger.charges.clear();
    }
}

impl Collector<'_> {
    async fn keep_collecting(mut self) -> Infallible {
        let pause = (self.api.blobs.settings().keep_unused / 4).clamp(PAUSES[0], PAUSES[1]);
        loop {
            if let Err(error) = self.round().await {
                tracing::debug!("could not collect unused blobs: {error}");
            }
            sleep(pause).await;
        }
    }

    async fn round(&mut self) -> Result<(), ApiError> {
        let (began, uploads) = (Instant::now(), self.bus.uploads().await.map_err(try_again)?);
        let mut copies = HashMap::<Digest, usize>::new();
        uploads.iter().for_each(|upload| *copies.entry(upload.digest).or_default() += 1);
        lock(&self.api.blobs.ledger).uses.retain(|digest, usage| {
            usage.holds > 0 || usage.kept_until.is_some_and(|end| end > began) || copies.contains_key(digest)
        });
        self.unsealed_since.retain(|upload, _| copies.contains_key(&upload.digest));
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
            if is_stale || (!is_known_sealed && self.is_abandoned(upload, began).await?) {
                self.delete(upload, is_stale).await?;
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

    fn has_waited(&self, since: Instant, began: Instant) -> bool {
        began.saturating_duration_since(since) >= self.api.blobs.settings().keep_unused
    }

    /// Whether it has been unused for long enough. None while it is held, as by an upload.
    fn is_stale(&self, digest: Digest, is_needed: bool, began: Instant) -> Option<bool> {
        let mut ledger = lock(&self.api.blobs.ledger);
        let usage = Some(ledger.uses.entry(digest).or_default()).filter(|usage| usage.holds == 0)?;
        let is_kept = is_needed || usage.kept_until.is_some_and(|end| end > began);
        // A hold clears the time. So one that ended after the view was read starts the wait again.
        usage.unused_since = (!is_kept).then(|| usage.unused_since.unwrap_or_else(Instant::now));
        Some(usage.unused_since.is_some_and(|since| self.has_waited(since, began)))
    }

    /// Whether it has been without a seal for long enough.
    async fn is_abandoned(&mut self, upload: Upload, began: Instant) -> Result<bool, ApiError> {
        match self.bus.seal_of(upload.digest).await.map_err(try_again)? {
            Some(seal) if seal.upload == upload => {
                self.sealed.insert(upload);
                self.unsealed_since.remove(&upload);
                let charge = seal.tenant.map(|tenant| (upload, (tenant, seal.bytes)));
                lock(&self.api.blobs.ledger).charges.extend(charge);
                Ok(false)
            }
            // Another upload has replaced it.
            Some(_) if self.sealed.contains(&upload) => Ok(true),
            _ => {
                let since = *self.unsealed_since.entry(upload).or_insert_with(Instant::now);
                Ok(self.has_waited(since, began))
            }
        }
    }

    async fn delete(&mut self, upload: Upload, is_unused: bool) -> Result<(), ApiError> {
        let state = self.bus.seal_state(upload.digest).await.map_err(try_again)?;
        // A leader that was deposed unawares finds out here. So no later one had touched the seal that was read.
        self.api.read(Freshness::Fresh).await?;
        if !self.api.is_leader() {
            return Err(ApiError::no_leader("the leader has changed"));
        }
        if state.seal.as_ref().is_some_and(|seal| seal.upload == upload) {
            // If NATS does not answer, the seal may yet break, so the next use must renew it.
            lock(&self.api.blobs.ledger).uses.entry(upload.digest).or_default().renewed_in = None;
            if !is_unused || !self.bus.break_seal(&state).await.map_err(try_again)? {
                return Ok(());
            }
        }
        self.bus.delete_upload(upload).await.map_err(try_again)?;
        self.sealed.remove(&upload);
        self.unsealed_since.remove(&upload);
        lock(&self.api.blobs.ledger).charges.remove(&upload);
        tracing::debug!(blob = %upload.digest, "deleted an unused blob");
        Ok(())
    }
}
