//! Stores a blob, within the store's bounds, and seals it once it has proved to have its digest.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt};
use sandfleet_bus::internal::{Bus, PIECE_BYTES, Seal, Upload};
use sandfleet_events::{ApiError, Digest, ErrorCode, TenantId, Uid};
use sha2::{Digest as _, Sha256};
use tokio::time::{Instant, sleep, timeout};

use super::{Hold, Ledger, lock};
use crate::api::{Api, try_again};

/// Each has up to two pieces in memory.
const MAX_UPLOADS: usize = 64;
/// An upload that stands still this long is given up.
const STALL: Duration = Duration::from_secs(60);
/// It outlasts the election that follows the loss of a NATS node.
const PIECE_PATIENCE: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Incoming<'a, S> {
    pub bytes: u64,
    /// Set for a snapshot, which counts against it.
    pub tenant: Option<&'a TenantId>,
    pub body: S,
}

/// Room that is promised to an upload. Unless that was sealed, its pieces go when this does.
struct Promise {
    ledger: Arc<Mutex<Ledger>>,
    bus: Bus,
    upload: Upload,
    may_be_sealed: bool,
}

impl Drop for Promise {
    fn drop(&mut self) {
        let (mut ledger, upload) = (lock(&self.ledger), self.upload);
        ledger.promised.remove(&upload);
        if !self.may_be_sealed {
            ledger.charges.remove(&upload);
            let bus = self.bus.clone();
            // If this fails, the collector finds them.
            tokio::spawn(async move { bus.delete_upload(upload).await });
        }
    }
}

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

impl Api {
    /// It replaces a blob that is there, and so mends a damaged one.
    pub async fn store_blob<E: Display>(
        &self,
        hold: &Hold,
        Incoming { bytes, tenant, mut body }: Incoming<'_, impl Stream<Item = Result<Bytes, E>> + Unpin>,
    ) -> Result<(), ApiError> {
        let digest = hold.digest;
        let unusable =
            |why: &dyn Display| ApiError::invalid(format!("blob {digest:.12} was not stored: {why}"));
        if bytes == 0 {
            return Err(unusable(&"it is empty"));
        }
        let mut promise = self.promise(Upload { digest, id: Uid(rand::random()) }, bytes, tenant).await?;
        let (mut sum, mut unsent, mut received, mut number) = (Sha256::new(), BytesMut::new(), 0, 0);
        while received < bytes {
            let chunk = timeout(STALL, body.next()).await.map_err(|_| unusable(&"it stopped arriving"))?;
            let chunk = chunk.ok_or_else(|| unusable(&"it broke off"))?.map_err(|error| unusable(&error))?;
            received += chunk.len() as u64;
            sum.update(&chunk);
            unsent.extend_from_slice(&chunk);
            while unsent.len() >= PIECE_BYTES || (received >= bytes && !unsent.is_empty()) {
                let piece = unsent.split_to(unsent.len().min(PIECE_BYTES)).freeze();
                self.store_piece(&promise, number, piece).await?;
                number += 1;
            }
        }
        let found = Digest::from(<[u8; 32]>::from(sum.finalize()));
        if (found, received) != (digest, bytes) {
            return Err(unusable(&format_args!(
                "its bytes have the digest {found}: check where they came from"
            )));
        }
        self.check_still_leads()?;
        promise.may_be_sealed = true;
        promise.bus.seal(Seal::new(promise.upload, bytes, tenant.cloned())).await.map_err(try_again)
    }

    /// Another leader knows nothing of what this one has promised and held.
    fn check_still_leads(&self) -> Result<(), ApiError> {
        self.is_leader().then_some(()).ok_or_else(|| ApiError::no_leader("the leader has changed: try again"))
    }

    async fn store_piece(&self, promise: &Promise, number: u64, piece: Bytes) -> Result<(), ApiError> {
        let _room = self.store.admit(piece.len()).await?;
        let _turn = self.blobs.pieces.acquire().await;
        let give_up_at = Instant::now() + PIECE_PATIENCE;
        loop {
            self.check_still_leads()?;
            match promise.bus.add_piece(promise.upload, number, piece.clone()).await {
                Ok(()) => break,
                Err(error) if Instant::now() >= give_up_at => return Err(try_again(error)),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
        self.store.note_written(piece.len());
        let stored = |left: &mut u64| *left = left.saturating_sub(piece.len() as u64);
        lock(&promise.ledger).promised.entry(promise.upload).and_modify(stored);
        Ok(())
    }

    async fn promise(
        &self,
        upload: Upload,
        bytes: u64,
        tenant: Option<&TenantId>,
    ) -> Result<Promise, ApiError> {
        let (link, _alone) = (self.link()?, self.blobs.admitting.lock().await);
        let settings = self.blobs.settings();
        let mut most = (settings.max_mib.saturating_mul(1 << 20), "raise images.max_mib");
        // The other half is the log's.
        if self.store.fill().is_none() {
            let _ = self.measure_store(true).await;
        }
        if let Some(store) = self.store.fill() {
            most = most.min((store.limit / 2, "give NATS more disk, of which images get half"));
        }
        // In this order, a piece that is stored meanwhile counts twice and not never.
        let promised: u64 = lock(&self.blobs.ledger).promised.values().sum();
        let taken = promised + link.bus.blob_bytes().await.map_err(try_again)?;
        let full = |whose: String, taken, (most, fix): (u64, &str)| {
            let (bytes, taken, most) = (mib(bytes), mib(taken), most >> 20);
            let wait = humantime::format_duration(settings.keep_unused);
            let message = format!(
                "there is no room for {bytes} MiB more: {whose} take {taken} of {most} MiB. \
                 Delete templates and wait {wait}, or {fix}"
            );
            Err(ApiError::new(ErrorCode::Quota, message))
        };
        if taken.saturating_add(bytes) > most.0 {
            return full("the region's images".to_owned(), taken, most);
        }
        let mut ledger = lock(&self.blobs.ledger);
        if ledger.promised.len() >= MAX_UPLOADS {
            return Err(ApiError::overloaded(format!(
                "{MAX_UPLOADS} uploads are under way: try again later"
            )));
        }
        if let Some(tenant) = tenant {
            let own =
                ledger.charges.values().filter(|(owner, _)| owner == tenant).map(|(_, bytes)| bytes).sum();
            let most = (settings.max_tenant_mib.saturating_mul(1 << 20), "have images.max_tenant_mib raised");
            if bytes.saturating_add(own) > most.0 {
                return full(format!("the snapshots of tenant {tenant}"), own, most);
            }
            ledger.charges.insert(upload, (tenant.clone(), bytes));
        }
        ledger.promised.insert(upload, bytes);
        Ok(Promise {
            ledger: Arc::clone(&self.blobs.ledger),
            bus: link.bus.clone(),
            upload,
            may_be_sealed: false,
        })
    }
}
