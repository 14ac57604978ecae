//! Stores a blob, on any server. The leader grants the room first, and seals the blob once it is verified.

use std::fmt::Display;
use std::pin::pin;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use sandfleet_blobs::{BlobEntry, StoreKind};
use sandfleet_bus::internal::Seal;
use sandfleet_events::{ApiError, Digest, ErrorCode, JobId, TenantId, UploadJob};
use sandfleet_model::JOBS_REVISION;
use tracing::Instrument;

use super::calls::Call;
use crate::state::{Api, Hold, Running};

pub(crate) struct Incoming<'a, S> {
    pub bytes: u64,
    /// Set for a snapshot, which counts against it.
    pub tenant: Option<&'a TenantId>,
    pub body: S,
}

/// An upload that has its room. If it is dropped, the leader rolls it back.
pub(super) struct OpenUpload {
    job: UploadJob,
    /// Not written yet.
    pub seal: Seal,
    _running: Running,
}

fn not_stored(digest: Digest, why: impl Display) -> ApiError {
    ApiError::invalid(format!("blob {digest:.12} was not stored: {why}"))
}

fn span_of(job: &UploadJob) -> tracing::Span {
    tracing::info_span!("upload", job = %job.id, blob = %job.blob, bytes = job.bytes)
}

impl Api {
    /// The URL of the bucket that new blobs go to. A server of revision 1 could not read them there.
    pub fn bucket_for_uploads(&self) -> Option<String> {
        let is_open = self.blobs.config().is_ok_and(|config| !config.is_draining);
        self.blobs.bucket_url().filter(|_| is_open && self.view.revision() >= JOBS_REVISION)
    }

    pub(super) fn upload_job(&self, blob: Digest, bytes: u64, tenant: Option<&TenantId>) -> UploadJob {
        UploadJob {
            id: JobId::new(rand::random()),
            server: self.server.clone(),
            blob,
            bytes,
            tenant: tenant.cloned(),
            bucket: self.bucket_for_uploads(),
            awaits_template: false,
        }
    }

    pub(super) async fn begin_upload(&self, job: UploadJob) -> Result<OpenUpload, ApiError> {
        if job.bytes == 0 {
            return Err(not_stored(job.blob, "it is empty"));
        }
        self.link()?;
        let upload = OpenUpload { seal: self.seal_for(&job)?, _running: self.blobs.run(job.id), job };
        self.ask_leader::<()>(&Call::StartUpload(upload.job.clone())).await?;
        Ok(upload)
    }

    /// `outcome` says whether the upload's pieces are stored and verified.
    pub(super) async fn end_upload(
        &self,
        upload: OpenUpload,
        outcome: Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let job = upload.job.clone();
        if let Err(error) = outcome {
            // If this is lost, the leader notices by itself.
            let _ = self.ask_leader_once::<()>(&Call::RollBackUpload { job, error: error.clone() }).await;
            return Err(error);
        }
        self.ask_leader(&Call::FinishUpload(job)).await.map_err(|error| match error.code {
            ErrorCode::Conflict => {
                ApiError::no_leader(format!("{error}, since the leader lost touch with it: try again"))
            }
            _ => error,
        })
    }

    async fn write(
        &self,
        seal: &Seal,
        body: impl Stream<Item = Result<Bytes, ApiError>>,
    ) -> Result<(), ApiError> {
        let is_for_nats = seal.bucket.is_none();
        let body = body.and_then(move |chunk: Bytes| async move {
            if is_for_nats {
                let _room = self.store.admit(chunk.len()).await?;
                self.store.note_written(chunk.len());
            }
            Ok(chunk)
        });
        self.blobs.stores()?.write(seal, pin!(body)).await
    }

    /// Reads an upload back.
    pub(super) async fn verify(&self, seal: &Seal) -> Result<(), ApiError> {
        let mut chunks = self.blobs.stores()?.read_back(seal)?;
        while let Some(chunk) = chunks.try_next().await? {
            self.data_plane.pace(chunk.len()).await;
        }
        Ok(())
    }

    /// The upload replaces a blob that is there, and so mends a damaged one.
    pub(super) async fn upload<E: Display>(
        &self,
        job: UploadJob,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), ApiError> {
        let digest = job.blob;
        let span = span_of(&job);
        let uploading = async move {
            let upload = self.begin_upload(job).await?;
            let outcome =
                self.write(&upload.seal, body.map_err(move |error| not_stored(digest, error))).await;
            self.end_upload(upload, outcome).await
        };
        uploading.instrument(span).await
    }

    /// As [`Self::upload`], for a blob that is held.
    pub async fn store_blob<E: Display>(
        &self,
        hold: &Hold,
        Incoming { bytes, tenant, body }: Incoming<'_, impl Stream<Item = Result<Bytes, E>> + Unpin>,
    ) -> Result<(), ApiError> {
        self.upload(self.upload_job(hold.digest, bytes, tenant), body).await
    }

    /// As [`Self::upload`], for a layer whose template is yet to be added.
    pub async fn store_layer<E: Display>(
        &self,
        digest: Digest,
        bytes: u64,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), ApiError> {
        let paced = body.and_then(move |chunk: Bytes| async move {
            self.data_plane.pace(chunk.len()).await;
            Ok(chunk)
        });
        self.upload(UploadJob { awaits_template: true, ..self.upload_job(digest, bytes, None) }, paced).await
    }

    /// Stores the bytes of `source` anew, in `bucket` or else in JetStream. The copy is read back before it is sealed,
    /// since the source is collected after that.
    pub(super) async fn copy_upload(&self, source: &Seal, bucket: Option<String>) -> Result<(), ApiError> {
        let job = UploadJob {
            bucket,
            ..self.upload_job(source.upload.digest, source.bytes, source.tenant.as_ref())
        };
        let span = span_of(&job);
        let copying = async move {
            let body = self.blobs.stores()?.read(source).await?.body;
            let upload = self.begin_upload(job).await?;
            let paced = body.and_then(move |chunk: Bytes| async move {
                self.data_plane.pace(chunk.len()).await;
                Ok(chunk)
            });
            let outcome = match self.write(&upload.seal, paced).await {
                Ok(()) => self.verify(&upload.seal).await,
                failure => failure,
            };
            self.end_upload(upload, outcome).await
        };
        copying.instrument(span).await
    }

    /// Refuses a store that blobs cannot be copied to.
    pub fn bucket_of(&self, store: StoreKind) -> Result<Option<String>, ApiError> {
        Ok(match store {
            StoreKind::JetStream => None,
            StoreKind::S3 if self.view.revision() < JOBS_REVISION => {
                return Err(ApiError::conflict(
                    "an earlier server could not read S3: finish the upgrade first",
                ));
            }
            StoreKind::S3 => Some(self.blobs.bucket_url().ok_or_else(|| {
                ApiError::conflict("this server has no [blobs]: give it to every server, and restart them")
            })?),
        })
    }

    /// Does nothing to a blob that is in that store already.
    pub async fn copy_sealed(&self, digest: Digest, to: StoreKind) -> Result<BlobEntry, ApiError> {
        let bucket = self.bucket_of(to)?;
        let _hold = self.blobs.hold(digest).await;
        let missing = || ApiError::not_found(format!("blob {digest} is not stored"));
        let source = self.seal_of(digest).await?.ok_or_else(missing)?;
        if StoreKind::of(&source) != to {
            self.copy_upload(&source, bucket).await?;
        }
        Ok(self.seal_of(digest).await?.ok_or_else(missing)?.into())
    }
}
