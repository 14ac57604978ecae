//! The leader deletes the blobs that the log has not named for a while and no backup pins, and the uploads that no seal or job names.
//!
//! In a bucket it lists and deletes only in its own log's folder.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_blobs::{S3Store, Store};
use sandfleet_bus::internal::{Seal, Upload};
use sandfleet_events::{ApiError, Digest, JobId};
use tokio::time::{Instant, sleep};

use super::named::{Named, Names};
use crate::errors::try_again;
use crate::state::Api;

const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(100);
const MAX_ROUND_INTERVAL: Duration = Duration::from_mins(1);
/// What a lost log has left in JetStream waits this long for the restore that names it.
pub(crate) const RESTORE_TIMEOUT: Duration = Duration::from_hours(7 * 24);

pub(crate) fn round_interval(keep_unused: Duration) -> Duration {
    (keep_unused / 4).clamp(MIN_ROUND_INTERVAL, MAX_ROUND_INTERVAL)
}

/// The blobs that may be layers of an image whose manifest cannot be read: all that were stored when that was first
/// seen. Later ones are still collected, so that one damaged manifest does not fill the store.
#[derive(Default)]
struct Suspects {
    images: HashSet<Digest>,
    blobs: HashSet<Digest>,
}

impl Suspects {
    fn update(&mut self, unknown: &HashSet<Digest>, stored: Vec<Digest>) {
        if unknown.is_empty() {
            self.blobs.clear();
        } else if !unknown.is_subset(&self.images) {
            self.blobs.extend(stored);
        }
        self.images.clone_from(unknown);
    }
}

/// What the collector keeps for one term.
struct Collector<'a> {
    api: &'a Api,
    keep_unused: Duration,
    names: Names,
    suspects: Suspects,
    /// The last look at the names found no blob missing.
    lacks_nothing: bool,
}

pub(super) async fn keep_collecting(api: &Api) -> Infallible {
    let keep_unused = api.blobs.config().map_or(Duration::MAX, |config| config.limits.keep_unused);
    let mut collector = Collector {
        api,
        keep_unused,
        names: Names::default(),
        suspects: Suspects::default(),
        lacks_nothing: false,
    };
    let mut has_failed = false;
    loop {
        let error = collector.round().await.err();
        // One failed round is no news, since any election of NATS causes one.
        let had_failed = std::mem::replace(&mut has_failed, error.is_some());
        let failure =
            error.filter(|_| had_failed).map(|error| format!("some unused blobs are not collected: {error}"));
        if let Some(failure) =
            failure.as_ref().filter(|failure| !api.blobs.memory().warnings.contains(failure))
        {
            tracing::warn!("{failure}");
        }
        let warnings =
            misplaced(api).await.into_iter().chain(collector.names.warning()).chain(failure).collect();
        api.blobs.memory().warnings = warnings;
        api.blobs.prefetches.forget_old();
        sleep(round_interval(keep_unused)).await;
    }
}

/// A warning if some blobs are not where new ones go.
async fn misplaced(api: &Api) -> Option<String> {
    let catalog = api.blobs.catalog.lock().await;
    let in_s3 = catalog.seals.values().filter(|seal| seal.bucket.is_some()).count();
    let in_jetstream = catalog.seals.len() - in_s3;
    let copy = "run `sandfleet operator blobs copy --to";
    if api.bucket_for_uploads().is_some() {
        return (in_jetstream > 0)
            .then(|| format!("{in_jetstream} blobs are still in JetStream: {copy} s3`"));
    }
    let url = catalog.seals.values().find_map(|seal| seal.bucket.as_ref())?;
    Some(match api.blobs.bucket() {
        Some(_) => format!("{in_s3} blobs are still in S3: {copy} jetstream`"),
        None => {
            format!("{in_s3} blobs are in {url}, and the leader has no [blobs] to read them: put it back")
        }
    })
}

impl Collector<'_> {
    /// This log's folder in the bucket.
    fn own_s3(&self) -> Option<Arc<dyn Store>> {
        Some(Arc::new(S3Store::new(self.api.blobs.bucket()?.clone(), self.api.view.log_id()?)))
    }

    async fn round(&mut self) -> Result<(), ApiError> {
        let began = Instant::now();
        let api = self.api;
        // A job is logged before its first piece is stored, and its seal is written before it ends.
        // So an upload is not missed if they are read in this order: uploads, jobs, seals.
        let mut uploads = Vec::new();
        let mut outcome = Ok(());
        let stores: Vec<_> = [api.blobs.stores()?.jetstream()].into_iter().chain(self.own_s3()).collect();
        for store in stores {
            match store.uploads().await {
                Ok(found) => uploads.extend(found.into_iter().map(|upload| (upload, Arc::clone(&store)))),
                Err(error) => outcome = Err(error),
            }
        }
        let sealed: HashMap<Digest, Upload> = {
            let mut catalog = api.blobs.catalog.lock().await;
            api.refresh_catalog(&mut catalog).await?;
            catalog.seals.values().map(|seal| (seal.upload.digest, seal.upload)).collect()
        };
        let pins = api.pins().await?;
        api.blobs.memory().has_pins = !pins.is_empty();
        if pins.is_empty() {
            outcome = api.delete_pins(&pins).await.and(outcome);
        }
        // The names take a look at every sandbox. With nothing stored, they matter only for what is missing.
        if uploads.is_empty() && sealed.is_empty() && self.lacks_nothing {
            return outcome;
        }
        let digests: HashSet<_> = sealed.keys().copied().collect();
        let mut named = self.names.read(api, &digests).await?;
        let mut only_pinned = self.names.pinned(api, &pins, &digests).await?;
        only_pinned.retain(|&blob| named.blobs.insert(blob));
        api.blobs.memory().only_pinned = only_pinned;
        self.lacks_nothing = named.doubt.is_none() && self.names.warning().is_none();

        // The lists above are older than the names, so the catalog may have gained a layer of such an image since.
        let mut stored: Vec<_> = api.blobs.catalog.lock().await.seals.keys().copied().collect();
        stored.extend(uploads.iter().map(|(upload, _)| upload.digest));
        self.suspects.update(&named.unknown, stored);
        if outcome.is_err() {
            // A store was not listed, so the next round looks for suspects again.
            self.suspects.images.clear();
        }

        for digest in self.stale_blobs(&digests, &named, began) {
            outcome = self.delete_blob(digest).await.and(outcome);
        }
        let jobs = api.jobs();
        uploads.retain(|(upload, _)| match sealed.get(&upload.digest) {
            _ if jobs.has(JobId::from(upload.id)) => false,
            Some(whole) => whole != upload,
            // The upload may be all that is left of a blob.
            None => !self.may_be_needed(&named, &upload.digest),
        });
        drop(jobs);
        let unsealed: HashSet<_> = uploads.iter().map(|(upload, _)| *upload).collect();
        api.blobs.memory().unsealed_since.retain(|upload, _| unsealed.contains(upload));
        for (upload, store) in uploads {
            let since = *api.blobs.memory().unsealed_since.entry(upload).or_insert_with(Instant::now);
            if began.saturating_duration_since(since) >= self.keep_unused {
                outcome = self.delete_upload(upload, &*store).await.and(outcome);
            }
        }
        named.doubt.map_or(outcome, Err)
    }

    fn may_be_needed(&self, named: &Named, blob: &Digest) -> bool {
        named.blobs.contains(blob) || self.suspects.blobs.contains(blob)
    }

    /// Those that every round for `images.keep_unused` has found unused.
    fn stale_blobs(&self, sealed: &HashSet<Digest>, named: &Named, began: Instant) -> Vec<Digest> {
        let mut memory = self.api.blobs.memory();
        let is_unused =
            |digest: &&Digest| !self.may_be_needed(named, digest) && !memory.holds.contains_key(*digest);
        let since = |digest: &Digest| memory.unused_since.get(digest).copied().unwrap_or_else(Instant::now);
        let unused: HashMap<_, _> =
            sealed.iter().filter(is_unused).map(|digest| (*digest, since(digest))).collect();
        let stale =
            unused.iter().filter(|(_, since)| began.saturating_duration_since(**since) >= self.keep_unused);
        let stale = stale.map(|(digest, _)| *digest).collect();
        memory.unused_since = unused;
        stale
    }

    async fn delete_blob(&self, digest: Digest) -> Result<(), ApiError> {
        let Some(seal) = self.break_seal(digest).await? else { return Ok(()) };
        tracing::debug!(blob = %digest, "deleted an unused blob");
        let store = match seal.bucket {
            None => Some(self.api.blobs.stores()?.jetstream()),
            Some(_) => self.own_s3(),
        };
        // If this fails, or the pieces are in another bucket, whichever leader lists them deletes them.
        match store {
            Some(store) => store.delete(seal.upload).await,
            None => Ok(()),
        }
    }

    /// None if the blob turns out to be wanted.
    async fn break_seal(&self, digest: Digest) -> Result<Option<Seal>, ApiError> {
        let api = self.api;
        let bus = &api.link()?.bulk;
        let now = crate::clock::now();
        let mut catalog = api.blobs.catalog.lock().await;
        let is_awaited = |seal: &Seal| seal.kept_until > Some(now);
        if catalog.seals.get(&digest).is_some_and(is_awaited) {
            return Ok(None);
        }
        let state = bus.seal_state(digest).await.map_err(try_again)?;
        let Some(mut seal) = state.seal.clone() else { return Ok(None) };
        // So no later leader had renewed the seal that was read.
        api.confirm_leading().await?;
        if !api.blobs.memory().unused_since.contains_key(&digest) {
            return Ok(None);
        }
        if seal.bucket.is_none() && seal.log.is_some() && seal.log != api.view.log_id() {
            seal.log = api.view.log_id();
            seal.kept_until = Some(now + RESTORE_TIMEOUT);
            bus.write_seal(&state, &seal).await.map_err(try_again)?;
        }
        if is_awaited(&seal) {
            catalog.seals.insert(digest, seal);
            return Ok(None);
        }
        if !bus.break_seal(&state).await.map_err(try_again)? {
            return Ok(None);
        }
        catalog.seals.remove(&digest);
        Ok(Some(seal))
    }

    /// With no job, an upload can never be sealed again.
    async fn delete_upload(&self, upload: Upload, store: &dyn Store) -> Result<(), ApiError> {
        let is_sealed = self.api.seal_of(upload.digest).await?.is_some_and(|seal| seal.upload == upload);
        if is_sealed || self.api.blobs.memory().holds.contains_key(&upload.digest) {
            return Ok(());
        }
        store.delete(upload).await
    }
}
