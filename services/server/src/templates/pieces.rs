//! Hands blobs to agents, piece by piece or as signed URLs. An agent must know a blob's digest, and can list none.
//! From S3 it gets only the images of its own sandboxes and warm pools, those of sandboxes that are about to move
//! to it, and guests' programs.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_nats::Message;
use backon::Retryable;
use futures::StreamExt;
use sandfleet_actors::{FairShares, Party};
use sandfleet_blobs::OBJECT_BYTES;
use sandfleet_bus::internal::{
    Bus, BusError, ChunkCall, Delivery, Outgoing, PIECE_BYTES, Piece, PieceRequest, RawConnection, Seal,
    SignedObject, encode_piece, is_inbox, last_token, retry_policy,
};
use sandfleet_events::{ApiError, Digest, Encoding, ErrorCode, WorkerId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

use super::calls::Call;
use super::manifests::missing;
use crate::state::{Api, Freshness};

/// However many agents fetch, NATS is asked for no more pieces than this.
const MAX_NATS_READS: usize = 4;
/// S3 has turns of its own, so that it holds up nothing else when it is slow.
const MAX_S3_READS: usize = 32;
/// Less than an agent waits for its answer.
const S3_TURN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_WAITING: usize = 65_536;
const MAX_REQUEST_BYTES: usize = 1 << 10;
const MAX_CACHED_IMAGES: usize = 8192;
const MANIFESTS_AT_ONCE: usize = 8;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Takes the calls about checkpoints, which come on the same subject. It must not block.
pub(crate) type ChunkHandler = Arc<dyn Fn(WorkerId, &Delivery<'_>, &mpsc::Sender<Outgoing>) + Send + Sync>;

struct Pieces {
    api: Arc<Api>,
    chunks: ChunkHandler,
    nats_turns: Arc<Semaphore>,
    s3_turns: Arc<Semaphore>,
    /// The layers of each image. It starts again when it is full.
    layers: Mutex<HashMap<Digest, Vec<Digest>>>,
}

/// The turn lasts until the piece has been sent, which bounds the pieces in memory.
struct Answer {
    piece: Piece,
    turn: OwnedSemaphorePermit,
}

pub(super) async fn serve(api: Arc<Api>, bus: Bus, chunks: ChunkHandler) {
    let pieces = Arc::new(Pieces {
        api,
        chunks,
        nats_turns: Arc::new(Semaphore::new(MAX_NATS_READS)),
        s3_turns: Arc::new(Semaphore::new(MAX_S3_READS)),
        layers: Mutex::default(),
    });
    let _ = (|| serve_until_broken(Arc::clone(&pieces), &bus))
        .retry(retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY))
        .notify(|error: &BusError, _| tracing::debug!("cannot serve pieces of images: {error}"))
        .await;
}

async fn serve_until_broken(pieces: Arc<Pieces>, bus: &Bus) -> Result<Infallible, BusError> {
    let requests =
        RawConnection::open(bus, "pieces", vec![format!("{} servers", bus.subjects.pieces("*"))]).await?;
    let outbox = requests.outbox();
    let drops = Arc::clone(&bus.drops);
    let waiting = FairShares::new(MAX_WAITING);
    let serving = requests.serve(move |request| {
        let worker = last_token(&request.subject).parse::<WorkerId>().ok();
        let worker = match worker.filter(|_| request.reply.is_some_and(is_inbox)) {
            Some(worker) if ChunkCall::is_in(request.payload) => {
                return (pieces.chunks)(worker, &request, &outbox);
            }
            worker => worker.filter(|_| request.payload.len() <= MAX_REQUEST_BYTES),
        };
        let share = worker.as_ref().and_then(|worker| waiting.try_take(&Party::Worker(worker.clone()), 1));
        let Some((worker, share)) = worker.zip(share) else {
            return drops.note("pieces", "a request is malformed, or its worker has too many waiting");
        };
        let replying = Arc::clone(&pieces).reply(worker, request.to_message(), outbox.clone());
        tokio::spawn(async move {
            replying.await;
            drop(share);
        });
    });
    Err(serving.await)
}

/// The bytes of a blob that begin with piece `number`, and are at most `length`.
fn range_of(seal: &Seal, number: u64, length: u64) -> Result<Range<u64>, ApiError> {
    let start = number.checked_mul(PIECE_BYTES as u64).filter(|&start| start < seal.bytes);
    let start = start.ok_or_else(|| {
        ApiError::not_found(format!("blob {:.12} has no piece {number}", seal.upload.digest))
    })?;
    Ok(start..seal.bytes.min(start + length))
}

async fn take_turn(turns: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(turns).acquire_owned().await.expect("the turns are never closed")
}

impl Pieces {
    async fn reply(self: Arc<Self>, worker: WorkerId, request: Message, outbox: mpsc::Sender<Outgoing>) {
        let Some(inbox) = request.reply else { return };
        let turn = take_turn(&self.nats_turns).await;
        // In a box, so that a request that waits for its turn takes little room.
        let reply = match Box::pin(self.answer(&worker, &request.payload, turn)).await {
            Ok(Answer { piece, turn }) => {
                let mut reply = Outgoing::new(inbox, encode_piece(Ok(piece)));
                reply.guard = Some(Box::new(turn));
                reply
            }
            Err(refusal) => Outgoing::new(inbox, encode_piece(Err(refusal))),
        };
        let _ = outbox.send(reply).await;
    }

    async fn answer(
        &self,
        worker: &WorkerId,
        request: &[u8],
        mut turn: OwnedSemaphorePermit,
    ) -> Result<Answer, ApiError> {
        let PieceRequest { digest, number, takes_url } = Encoding::MessagePack.decode(request)?;
        let seal = self.api.seal_of(digest).await?.ok_or_else(|| missing(digest))?;
        let stores = self.api.blobs.stores()?;
        if let Some(s3) = stores.s3_of(&seal)? {
            drop(turn);
            turn = timeout(S3_TURN_TIMEOUT, take_turn(&self.s3_turns)).await.map_err(|_| {
                ApiError::unavailable("S3 is too slow for all that agents ask of it: check the service")
            })?;
            self.check_needs(worker, &seal).await?;
            let object = range_of(&seal, number, OBJECT_BYTES)?;
            if takes_url && object.start.is_multiple_of(OBJECT_BYTES) {
                stores.check_bucket(&seal).await?;
                let url = s3.url_for_get(seal.upload, object.start / OBJECT_BYTES).await?;
                return Ok(Answer {
                    piece: Piece::Object(SignedObject { url, bytes: object.end - object.start }),
                    turn,
                });
            }
        }
        let range = range_of(&seal, number, PIECE_BYTES as u64)?;
        self.api.data_plane.pace((range.end - range.start) as usize).await;
        Ok(Answer { piece: Piece::Bytes(stores.read_range(&seal, range).await?), turn })
    }

    fn layers(&self) -> MutexGuard<'_, HashMap<Digest, Vec<Digest>>> {
        self.layers.lock().expect("a panic ends the process")
    }

    async fn check_needs(&self, worker: &WorkerId, seal: &Seal) -> Result<(), ApiError> {
        let api = &self.api;
        let blob = seal.upload.digest;
        if self.needs(worker, seal, api.blobs.prefetches.images_of(worker)).await? {
            return Ok(());
        }
        // An order can reach its agent before a standby has read its cause, and only the leader knows of a prefetch.
        api.read(Freshness::Fresh).await?;
        let prefetched = api.ask_leader_once::<Vec<Digest>>(&Call::Prefetches(worker.clone())).await;
        if self.needs(worker, seal, prefetched.clone().unwrap_or_default()).await? {
            return Ok(());
        }
        prefetched?;
        let refusal = format!("no sandbox or warm pool of worker {worker} needs blob {blob:.12}");
        Err(ApiError::new(ErrorCode::Forbidden, refusal))
    }

    /// An image that cannot be read is an error only if no other has the blob.
    async fn needs(&self, worker: &WorkerId, seal: &Seal, prefetched: Vec<Digest>) -> Result<bool, ApiError> {
        let blob = seal.upload.digest;
        let mut images = self.api.view.images_of_worker(worker);
        images.extend(prefetched);
        // An agent says which blob its guest is, so that word must not open a tenant's snapshot.
        if images.contains(&blob) || seal.tenant.is_none() && self.api.view.guests_in_use().contains(&blob) {
            return Ok(true);
        }
        let mut unread = Vec::new();
        for image in images {
            match self.layers().get(&image) {
                Some(layers) if layers.contains(&blob) => return Ok(true),
                Some(_) => {}
                None => unread.push(image),
            }
        }
        let reads = futures::stream::iter(unread).map(|digest| self.read_layers(digest));
        let mut reads = reads.buffer_unordered(MANIFESTS_AT_ONCE).boxed();
        let mut outcome = Ok(false);
        while let Some(layers) = reads.next().await {
            match layers {
                Ok(layers) if layers.contains(&blob) => return Ok(true),
                Ok(_) => {}
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    async fn read_layers(&self, image: Digest) -> Result<Vec<Digest>, ApiError> {
        let layers: Vec<_> = self.api.image(image).await?.layers.iter().map(|layer| layer.digest).collect();
        let mut cache = self.layers();
        if cache.len() >= MAX_CACHED_IMAGES {
            cache.clear();
        }
        cache.insert(image, layers.clone());
        Ok(layers)
    }
}
