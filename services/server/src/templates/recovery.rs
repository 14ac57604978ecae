//! Brings back a blob that the log names and NATS has no seal for, as after a restore into a new NATS.
//!
//! The bucket may still have it, in the folder of an earlier log of the region. It is copied and not used in place,
//! since that log may live on elsewhere, and collect it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use sandfleet_blobs::{S3Store, Store};
use sandfleet_bus::internal::{Seal, Upload};
use sandfleet_events::{ApiError, Digest, LogId, TenantId, Uid};
use tokio::time::Instant;

use crate::state::Api;

/// An attempt can read gigabytes.
const RETRY_DELAY: Duration = Duration::from_mins(5);

pub(super) struct Wanted {
    pub digest: Digest,
    /// The size of a manifest, or of a guest's program, is not known.
    pub bytes: Option<u64>,
    /// The tenant that a snapshot counts against.
    pub tenant: Option<TenantId>,
}

enum Attempt {
    FoundNothing,
    Failed { at: Instant, error: ApiError },
}

#[derive(Default)]
pub(super) struct Recovery(HashMap<Digest, Attempt>);

impl Recovery {
    /// Forgets the blobs that are no longer named, or have been stored again.
    pub fn forget_settled(&mut self, named: &HashSet<Digest>, sealed: &HashSet<Digest>) {
        self.0.retain(|digest, _| named.contains(digest) && !sealed.contains(digest));
    }

    /// The blobs that were looked for in vain, in order.
    pub fn lost(&self) -> Vec<Digest> {
        let mut lost: Vec<_> = self.0.keys().copied().collect();
        lost.sort_unstable();
        lost
    }

    /// An error means that one of them is still lost, and may yet be recovered.
    pub async fn recover(&mut self, api: &Api, lost: Vec<Wanted>) -> Result<(), ApiError> {
        let mut outcome = Ok(());
        let mut due = Vec::new();
        for wanted in lost {
            match self.0.get(&wanted.digest) {
                Some(Attempt::FoundNothing) => {}
                Some(Attempt::Failed { at, error }) if at.elapsed() < RETRY_DELAY => {
                    outcome = Err(error.clone())
                }
                _ if api.seal_of(wanted.digest).await?.is_some() => {}
                _ => due.push(wanted),
            }
        }
        if due.is_empty() {
            return outcome;
        }
        let mut uploads = every_upload(api).await?;
        for wanted in due {
            match recover_one(api, &wanted, uploads.remove(&wanted.digest).unwrap_or_default()).await {
                Ok(true) => {
                    tracing::info!(blob = %wanted.digest, "recovered a blob that had no seal");
                    self.0.remove(&wanted.digest);
                }
                Ok(false) => drop(self.0.insert(wanted.digest, Attempt::FoundNothing)),
                Err(error) => {
                    tracing::warn!(blob = %wanted.digest, "could not recover a blob: {error}");
                    self.0
                        .insert(wanted.digest, Attempt::Failed { at: Instant::now(), error: error.clone() });
                    outcome = Err(error);
                }
            }
        }
        outcome
    }
}

/// Each as a seal with no size, by digest.
async fn every_upload(api: &Api) -> Result<HashMap<Digest, Vec<Seal>>, ApiError> {
    let mut all = HashMap::<_, Vec<_>>::new();
    for upload in api.blobs.stores()?.jetstream().uploads().await? {
        all.entry(upload.digest).or_default().push(Seal::new(upload, 0, None));
    }
    let Some(bucket) = api.blobs.bucket() else { return Ok(all) };
    for folder in bucket.folders("").await? {
        let Ok(log) = folder.parse::<Uid>().map(LogId::from) else { continue };
        for upload in S3Store::new(bucket.clone(), log).uploads().await? {
            let seal =
                Seal { log: Some(log), bucket: Some(bucket.url().to_owned()), ..Seal::new(upload, 0, None) };
            all.entry(upload.digest).or_default().push(seal);
        }
    }
    Ok(all)
}

/// Up to the first piece that is short or missing.
async fn measure(store: &dyn Store, upload: Upload) -> Result<u64, ApiError> {
    let size = store.piece_bytes();
    let mut bytes = 0;
    loop {
        let piece = store.get(upload, bytes / size, 0..size).await?.unwrap_or_default();
        bytes += piece.len() as u64;
        if (piece.len() as u64) < size {
            return Ok(bytes);
        }
    }
}

/// False if no store has any of it.
async fn recover_one(api: &Api, wanted: &Wanted, candidates: Vec<Seal>) -> Result<bool, ApiError> {
    let mut outcome = Ok(false);
    for mut source in candidates {
        let store = api.blobs.stores()?.of(&source)?;
        if store.get(source.upload, 0, 0..1).await?.is_none() {
            continue;
        }
        source.bytes = match wanted.bytes {
            Some(bytes) => bytes,
            None => measure(&*store, source.upload).await?,
        };
        source.tenant.clone_from(&wanted.tenant);
        match api.copy_upload(&source, api.bucket_for_uploads()).await {
            Ok(()) => return Ok(true),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}
