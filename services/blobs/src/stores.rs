//! The stores that one server can reach. A seal picks among them, also before it is written.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::Stream;
use futures::stream::BoxStream;
use sandfleet_bus::internal::{Bus, Seal};
use sandfleet_events::{ApiError, ErrorCode, TenantId};

use crate::bucket::Bucket;
use crate::errors::Remedy;
use crate::jetstream::JetStreamStore;
use crate::s3::S3Store;
use crate::store::Store;
use crate::transfer;

/// A blob that is being read.
pub struct Blob {
    pub bytes: u64,
    /// Set for a snapshot, which counts against it.
    pub tenant: Option<TenantId>,
    /// A damaged blob ends with an error in place of its last chunk.
    pub body: BoxStream<'static, Result<Bytes, ApiError>>,
}

pub struct Stores {
    jetstream: Arc<dyn Store>,
    bucket: Option<Bucket>,
}

impl Stores {
    pub fn new(bus: Bus, bucket: Option<Bucket>) -> Self {
        Self { jetstream: Arc::new(JetStreamStore::new(bus)), bucket }
    }

    pub fn jetstream(&self) -> Arc<dyn Store> {
        Arc::clone(&self.jetstream)
    }

    /// None for a blob in JetStream. A bucket may have been moved, so this server's is tried whatever its name.
    pub fn s3_of(&self, seal: &Seal) -> Result<Option<S3Store>, ApiError> {
        let Some((url, log)) = seal.bucket.as_ref().zip(seal.log) else { return Ok(None) };
        let bucket = self.bucket.clone().ok_or_else(|| {
            ApiError::unavailable(format!(
                "blob {:.12} is in {url}, and this server has no [blobs]: give every server the same [blobs]",
                seal.upload.digest
            ))
        })?;
        Ok(Some(S3Store::new(bucket, log)))
    }

    pub fn of(&self, seal: &Seal) -> Result<Arc<dyn Store>, ApiError> {
        Ok(match self.s3_of(seal)? {
            Some(s3) => Arc::new(s3),
            None => self.jetstream(),
        })
    }

    /// Whether the blob was stored in a bucket of another name than this server's.
    fn is_in_another_bucket(&self, seal: &Seal) -> bool {
        seal.bucket.as_deref().is_some_and(|url| self.bucket.as_ref().is_none_or(|own| own.url() != url))
    }

    /// Fails unless `body` has the seal's size and digest. The pieces are then for the caller to delete.
    pub async fn write(
        &self,
        seal: &Seal,
        body: impl Stream<Item = Result<Bytes, ApiError>> + Unpin,
    ) -> Result<(), ApiError> {
        transfer::write(&*self.of(seal)?, seal.upload, seal.bytes, body).await
    }

    pub async fn read(&self, seal: &Seal) -> Result<Blob, ApiError> {
        self.check_bucket(seal).await?;
        let body = transfer::read(self.of(seal)?, seal.upload, seal.bytes, Remedy::UploadAgain);
        Ok(Blob { bytes: seal.bytes, tenant: seal.tenant.clone(), body })
    }

    /// As [`Self::read`], for an upload that is not sealed yet.
    pub fn read_back(&self, seal: &Seal) -> Result<BoxStream<'static, Result<Bytes, ApiError>>, ApiError> {
        Ok(transfer::read(self.of(seal)?, seal.upload, seal.bytes, Remedy::CheckService))
    }

    /// `range` lies within one piece. Only its length is verified.
    pub async fn read_range(&self, seal: &Seal, range: Range<u64>) -> Result<Bytes, ApiError> {
        self.check_bucket(seal).await?;
        transfer::read_range(&*self.of(seal)?, seal.upload, range, Remedy::UploadAgain).await
    }

    /// Whether the store still has the blob's last byte.
    pub async fn has(&self, seal: &Seal) -> Result<bool, ApiError> {
        let store = self.of(seal)?;
        let last = seal.bytes.saturating_sub(1);
        let size = store.piece_bytes();
        let found = store.get(seal.upload, last / size, last % size..last % size + 1).await?;
        Ok(found.is_some_and(|byte| !byte.is_empty()))
    }

    /// A blob that this server looks for in the wrong bucket is not damaged, and another server may reach it.
    pub async fn check_bucket(&self, seal: &Seal) -> Result<(), ApiError> {
        if !self.is_in_another_bucket(seal) || self.has(seal).await? {
            return Ok(());
        }
        let message = format!(
            "blob {:.12} is in {}, and this server has {}: give every server the same [blobs]",
            seal.upload.digest,
            seal.bucket.as_deref().unwrap_or_default(),
            self.bucket.as_ref().map(Bucket::url).unwrap_or_default(),
        );
        Err(ApiError::new(ErrorCode::Unavailable, message))
    }
}
