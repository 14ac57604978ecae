//! The parts of checkpoints in a backup: each chunk as it is stored, still encrypted.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use sandfleet_blobs::StoreKind;
use sandfleet_checkpoints::{MAX_CHUNK_BYTES, is_intact};
use sandfleet_events::{ApiError, Digest, Part, PartId};

use super::file::{BackupReader, MAX_LISTED};
use super::needs::{NeededPart, is_outage};
use crate::checkpoints::Chunk;
use crate::state::Api;

const READS_AT_ONCE: usize = 4;
const LOOKS_AT_ONCE: usize = 16;

/// In the order of their names, so that both passes of a backup agree.
pub(super) async fn read_part(
    api: &Api,
    id: PartId,
) -> Result<BoxStream<'_, Result<Chunk, ApiError>>, ApiError> {
    let names = api.chunks_of(id).await?;
    if names.is_empty() {
        return Err(ApiError::not_found("the region does not have it"));
    }
    Ok(stream::iter(names).map(move |name| api.read_chunk(id, name)).buffered(READS_AT_ONCE).boxed())
}

/// The file's present blob. None if it is not a whole chunk.
pub(super) async fn take_chunk<E: Display>(
    file: &mut BackupReader<impl Stream<Item = Result<Bytes, E>> + Unpin>,
) -> Result<Option<Bytes>, ApiError> {
    let mut chunk = BytesMut::new();
    while chunk.len() <= MAX_CHUNK_BYTES
        && let Some(bytes) = file.next_chunk().await?
    {
        chunk.extend_from_slice(&bytes);
    }
    Ok(Some(chunk.freeze()).filter(|chunk| chunk.len() <= MAX_CHUNK_BYTES && is_intact(chunk)))
}

/// Puts the chunks of a backup in the store that takes new parts.
#[derive(Default)]
pub(super) struct PartRestorer {
    /// The last part for which there was room.
    admitted: Option<PartId>,
    restored: HashSet<PartId>,
}

impl PartRestorer {
    /// A chunk that the store has is replaced only if it is damaged.
    pub async fn store(&mut self, api: &Api, part: Part, name: Digest, chunk: Bytes) -> Result<(), ApiError> {
        self.restored.insert(part.id);
        api.data_plane.pace(chunk.len()).await;
        let store = api.store_for_parts()?;
        let present = store.get(part.id, name).await?;
        if present.as_ref().is_some_and(|present| is_intact(present)) {
            return Ok(());
        }
        if store.kind() == StoreKind::JetStream && self.admitted.replace(part.id) != Some(part.id) {
            api.check_room_in_nats(part.bytes).await?;
        }
        let _room = api.admit_chunk(&store, chunk.len()).await?;
        match present {
            Some(_) => store.replace(part.id, name, chunk).await,
            None => store.put(part.id, name, chunk).await,
        }
    }

    /// For each part that is neither in the backup nor in a store, a line for the operator.
    pub async fn lacking(&self, api: &Api, parts: &BTreeMap<PartId, NeededPart>) -> Vec<String> {
        let others: Vec<_> = parts.keys().copied().filter(|id| !self.restored.contains(id)).collect();
        let looks = stream::iter(others).map(|id| async move { (id, api.has_part(id).await) });
        let mut looks = looks.buffered(LOOKS_AT_ONCE).boxed();
        let mut lines = Vec::new();
        while lines.len() < MAX_LISTED
            && let Some((id, is_stored)) = looks.next().await
        {
            let user = &parts[&id].user;
            match is_stored {
                Ok(true) => {}
                Ok(false) => lines.push(format!(
                    "{user} cannot start from its checkpoint, since part {id} is neither in the backup nor in the \
                     store: restore a backup that has it"
                )),
                Err(error) => {
                    lines.push(format!("{user} may be unable to start, since its checkpoint cannot be checked: {error}"));
                    if is_outage(&error) {
                        break;
                    }
                }
            }
        }
        lines
    }
}
