//! The tars that tenants upload for builds, on any server.
//!
//! A blob needs its digest before its first byte, and a server has no disk to spool to. So an upload is stored as an
//! image whose layers are its pieces, which also lets the collector keep it.

use std::convert::Infallible;
use std::io::{self, Read};
use std::sync::Arc;

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_events::{
    ApiError, BuildFiles, CacheOrigin, Cached, Digest, ErrorCode, Fields, Image, Layer, TenantId,
};
use sandfleet_images::content_digest;
use sandfleet_model::{Caller, JOBS_REVISION, upload_key};
use tokio::sync::oneshot;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::errors::try_again;
use crate::state::{Api, Hold};
use crate::templates::calls::Call;
use crate::templates::manifests::{Manifest, missing};

const PIECE_BYTES: usize = 4 << 20;
const MAX_UPLOAD_BYTES: u64 = 4 << 30;
const NICENESS: i32 = 10;

/// A failure to read a tar's bytes is the store's, and any other the tar's own.
pub(super) fn tar_refusal(what: &str, error: &anyhow::Error) -> ApiError {
    let of_store = error
        .chain()
        .find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref::<ApiError>());
    of_store.cloned().unwrap_or_else(|| ApiError::invalid(format!("{what}: {error:#}")))
}

/// Starts `work` at once. A small tar can take minutes to inflate, so it gets only the CPU that the server can spare.
pub(super) fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Result<T, ApiError>> {
    let (done, outcome) = oneshot::channel();
    let started = std::thread::Builder::new().name("tar".to_owned()).spawn(move || {
        // On Linux this holds for the thread alone.
        let _ = rustix::process::nice(NICENESS);
        let _ = done.send(work());
    });
    async move {
        started.map_err(try_again)?;
        outcome.await.map_err(try_again)
    }
}

impl Api {
    /// Replaces what the tenant had under that hash.
    pub async fn store_build_files(
        self: &Arc<Self>,
        caller: &Caller,
        tenant: &TenantId,
        hash: Digest,
        body: Body,
    ) -> Result<BuildFiles, ApiError> {
        if self.view.revision() < JOBS_REVISION {
            return Err(ApiError::conflict("the log has no builds at revision 1: finish the upgrade first"));
        }
        let storing = Arc::clone(self).store_upload(caller.clone(), tenant.clone(), hash, body);
        self.link()?.bulk.runtime.spawn(storing).await.map_err(try_again)?
    }

    async fn store_upload(
        self: Arc<Self>,
        caller: Caller,
        tenant: TenantId,
        hash: Digest,
        body: Body,
    ) -> Result<BuildFiles, ApiError> {
        let _turn = self.builds.turn_to_upload(&tenant).await;
        let (pieces, mut holds) = self.store_pieces(&tenant, body).await?;
        let tar = self.read_upload(&pieces);
        let content = in_background(move || content_digest(tar)).await?;
        let content = content.map_err(|error| tar_refusal("the files are refused", &error))?;

        let manifest = Manifest::of(&pieces)?;
        let bytes = pieces.layers.iter().map(|piece| piece.bytes).sum();
        let entry = Cached { image: manifest.digest, bytes, origin: CacheOrigin::Upload { content } };
        holds.push(self.blobs.hold(manifest.digest).await);
        self.store_manifest(manifest, Some(&tenant)).await?;
        let call = Call::CacheUpload { asked_by: caller.token, tenant, key: upload_key(hash), entry };
        self.ask_leader::<()>(&call).await?;
        Ok(Fields::<BuildFiles> { hash, bytes }.into())
    }

    async fn store_pieces(&self, tenant: &TenantId, body: Body) -> Result<(Image, Vec<Hold>), ApiError> {
        let broke_off = |_| ApiError::invalid("the request's body broke off: send it again");
        let mut chunks = body.into_data_stream().fuse();
        let mut unstored = BytesMut::new();
        let mut image = Image::default();
        let mut holds = Vec::new();
        loop {
            while unstored.len() < PIECE_BYTES
                && let Some(chunk) = chunks.try_next().await.map_err(broke_off)?
            {
                self.data_plane.pace(chunk.len()).await;
                unstored.extend_from_slice(&chunk);
            }
            match (unstored.is_empty(), image.layers.len()) {
                (true, 0) => return Err(ApiError::invalid("the body is empty: send a tar")),
                (true, _) => return Ok((image, holds)),
                (false, count) if (count * PIECE_BYTES) as u64 >= MAX_UPLOAD_BYTES => {
                    return Err(ApiError::new(
                        ErrorCode::TooLarge,
                        "the files are over 4 GiB: copy less at a time",
                    ));
                }
                (false, _) => {}
            }
            let piece = unstored.split_to(unstored.len().min(PIECE_BYTES)).freeze();
            let layer = Layer::new(Digest::of(&[&piece]), piece.len() as u64);
            holds.push(self.blobs.hold(layer.digest).await);
            // Also if it is there, since a quick answer would tell that another tenant has these bytes.
            let job = self.upload_job(layer.digest, layer.bytes, Some(tenant));
            self.upload(job, stream::iter([Ok::<_, Infallible>(piece)])).await?;
            image.layers.push(layer);
        }
    }

    /// The tar, for a thread that may block.
    pub(super) fn read_upload(self: &Arc<Self>, pieces: &Image) -> impl Read + Send + use<> {
        let api = Arc::clone(self);
        let read = move |piece: Layer| {
            let api = Arc::clone(&api);
            async move {
                api.data_plane.pace(piece.bytes as usize).await;
                Ok::<_, ApiError>(
                    api.read_blob(piece.digest).await?.ok_or_else(|| missing(piece.digest))?.body,
                )
            }
        };
        let chunks: stream::BoxStream<'static, Result<Bytes, ApiError>> =
            stream::iter(pieces.layers.clone()).then(read).try_flatten().boxed();
        SyncIoBridge::new(StreamReader::new(chunks.map_err(io::Error::other)))
    }
}
