//! Pieces as objects in a bucket, at `LOG/blobs/DIGEST.UPLOAD/NUMBER`.
//!
//! Each log has a folder of its own, and lists no other when it collects. An upload is several plain objects, because
//! the parts of a multipart upload that a crash cuts short would be paid for and never listed.

use std::ops::Range;

use bytes::Bytes;
use sandfleet_bus::internal::Upload;
use sandfleet_events::{ApiError, Digest, LogId};

use crate::bucket::Bucket;
use crate::store::{Call, Store};

/// Part of the stored format, and a multiple of the pieces that agents ask for.
pub const OBJECT_BYTES: u64 = 4 << 20;

pub struct S3Store {
    bucket: Bucket,
    folder: String,
}

impl S3Store {
    pub fn new(bucket: Bucket, log: LogId) -> Self {
        Self { bucket, folder: format!("{log}/blobs") }
    }

    fn folder_of(&self, upload: Upload) -> String {
        format!("{}/{}.{}", self.folder, upload.digest, upload.id)
    }

    fn key(&self, upload: Upload, number: u64) -> String {
        format!("{}/{number}", self.folder_of(upload))
    }

    pub async fn url_for_get(&self, upload: Upload, number: u64) -> Result<String, ApiError> {
        self.bucket.url_for_get(&self.key(upload, number)).await
    }

    /// The URL is good only for bytes with the digest `content`.
    pub async fn url_for_put(
        &self,
        upload: Upload,
        number: u64,
        content: Digest,
    ) -> Result<String, ApiError> {
        self.bucket.url_for_put(&self.key(upload, number), content).await
    }
}

fn parse_upload(folder: &str) -> Option<Upload> {
    let (digest, id) = folder.split_once('.')?;
    Some(Upload { digest: digest.parse().ok()?, id: id.parse().ok()? })
}

impl Store for S3Store {
    fn name(&self) -> &str {
        self.bucket.url()
    }

    fn piece_bytes(&self) -> u64 {
        OBJECT_BYTES
    }

    fn put(&self, upload: Upload, number: u64, piece: Bytes) -> Call<'_, ()> {
        Box::pin(async move { self.bucket.put(&self.key(upload, number), piece).await })
    }

    fn get(&self, upload: Upload, number: u64, range: Range<u64>) -> Call<'_, Option<Bytes>> {
        Box::pin(async move { self.bucket.get_range(&self.key(upload, number), range).await })
    }

    fn uploads(&self) -> Call<'_, Vec<Upload>> {
        Box::pin(async move {
            let folders = self.bucket.folders(&self.folder).await?;
            Ok(folders.iter().map(String::as_str).filter_map(parse_upload).collect())
        })
    }

    fn delete(&self, upload: Upload) -> Call<'_, ()> {
        Box::pin(async move { self.bucket.delete_folder(&self.folder_of(upload)).await })
    }
}
