//! Checkpoints on the bus: what an agent asks of any server, and chunks as the stream of blobs keeps them.
//!
//! Calls share the subject of an image's pieces. A call is the byte `C` and a frame, and its answer is a frame. A frame
//! is the length of its head in 4 big-endian bytes, that head in MessagePack, and perhaps a chunk.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_nats::header::NATS_STREAM;
use async_nats::jetstream::message::PublishMessage;
use async_nats::{Request, Subject};
use bytes::{Buf, Bytes};
use sandfleet_events::{
    ApiError, Checkpoint, ChunkId, Digest, Encoding, LogId, PartId, SandboxUid, Timestamp, WorkerId,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::blobs::{MAX_LISTED_SUBJECTS, first_message_of};
use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;
use crate::subjects::last_token;

/// No request for a piece begins with this byte.
const CALL: &[u8] = b"C";
/// Longer than a server takes to answer, or to give up.
const CALL_TIMEOUT: Duration = Duration::from_secs(9);

/// Nobody answers a direct read while no replica is up to date.
const DIRECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Of one [`ChunkCall::Forward`], which is so few that they come within a call's time.
pub const MAX_FORWARDED_CHUNKS: usize = 16;

/// A `part` that is written to is that of an open save or snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ChunkCall {
    /// Gives [`Begun`].
    Begin { part: PartId },
    /// The frame has the chunk.
    Put { part: PartId, name: Digest },
    /// Gives the URL to store the chunk at, or none if it is to be sent after all. `content` is its SHA-256.
    SignPut { part: PartId, name: Digest, bytes: u64, content: Digest },
    /// Gives [`Found`]. The server has a list of places where a chunk can be, with the likeliest first.
    Get { reader: ChunkReader, part: PartId, name: Digest, place: usize },
    /// NATS itself answers with the chunk, if the server lets it. Any other answer means: use `Get`.
    GetDirect { reader: ChunkReader, part: PartId, name: Digest },
    /// Is answered once the worker that the sandbox moves to has these chunks in its cache.
    Forward { part: PartId, chunks: Vec<ChunkId> },
    /// Says whether the region has this guest's program. If not, the server fetches it through a tunnel: ask again.
    OfferGuest { part: PartId, digest: Digest, bytes: u64 },
    /// Gives the size of the guest's program that the sandbox's checkpoint needs.
    GuestSize { sandbox: SandboxUid, digest: Digest },
}

/// Why a worker may read a chunk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ChunkReader {
    /// The chunk is of this sandbox's checkpoint.
    Sandbox(SandboxUid),
    /// The chunk is of the base of this open part.
    Save(PartId),
    /// The chunk is of this open part or of its base, and the sandbox is to move to the worker.
    Move(PartId),
}

#[derive(Serialize, Deserialize)]
pub struct Begun {
    pub base: Option<Arc<Checkpoint>>,
    /// New chunks go to S3.
    pub signs_puts: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Found {
    InFrame,
    /// If this place has the chunk.
    AtUrl(String),
    NotHere,
    NoSuchPlace,
}

pub struct Frame<T> {
    pub head: T,
    pub chunk: Bytes,
}

fn encode(start: &[u8], head: &impl Serialize, chunk: &[u8]) -> Bytes {
    let head = Encoding::MessagePack.encode(head);
    [start, &(head.len() as u32).to_be_bytes(), &head, chunk].concat().into()
}

fn decode<T: DeserializeOwned>(mut frame: Bytes) -> Result<Frame<T>, ApiError> {
    let length =
        frame.try_get_u32().ok().map(|length| length as usize).filter(|&length| length <= frame.len());
    let head =
        frame.split_to(length.ok_or_else(|| ApiError::invalid("a message about a chunk is cut short"))?);
    Ok(Frame { head: Encoding::MessagePack.decode(&head)?, chunk: frame })
}

impl ChunkCall {
    pub fn is_in(request: &[u8]) -> bool {
        request.starts_with(CALL)
    }

    pub fn decode(request: &Bytes) -> Result<Frame<Self>, ApiError> {
        decode(request.slice(CALL.len().min(request.len())..))
    }

    pub fn answer(answer: &impl Serialize, chunk: &[u8]) -> Bytes {
        encode(&[], &Ok::<_, ApiError>(answer), chunk)
    }

    pub fn refusal(refusal: &ApiError) -> Bytes {
        encode(&[], &Err::<(), _>(refusal), &[])
    }
}

/// Which log the parts in the stream are of. The stream can outlive its log.
#[derive(Serialize, Deserialize)]
pub struct PartsOwner {
    pub log: LogId,
    /// A part that was begun before this sequence is of an earlier log.
    pub first_sequence: u64,
    /// Until then such a part waits for the restore that names it.
    pub kept_until: Timestamp,
}

/// NATS sorts all the subjects that it is asked for, so parts are listed by their last byte when there are many.
fn shard_of(part: PartId) -> u8 {
    part.plain().0 as u8
}

impl Bus {
    /// Asks any server, as an agent does.
    pub async fn ask_about_chunks<T: DeserializeOwned>(
        &self,
        worker: &WorkerId,
        call: &ChunkCall,
        chunk: &[u8],
    ) -> Result<Frame<T>, ApiError> {
        let request = Request::new().payload(encode(CALL, call, chunk)).timeout(Some(CALL_TIMEOUT));
        let answer = self.nats.send_request(self.subjects.pieces(worker), request).await;
        let answer = answer
            .map_err(|error| ApiError::unavailable(format!("no server has answered over NATS ({error})")))?;
        let Frame { head, chunk } = decode::<Result<T, ApiError>>(answer.payload)?;
        Ok(Frame { head: head?, chunk })
    }

    /// Makes a [`ChunkCall::GetDirect`].
    pub async fn ask_for_direct_chunk(
        &self,
        worker: &WorkerId,
        reader: ChunkReader,
        chunk: ChunkId,
    ) -> Option<Bytes> {
        let call = ChunkCall::GetDirect { reader, part: chunk.part, name: chunk.name };
        let request = Request::new().payload(encode(CALL, &call, &[])).timeout(Some(DIRECT_TIMEOUT));
        let answer = self.nats.send_request(self.subjects.pieces(worker), request).await.ok()?;
        answer.headers?.get(NATS_STREAM).map(|_| answer.payload)
    }

    /// Has NATS send the chunk to an agent's `inbox`, or say there that it lacks it.
    pub async fn send_chunk_to(&self, inbox: Subject, part: PartId, name: Digest) -> Result<(), BusError> {
        let query = first_message_of(self.chunk_subject(part, Some(name))).to_string();
        let sending = self.nats.publish_with_reply(self.direct_get_of_blobs(), inbox, query.into());
        sending.await.map_err(BusError::while_doing("ask NATS for a chunk"))
    }

    /// With no `name`, of every chunk of the part.
    fn chunk_subject(&self, part: PartId, name: Option<Digest>) -> String {
        let name = name.map_or("*".to_owned(), |name| name.to_string());
        self.subjects.chunk(format_args!("{:02x}", shard_of(part)), part, name)
    }

    /// Safe to repeat, since the first message of a subject is the one that is read.
    pub async fn add_chunk(&self, part: PartId, name: Digest, chunk: Bytes) -> Result<(), BusError> {
        let message = PublishMessage::build().payload(chunk);
        self.store(self.chunk_subject(part, Some(name)), message, "store a chunk in JetStream")
            .await
            .map(drop)
    }

    pub async fn read_chunk(&self, part: PartId, name: Digest) -> Result<Option<Bytes>, BusError> {
        self.read_first(self.chunk_subject(part, Some(name))).await
    }

    pub async fn chunks_of(&self, part: PartId) -> Result<Vec<Digest>, BusError> {
        let filter = self.chunk_subject(part, None);
        let subjects = self.subjects_in(StreamKind::Blobs, &filter, "list the chunks").await?;
        let names: Vec<_> = subjects.filter_map(|subject| last_token(&subject).parse().ok()).collect();
        if names.len() >= MAX_LISTED_SUBJECTS {
            return Err(BusError::Unusable(format!("part {part} has more chunks than NATS can list")));
        }
        Ok(names)
    }

    /// With no `name`, the whole part.
    pub async fn delete_chunks(&self, part: PartId, name: Option<Digest>) -> Result<(), BusError> {
        let chunks = json!({"filter": self.chunk_subject(part, name)});
        self.ask::<IgnoredAny>("delete chunks", self.blobs_api("STREAM.PURGE"), chunks).await.map(drop)
    }

    /// Those with this last byte, or all.
    pub async fn stored_parts(&self, shard: Option<u8>) -> Result<BTreeSet<PartId>, BusError> {
        let filter =
            self.subjects.chunk(shard.map_or("*".to_owned(), |shard| format!("{shard:02x}")), "*", "*");
        let part = |subject: String| subject.rsplit('.').nth(1)?.parse().ok();
        Ok(self.subjects_in(StreamKind::Blobs, &filter, "list the parts").await?.filter_map(part).collect())
    }

    pub async fn blob_stream_state(&self) -> Result<BlobStreamState, BusError> {
        #[derive(Deserialize)]
        struct Info {
            state: BlobStreamState,
        }
        Ok(self.stream_info::<Info>(StreamKind::Blobs, "measure the blobs").await?.state)
    }

    /// The sequence of the part's first chunk.
    pub async fn part_begun_at(&self, part: PartId) -> Result<Option<u64>, BusError> {
        let first = json!({"seq": 1, "next_by_subj": self.chunk_subject(part, None)});
        Ok(self.stored(StreamKind::Blobs, first).await?.map(|stored| stored.sequence))
    }

    pub async fn parts_owner(&self) -> Result<Option<PartsOwner>, BusError> {
        let last =
            self.stored(StreamKind::Blobs, json!({"last_by_subj": self.subjects.parts_owner()})).await?;
        Ok(last.and_then(|stored| Encoding::MessagePack.decode(&stored.payload).ok()))
    }

    pub async fn set_parts_owner(&self, owner: &PartsOwner) -> Result<(), BusError> {
        let message = PublishMessage::build().payload(Encoding::MessagePack.encode(owner).into());
        self.store(self.subjects.parts_owner(), message, "mark the parts as this log's").await.map(drop)
    }
}

#[derive(Deserialize)]
pub struct BlobStreamState {
    pub messages: u64,
    #[serde(rename = "last_seq")]
    pub last_sequence: u64,
}
