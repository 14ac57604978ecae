//! Restores a backup: first its blobs, as they arrive, and then its state, once the whole file has proved sound.
//!
//! If the file or the restore is refused, no log names the blobs that were stored, and so they are collected.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use sandfleet_events::{ApiError, Digest, ErrorCode, Part, Restored};
use sandfleet_model::{Caller, Decoder, View};
use tokio::task::spawn_blocking;

use super::file::{BackupReader, BlobHead, MAX_LISTED};
use super::needs::{Names, NeededImage, Needs, is_outage};
use super::parts::{PartRestorer, take_chunk};
use crate::checkpoints::PartsHold;
use crate::errors::try_again;
use crate::state::{Api, Freshness, Hold};
use crate::templates::Incoming;

pub(crate) struct RestoreOptions {
    pub is_forced: bool,
    pub with_blobs: bool,
    /// What the caller says the file's SHA-256 is.
    pub sha256: Option<Vec<u8>>,
}

fn unusable(why: ApiError) -> ApiError {
    ApiError::new(why.code, format!("the backup cannot be used, and the state has not changed: {why}"))
}

fn not_stored(error: ApiError) -> ApiError {
    let message = format!(
        "the backup's blobs cannot be stored, and the state has not changed: {error}. \
         To restore the state alone, add --no-blobs, or ?blobs=false"
    );
    ApiError::new(error.code, message)
}

pub(crate) async fn restore<E: Display>(
    api: &Arc<Api>,
    caller: &Caller,
    body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    options: RestoreOptions,
) -> Result<Restored, ApiError> {
    let _permit = api.begin_transfer()?;
    let mut file = BackupReader::new(body);
    let mut decoder = Decoder::default();
    file.read_state(|piece| decoder.push(piece)).await.map_err(unusable)?;
    let decoding = spawn_blocking(|| decoder.finish().map(|state| (Names::of(&state), state)));
    let decoded = decoding.await.map_err(try_again)?;
    let (names, state) = decoded.map_err(|error| unusable(ApiError::invalid(error.to_string())))?;

    // The holds outlast the term that the restore ends, and go only once the log names their blobs.
    let mut holds = BTreeMap::new();
    let _parts_hold = PartsHold::take(api).await;
    let mut parts = PartRestorer::default();
    let mut is_checked = false;
    while options.with_blobs
        && let Some(head) = file.next_blob().await.map_err(unusable)?
    {
        if !std::mem::replace(&mut is_checked, true) {
            api.check_may_restore(caller, options.is_forced).await?;
        }
        if let Some(id) = head.part {
            let chunk = take_chunk(&mut file).await.map_err(unusable)?;
            let part = names.parts.get(&id).map(|part| Part { id, bytes: part.bytes });
            let (part, chunk) =
                part.zip(chunk).ok_or_else(|| unusable(ApiError::invalid("it is cut short or altered")))?;
            parts.store(api, part, head.digest, chunk).await.map_err(not_stored)?;
            continue;
        }
        let hold = api.blobs.hold(head.digest).await;
        store_blob(api, &hold, &head, &mut file).await?;
        holds.insert(head.digest, hold);
    }
    let contents = file.finish().await.map_err(unusable)?;
    if options.sha256.is_some_and(|promised| promised != contents.sha256) {
        return Err(unusable(ApiError::invalid("it is not the file that the Digest header stands for")));
    }

    api.check_may_restore(caller, options.is_forced).await?;
    let needs = Needs::hold(api, names).await;
    let mut lacking = lacking_images(api, &needs).await;
    let lacking_parts = parts.lacking(api, &needs.parts).await;
    let mut restored = api.restore_state(caller, state, options.is_forced).await?;
    // A template that the region had is kept, and may have another image than the backup's.
    if !lacking.is_empty()
        && let Ok(in_use) = api.scan(Freshness::Stale, View::images_in_use).await
    {
        lacking.retain(|image, _| in_use.contains(image) || api.view.guests_in_use().contains(image));
    }
    restored.blobs = contents.blobs;
    restored.missing_blobs = lacking.into_values().chain(lacking_parts).take(MAX_LISTED).collect();
    restored.missing_blobs.iter().for_each(|line| tracing::warn!("after the restore, {line}"));
    Ok(restored)
}

/// Takes the file's present blob. One that the store has is replaced only if it is damaged.
async fn store_blob<E: Display>(
    api: &Api,
    hold: &Hold,
    head: &BlobHead,
    file: &mut BackupReader<impl Stream<Item = Result<Bytes, E>> + Unpin>,
) -> Result<(), ApiError> {
    let stored = match is_intact(api, hold).await {
        Ok(false) => {
            let chunks = stream::try_unfold(&mut *file, |file| async move {
                let chunk = file.next_chunk().await?;
                api.data_plane.pace(chunk.as_ref().map_or(0, Bytes::len)).await;
                Ok::<_, ApiError>(chunk.map(|chunk| (chunk, file)))
            });
            let body = pin!(chunks);
            api.store_blob(hold, Incoming { bytes: head.bytes, tenant: head.tenant.as_ref(), body }).await
        }
        other => other.map(drop),
    };
    let is_whole = file.skip_blob().await.map_err(unusable)?;
    match stored {
        Err(error) if is_whole && error.code == ErrorCode::Invalid => Err(unusable(error)),
        Err(error) if is_whole => Err(not_stored(error)),
        _ => Ok(()),
    }
}

async fn is_intact(api: &Api, hold: &Hold) -> Result<bool, ApiError> {
    let reading = async {
        if api.blob_size(hold).await?.is_none() {
            return Ok(false);
        }
        let Some(mut blob) = api.read_blob(hold.digest).await? else { return Ok(false) };
        while let Some(chunk) = blob.body.try_next().await? {
            api.data_plane.pace(chunk.len()).await;
        }
        Ok::<_, ApiError>(true)
    };
    reading.await.or_else(|error| if is_outage(&error) { Err(error) } else { Ok(false) })
}

/// For each image that lacks a blob, a line for the operator.
async fn lacking_images(api: &Api, needs: &Needs) -> BTreeMap<Digest, String> {
    let mut lacking = BTreeMap::new();
    let search = match api.blobs.bucket() {
        Some(_) => {
            "the leader now looks for it among earlier logs' blobs in the bucket. If the health report still names it, "
        }
        None => "",
    };
    for image in &needs.images {
        let user = &image.user;
        let line = match first_missing(api, needs, image).await {
            Ok(None) => continue,
            Ok(Some(blob)) => format!(
                "{user} cannot start, since blob {blob:.12} is neither in the backup nor in the store: \
                 {search}restore a backup that has it, or add the template again"
            ),
            Err(error) => {
                format!("{user} may be unable to start, since its blobs cannot be checked: {error}")
            }
        };
        lacking.insert(image.digest, line);
    }
    lacking
}

async fn first_missing(api: &Api, needs: &Needs, image: &NeededImage) -> Result<Option<Digest>, ApiError> {
    let blobs = match &image.blobs {
        Ok(blobs) => blobs,
        Err(error) if is_outage(error) => return Err(error.clone()),
        Err(_) => return Ok(Some(image.digest)),
    };
    for blob in blobs {
        if api.blob_size(&needs.holds[blob]).await?.is_none() {
            return Ok(Some(*blob));
        }
    }
    Ok(None)
}
