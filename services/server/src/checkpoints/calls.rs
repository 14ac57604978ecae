//! Answers what agents ask about chunks.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use bytes::Bytes;
use futures::future::try_join_all;
use sandfleet_actors::{FairShares, Party};
use sandfleet_blobs::{PartStore, StoreKind};
use sandfleet_bus::internal::{
    Begun, ChunkCall, ChunkFrame, Delivery, Found, MAX_FORWARDED_CHUNKS, Outgoing, Service, TunnelRequest,
};
use sandfleet_checkpoints::{MAX_CHUNK_BYTES, is_intact};
use sandfleet_events::{ApiError, Checkpoint, ChunkId, Digest, ErrorCode, PartId, WorkerId};
use serde::de::IgnoredAny;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout};

use super::credit::Credit;
use super::direct::DirectReaders;
use super::guests::Guests;
use super::pacing::LogLoad;
use crate::errors::try_again;
use crate::state::Api;
use crate::templates::ChunkHandler;

/// Of the calls that wait or are under way. One worker gets half at most.
const MAX_WAITING_BYTES: usize = 128 << 20;
/// What a call takes beside its payload.
const CALL_BYTES: usize = 4 << 10;
/// NATS stores the log on the same disk, so a server sends it few chunks at a time.
const MAX_PUTS: usize = 8;
/// Restores have turns of their own, so that they never wait for saves.
const MAX_GETS: usize = 8;
/// With [`STORE_TIMEOUT`], less than an agent waits for its answer.
const TURN_TIMEOUT: Duration = Duration::from_secs(3);
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

struct Calls {
    api: Arc<Api>,
    waiting: FairShares,
    puts: Arc<Semaphore>,
    gets: Arc<Semaphore>,
    direct_readers: DirectReaders,
    credit: Credit,
    guests: Arc<Guests>,
    log_load: LogLoad,
}

/// The turn lasts until the answer has been sent, which bounds the chunks in memory.
struct Answer {
    payload: Bytes,
    turn: Option<OwnedSemaphorePermit>,
}

impl Answer {
    fn of(head: &impl serde::Serialize) -> Self {
        Self { payload: ChunkCall::answer(head, &[]), turn: None }
    }
}

fn too_busy() -> ApiError {
    ApiError::overloaded("the servers have more chunks to carry than the blob store takes: try again")
}

async fn take_turn(turns: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, ApiError> {
    let turn = timeout(TURN_TIMEOUT, Arc::clone(turns).acquire_owned()).await.map_err(|_| too_busy())?;
    Ok(turn.expect("the turns are never closed"))
}

async fn in_time<T>(
    store: &PartStore,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    timeout(STORE_TIMEOUT, call).await.map_err(|_| {
        ApiError::unavailable(format!("{} has not answered in {} s", store.name(), STORE_TIMEOUT.as_secs()))
    })?
}

pub(super) fn handler(api: Arc<Api>) -> ChunkHandler {
    let calls = Arc::new(Calls {
        api,
        waiting: FairShares::new(MAX_WAITING_BYTES),
        puts: Arc::new(Semaphore::new(MAX_PUTS)),
        gets: Arc::new(Semaphore::new(MAX_GETS)),
        direct_readers: DirectReaders::default(),
        credit: Credit::default(),
        guests: Arc::default(),
        log_load: LogLoad::default(),
    });
    Arc::new(move |worker, request, outbox| Arc::clone(&calls).accept(worker, request, outbox))
}

impl Calls {
    fn accept(self: Arc<Self>, worker: WorkerId, request: &Delivery<'_>, outbox: &mpsc::Sender<Outgoing>) {
        let Some(inbox) = request.reply.map(Subject::from) else { return };
        let share = self.waiting.try_take(&Party::Worker(worker.clone()), CALL_BYTES + request.payload.len());
        let Some(share) = share else {
            let _ = outbox.try_send(Outgoing::new(inbox, ChunkCall::refusal(&too_busy())));
            return;
        };
        let request = Bytes::copy_from_slice(request.payload);
        let outbox = outbox.clone();
        tokio::spawn(async move {
            let Answer { payload, turn } = match self.answer(&worker, &request, &inbox).await {
                Ok(Some(answer)) => answer,
                Ok(None) => return,
                Err(refusal) => Answer { payload: ChunkCall::refusal(&refusal), turn: None },
            };
            let guard = Box::new((share, turn));
            let _ = outbox.send(Outgoing { guard: Some(guard), ..Outgoing::new(inbox, payload) }).await;
        });
    }

    /// None if NATS answers.
    async fn answer(
        &self,
        worker: &WorkerId,
        request: &Bytes,
        inbox: &Subject,
    ) -> Result<Option<Answer>, ApiError> {
        let api = &self.api;
        let ChunkFrame { head, chunk } = ChunkCall::decode(request)?;
        Ok(Some(match head {
            ChunkCall::Begin { part } => {
                let base = match api.check_may_write(worker, part).await?.base {
                    Some(base) => Some(self.as_stored(&base).await?),
                    None => None,
                };
                Answer::of(&Begun { base, signs_puts: api.store_for_parts()?.kind() == StoreKind::S3 })
            }
            ChunkCall::Put { part, name } => Answer::of(&self.put(worker, part, name, chunk).await?),
            ChunkCall::SignPut { part, name, bytes, content } => {
                let open = api.check_may_write(worker, part).await?;
                let store = api.store_for_parts()?;
                let url = in_time(&store, store.url_for_put(part, name, content)).await?;
                if url.is_some() {
                    self.credit.spend(api, &open, bytes.min(MAX_CHUNK_BYTES as u64)).await?;
                }
                Answer::of(&url)
            }
            ChunkCall::Get { reader, part, name, place } => {
                api.check_may_read(worker, reader, part).await?;
                self.get(part, name, place).await?
            }
            ChunkCall::GetDirect { reader, part, name } => {
                api.check_may_read(worker, reader, part).await?;
                match api.store_for_parts()? {
                    PartStore::JetStream(bus)
                        if !self.is_log_busy() && self.direct_readers.admit(worker, Instant::now()) =>
                    {
                        bus.send_chunk_to(inbox.clone(), part, name).await.map_err(try_again)?;
                        return Ok(None);
                    }
                    PartStore::JetStream(_) | PartStore::S3 { .. } => Answer::of(&()),
                }
            }
            ChunkCall::Forward { part, chunks } => Answer::of(&self.forward(worker, part, chunks).await?),
            ChunkCall::OfferGuest { part, digest, bytes } => {
                let open = api.check_may_write(worker, part).await?;
                Answer::of(&self.guests.take(api, open, digest, bytes).await?)
            }
            ChunkCall::GuestSize { sandbox, digest } => {
                api.check_needs_guest(worker, sandbox, digest).await?;
                let lost = || ApiError::not_found("the blob store has lost it: restore a backup that has it");
                let seal = api.seal_of(digest).await?.filter(|seal| seal.tenant.is_none());
                Answer::of(&seal.ok_or_else(lost)?.bytes)
            }
        }))
    }

    /// Without the parts that no store has, as after a restore with no blobs, so that no new checkpoint rests on them.
    async fn as_stored(&self, base: &Checkpoint) -> Result<Arc<Checkpoint>, ApiError> {
        let looking = try_join_all(base.parts.iter().map(|part| self.api.has_part(part.id)));
        let mut is_stored = in_time(&self.api.store_for_parts()?, looking).await?.into_iter();
        let mut base = base.clone();
        base.parts.retain(|_| is_stored.next() == Some(true));
        Ok(Arc::new(base))
    }

    fn is_log_busy(&self) -> bool {
        self.log_load.is_busy(self.api.view.position().sequence, Instant::now())
    }

    async fn pace(&self, bytes: usize) {
        if self.is_log_busy() {
            self.api.data_plane.pace(bytes).await;
        }
    }

    async fn put(&self, worker: &WorkerId, part: PartId, name: Digest, chunk: Bytes) -> Result<(), ApiError> {
        let api = &self.api;
        let open = api.check_may_write(worker, part).await?;
        if chunk.len() > MAX_CHUNK_BYTES || !is_intact(&chunk) {
            return Err(ApiError::new(ErrorCode::Invalid, format!("chunk {name:.12} has arrived damaged")));
        }
        let _turn = take_turn(&self.puts).await?;
        let store = api.store_for_parts()?;
        self.credit.spend(api, &open, chunk.len() as u64).await?;
        self.pace(chunk.len()).await;
        let _room = api.admit_chunk(&store, chunk.len()).await?;
        in_time(&store, store.put(part, name, chunk)).await
    }

    /// The new worker's own right is checked at each chunk that it asks for.
    async fn forward(&self, worker: &WorkerId, save: PartId, chunks: Vec<ChunkId>) -> Result<(), ApiError> {
        let sandbox = self.api.check_may_write(worker, save).await?.sandbox;
        if chunks.len() > MAX_FORWARDED_CHUNKS {
            return Err(ApiError::invalid(format!("a call forwards at most {MAX_FORWARDED_CHUNKS} chunks")));
        }
        let request = TunnelRequest { chunks, ..TunnelRequest::new(sandbox.uid, Service::Prefetch { save }) };
        let answer = self.api.data_plane.ask_agent::<IgnoredAny>(&sandbox, request).await?;
        answer
            .map(drop)
            .map_err(|why| ApiError::unavailable(format!("the new worker has not fetched them: {why}")))
    }

    async fn get(&self, part: PartId, name: Digest, place: usize) -> Result<Answer, ApiError> {
        let Some(store) = self.api.place_of_parts(place).await? else {
            return Ok(Answer::of(&Found::NoSuchPlace));
        };
        if let Some(url) = in_time(&store, store.url_for_get(part, name)).await? {
            return Ok(Answer::of(&Found::AtUrl(url)));
        }
        let turn = take_turn(&self.gets).await?;
        let Some(chunk) = in_time(&store, store.get(part, name)).await? else {
            return Ok(Answer::of(&Found::NotHere));
        };
        self.pace(chunk.len()).await;
        Ok(Answer { payload: ChunkCall::answer(&Found::InFrame, &chunk), turn: Some(turn) })
    }
}
