//! Where parts are. New ones go to one store. Older ones may be in the other, or after a restore into a new NATS, in
//! the folder of an earlier log, which this log only ever reads.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_blobs::{PartStore, StoreKind};
use sandfleet_checkpoints::is_intact;
use sandfleet_events::{ApiError, Digest, ErrorCode, LogId, PartId};
use tokio::time::{Instant, timeout};

use crate::state::{Api, EarlierLogs};
use crate::store::Room;

const EARLIER_LOGS_TTL: Duration = Duration::from_secs(10);
/// How long a chunk waits for a trim of the log.
const ROOM_TIMEOUT: Duration = Duration::from_secs(3);
const COPIES_AT_ONCE: usize = 4;

/// As it is stored.
pub(crate) struct Chunk {
    pub name: Digest,
    pub bytes: Bytes,
}

fn damaged(part: PartId, name: Digest, store: &PartStore) -> ApiError {
    let message = format!(
        "chunk {name:.12} of part {part} is damaged in {}: restore a backup that has it, or release its sandbox",
        store.name()
    );
    ApiError::new(ErrorCode::Internal, message)
}

impl Api {
    /// The stores that this log writes to and collects. The first takes the new parts.
    pub(super) fn own_stores(&self) -> Result<Vec<PartStore>, ApiError> {
        let mut stores = vec![PartStore::JetStream(Box::new(self.link()?.bulk.clone()))];
        if let Some(bucket) = self.blobs.bucket().cloned() {
            let log = self.view.log_id();
            let log =
                log.ok_or_else(|| ApiError::no_leader("this server has not read the log: try again"))?;
            stores.insert(usize::from(self.bucket_for_uploads().is_none()), PartStore::S3 { bucket, log });
        }
        Ok(stores)
    }

    pub fn store_for_parts(&self) -> Result<PartStore, ApiError> {
        Ok(self.own_stores()?.swap_remove(0))
    }

    pub(super) async fn earlier_stores(&self) -> Result<Vec<PartStore>, ApiError> {
        let Some(bucket) = self.blobs.bucket() else { return Ok(Vec::new()) };
        let known = self.blobs.memory().earlier_logs.clone();
        let logs = match known.filter(|known| known.listed_at.elapsed() < EARLIER_LOGS_TTL) {
            Some(known) => known.logs,
            None => {
                let folders = bucket.folders("").await?;
                let logs: Vec<LogId> = folders.iter().filter_map(|folder| folder.parse().ok()).collect();
                self.blobs.memory().earlier_logs =
                    Some(EarlierLogs { listed_at: Instant::now(), logs: logs.clone() });
                logs
            }
        };
        let earlier = logs.into_iter().filter(|&log| Some(log) != self.view.log_id());
        Ok(earlier.map(|log| PartStore::S3 { bucket: bucket.clone(), log }).collect())
    }

    /// The stores in which to look, in order. The first comes twice, since a copy may have moved a chunk there meanwhile.
    pub(super) async fn place_of_parts(&self, place: usize) -> Result<Option<PartStore>, ApiError> {
        let mut places = self.own_stores()?;
        if places.len() > 1 {
            places.push(places[0].clone());
        }
        if place >= places.len() {
            places.extend(self.earlier_stores().await?);
        }
        Ok(places.into_iter().nth(place))
    }

    /// Whether any store has some of the part.
    pub async fn has_part(&self, part: PartId) -> Result<bool, ApiError> {
        let mut place = 0;
        while let Some(store) = self.place_of_parts(place).await? {
            if !store.chunks(part).await?.is_empty() {
                return Ok(true);
            }
            place += 1;
        }
        Ok(false)
    }

    /// In every store.
    pub async fn chunks_of(&self, part: PartId) -> Result<BTreeSet<Digest>, ApiError> {
        let mut names = BTreeSet::new();
        let mut place = 0;
        while let Some(store) = self.place_of_parts(place).await? {
            names.extend(store.chunks(part).await?);
            place += 1;
        }
        Ok(names)
    }

    /// From the first store that has it whole. Damage has the code `internal`.
    pub async fn read_chunk(&self, part: PartId, name: Digest) -> Result<Chunk, ApiError> {
        let mut failure = ApiError::not_found(format!("chunk {name:.12} of part {part} is in no store"));
        let mut place = 0;
        while let Some(store) = self.place_of_parts(place).await? {
            match store.get(part, name).await? {
                Some(bytes) if is_intact(&bytes) => {
                    self.data_plane.pace(bytes.len()).await;
                    return Ok(Chunk { name, bytes });
                }
                Some(_) => failure = damaged(part, name, &store),
                None => {}
            }
            place += 1;
        }
        Err(failure)
    }

    /// Keeps a chunk out of the reserve of NATS's store. Keep the room until the chunk is stored.
    pub async fn admit_chunk(&self, store: &PartStore, bytes: usize) -> Result<Option<Room>, ApiError> {
        if store.kind() == StoreKind::S3 {
            return Ok(None);
        }
        let room = timeout(ROOM_TIMEOUT, self.store.admit(bytes)).await.map_err(|_| {
            ApiError::new(
                ErrorCode::Quota,
                "NATS's store is nearly full: an operator must give NATS more disk",
            )
        })??;
        self.store.note_written(bytes);
        Ok(Some(room))
    }

    /// Copies what `to` lacks of a part, or has damaged, and reads each copy back.
    pub(super) async fn copy_part(
        &self,
        part: PartId,
        from: &PartStore,
        to: &PartStore,
    ) -> Result<(), ApiError> {
        let present: HashSet<_> = to.chunks(part).await?.into_iter().collect();
        let copies = stream::iter(from.chunks(part).await?)
            .map(|name| self.copy_chunk(part, name, from, to, present.contains(&name)));
        copies.buffer_unordered(COPIES_AT_ONCE).boxed().try_collect().await
    }

    async fn copy_chunk(
        &self,
        part: PartId,
        name: Digest,
        from: &PartStore,
        to: &PartStore,
        is_present: bool,
    ) -> Result<(), ApiError> {
        if is_present && to.get(part, name).await?.is_some_and(|bytes| is_intact(&bytes)) {
            return Ok(());
        }
        let gone = || ApiError::not_found(format!("part {part} has just been deleted from {}", from.name()));
        let bytes = from.get(part, name).await?.ok_or_else(gone)?;
        if !is_intact(&bytes) {
            return Err(damaged(part, name, from));
        }
        self.data_plane.pace(bytes.len()).await;
        let _room = self.admit_chunk(to, bytes.len()).await?;
        if is_present {
            to.replace(part, name, bytes.clone()).await?;
        } else {
            to.put(part, name, bytes.clone()).await?;
        }
        if to.get(part, name).await? != Some(bytes) {
            let why = format!("{} gives back other bytes than it has taken: check the service", to.name());
            return Err(ApiError::unavailable(why));
        }
        Ok(())
    }
}
