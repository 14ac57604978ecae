//! The archive as an auditor reaches it: through any server, over NATS, and so with no keys to the bucket.

use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandfleet_bus::internal::{Bus, BusError};
use sandfleet_events::Encoding;
use serde::{Deserialize, Serialize};

use super::piece::{MAX_PIECE_BYTES, Piece};

/// A reply fits one NATS message.
pub(super) const CHUNK_BYTES: u64 = 512 << 10;
pub(super) const PIECES_PER_PAGE: usize = 4096;
/// A server gives up on the bucket after this long, and says so.
pub(super) const BUCKET_TIMEOUT: Duration = Duration::from_secs(45);
const REPLY_TIMEOUT: Duration = BUCKET_TIMEOUT.saturating_add(Duration::from_secs(5));
const CHUNKS_AT_ONCE: usize = 4;

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    List { after: Option<Piece> },
    Read { piece: Piece, offset: u64 },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The blob store is JetStream. The braces make it a map, as every message must be.
    NoArchive {},
    /// Sorted. A page that is not full is the last.
    Pieces(Vec<Piece>),
    /// A chunk that is not full is the last.
    Chunk(#[serde(with = "serde_bytes")] Vec<u8>),
    Failed(String),
}

pub struct RemoteArchive<'a>(pub &'a Bus);

fn unexpected() -> BusError {
    BusError::Unavailable("no server with the blob store's settings answers any more".to_owned())
}

impl RemoteArchive<'_> {
    async fn ask(&self, question: Question) -> Result<Reply, BusError> {
        const WHAT: &str = "ask a server for the archive";
        let payload = Encoding::MessagePack.encode(&question).into();
        let request = Request::new().payload(payload).timeout(Some(REPLY_TIMEOUT));
        let reply = match self.0.nats.send_request(self.0.subjects.archive(), request).await {
            Err(error) if error.kind() == RequestErrorKind::NoResponders => return Ok(Reply::NoArchive {}),
            reply => reply.map_err(BusError::while_doing(WHAT))?,
        };
        match Encoding::MessagePack.decode(&reply.payload).map_err(BusError::while_doing(WHAT))? {
            Reply::Failed(why) => Err(BusError::Unavailable(why)),
            reply => Ok(reply),
        }
    }

    /// Sorted. None if no server offers an archive.
    pub async fn list(&self) -> Result<Option<Vec<Piece>>, BusError> {
        let mut pieces: Vec<Piece> = Vec::new();
        loop {
            let page = match self.ask(Question::List { after: pieces.last().copied() }).await? {
                Reply::Pieces(page) => page,
                Reply::NoArchive {} if pieces.is_empty() => return Ok(None),
                _ => return Err(unexpected()),
            };
            pieces.extend(&page);
            if page.len() < PIECES_PER_PAGE {
                return Ok(Some(pieces));
            }
        }
    }

    /// The object as the bucket has it, for [`Piece::decode`].
    pub async fn read(&self, piece: Piece) -> Result<Bytes, BusError> {
        let offsets = stream::iter((0..MAX_PIECE_BYTES).step_by(CHUNK_BYTES as usize));
        let mut replies =
            offsets.map(|offset| self.ask(Question::Read { piece, offset })).buffered(CHUNKS_AT_ONCE);
        let mut object = Vec::new();
        while let Some(reply) = replies.try_next().await? {
            let Reply::Chunk(chunk) = reply else { return Err(unexpected()) };
            object.extend_from_slice(&chunk);
            if (chunk.len() as u64) < CHUNK_BYTES {
                break;
            }
        }
        Ok(object.into())
    }
}
