//! The blobs that templates are made of. The leader alone stores and collects them, so it can count and hold them in
//! memory. Every server hands them to agents.

mod collector;
mod manifests;
mod pieces;
mod uploads;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use sandfleet_blobs::{Blob, Bucket, Stores};
use sandfleet_bus::internal::{Bus, Upload};
use sandfleet_events::{ApiError, Digest, TenantId};
use sandfleet_model::{Images, Settings};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::api::{Api, try_again};
pub(crate) use manifests::check_image;
pub(crate) use uploads::Incoming;

/// How long an admin's layer waits for the rest of its image.
const AWAIT_TEMPLATE: Duration = Duration::from_hours(1);
/// No more than this is ever ahead of a frame of the log on the server's connection.
const PIECES_AT_ONCE: usize = 2;
/// A renewal fails if an upload of the same blob is sealed at that moment.
const RENEWAL_ATTEMPTS: usize = 4;

pub(crate) struct Blobs {
    settings: OnceLock<Images>,
    bucket: OnceLock<Bucket>,
    ledger: Arc<Mutex<Ledger>>,
    /// Held while a blob is deleted, and for a moment by whoever is about to rely on one.
    deleting: tokio::sync::Mutex<()>,
    /// Held from reading a seal until it is renewed.
    renewing: tokio::sync::Mutex<()>,
    /// Held from measuring the store until the room is promised.
    admitting: tokio::sync::Mutex<()>,
    /// Held from reading a template until its change is committed.
    pub editing: tokio::sync::Mutex<()>,
    pieces: Semaphore,
}

#[derive(Default)]
struct Ledger {
    uses: HashMap<Digest, Use>,
    /// The bytes that each upload under way has yet to store.
    promised: HashMap<Upload, u64>,
    /// The tenant that each snapshot counts against, and its size.
    charges: HashMap<Upload, (TenantId, u64)>,
}

#[derive(Default)]
struct Use {
    holds: usize,
    unused_since: Option<Instant>,
    /// Set while the blob awaits its template. It holds whatever else uses the blob meanwhile, or stops using it.
    kept_until: Option<Instant>,
    /// The term in which this server last renewed the blob's seal.
    renewed_in: Option<u64>,
}

/// A blob that is there is not collected while this lasts, nor for `images.keep_unused` afterwards.
pub(crate) struct Hold {
    ledger: Arc<Mutex<Ledger>>,
    pub digest: Digest,
}

fn lock(ledger: &Mutex<Ledger>) -> MutexGuard<'_, Ledger> {
    ledger.lock().expect("a panic ends the process")
}

impl Default for Blobs {
    fn default() -> Self {
        let (settings, ledger, deleting, renewing, admitting, editing) = Default::default();
        Self {
            settings,
            bucket: OnceLock::new(),
            ledger,
            deleting,
            renewing,
            admitting,
            editing,
            pieces: Semaphore::new(PIECES_AT_ONCE),
        }
    }
}

impl Blobs {
    fn settings(&self) -> &Images {
        self.settings.get().expect("they are set before the server has a link to NATS")
    }

    pub fn bucket(&self) -> Option<&Bucket> {
        self.bucket.get()
    }

    pub async fn hold(&self, digest: Digest) -> Hold {
        let _no_deletion = self.deleting.lock().await;
        let mut ledger = lock(&self.ledger);
        let usage = ledger.uses.entry(digest).or_default();
        (usage.holds, usage.unused_since) = (usage.holds + 1, None);
        Hold { ledger: Arc::clone(&self.ledger), digest }
    }
}

impl Hold {
    /// The template that the blob awaited has come.
    fn stop_awaiting(&self) {
        lock(&self.ledger).uses.entry(self.digest).or_default().kept_until = None;
    }

    /// Keeps the blob for a template that is yet to be added.
    pub fn await_template(self) {
        lock(&self.ledger).uses.entry(self.digest).or_default().kept_until =
            Some(Instant::now() + AWAIT_TEMPLATE);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.ledger).uses.entry(self.digest).and_modify(|usage| usage.holds -= 1);
    }
}

impl Api {
    /// None if the blob is not stored. Damage has the code `internal`.
    pub async fn read_blob(&self, digest: Digest) -> Result<Option<Blob>, ApiError> {
        let bus = &self.link()?.bulk;
        let Some(seal) = bus.seal_of(digest).await.map_err(try_again)? else { return Ok(None) };
        Stores::new(bus.clone(), self.blobs.bucket().cloned()).read(&seal).await.map(Some)
    }

    /// The size of a held blob, if it is there. No earlier leader can delete it after this.
    pub async fn blob_size(&self, hold: &Hold) -> Result<Option<u64>, ApiError> {
        let (bus, term) = (&self.link()?.bus, Some(self.view.position().head.term));
        let _alone = self.blobs.renewing.lock().await;
        let is_renewed =
            lock(&hold.ledger).uses.get(&hold.digest).is_some_and(|usage| usage.renewed_in == term);
        for _ in 0..RENEWAL_ATTEMPTS {
            let state = bus.seal_state(hold.digest).await.map_err(try_again)?;
            let Some(seal) = &state.seal else { return Ok(None) };
            if is_renewed || bus.renew_seal(&state).await.map_err(try_again)? {
                lock(&hold.ledger).uses.entry(hold.digest).or_default().renewed_in = term;
                return Ok(Some(seal.bytes));
            }
        }
        Err(ApiError::overloaded(format!("blob {:.12} keeps being stored anew: try again", hold.digest)))
    }
}

/// Call it before the server has its link to NATS.
pub(crate) async fn start(api: &Arc<Api>, bus: &Bus, settings: &Settings) -> anyhow::Result<()> {
    api.blobs.settings.get_or_init(|| settings.images.clone());
    tokio::spawn(pieces::serve(bus.clone()));
    tokio::spawn(collector::run(Arc::clone(api), bus.clone()));
    Ok(())
}
