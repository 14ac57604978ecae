//! Blobs, as their stream keeps them: a seal that names the upload that was verified, and the pieces of uploads that
//! are not in S3. Agents may not read the stream, and ask a server.

use std::time::Duration;

use async_nats::Request;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use bytes::{Buf, Bytes};
use sandfleet_events::{ApiError, Digest, Encoding, LogId, TenantId, Timestamp, Uid, WorkerId};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::connection::Bus;
use crate::error::BusError;
use crate::streams::StreamKind;

/// Every piece but a blob's last has this size.
pub const PIECE_BYTES: usize = 512 << 10;
/// A server answers a few agents at a time.
const PIECE_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(4);
pub(crate) const MAX_LISTED_SUBJECTS: usize = 100_000;
const PIECE: u8 = b'P';
const OBJECT: u8 = b'U';
const REFUSAL: u8 = b'E';

/// One attempt to store a blob. Another, even of the same blob, never touches its pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Upload {
    pub digest: Digest,
    pub id: Uid,
}

/// Says that an upload is whole and verified, and where its pieces are. A server of revision 1 knows three fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    pub upload: Upload,
    pub bytes: u64,
    /// Set for a snapshot, which counts against it.
    pub tenant: Option<TenantId>,
    /// The log that stored the blob.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<LogId>,
    /// The URL of the bucket that has the pieces, in the folder of `log`. With none, they are in JetStream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bucket: Option<String>,
    /// Until then the blob is kept for a template that is yet to be added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_until: Option<Timestamp>,
}

impl Seal {
    /// Of an upload to JetStream.
    pub fn new(upload: Upload, bytes: u64, tenant: Option<TenantId>) -> Self {
        Self { upload, bytes, tenant, log: None, bucket: None, kept_until: None }
    }
}

/// A seal as it was read. A change succeeds only if there has been no other since, so of two writers one fails.
pub struct SealState {
    digest: Digest,
    /// 0 if nothing has been written.
    sequence: u64,
    /// None unless the blob is whole.
    pub seal: Option<Seal>,
}

/// What an agent asks a server for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PieceRequest {
    pub digest: Digest,
    pub number: u64,
    /// For a blob in S3, asks for the URL of the object that begins with this piece. An earlier agent gets bytes.
    #[serde(default)]
    pub takes_url: bool,
}

/// A server's answer to a [`PieceRequest`].
pub enum Piece {
    Bytes(Bytes),
    Object(SignedObject),
}

#[derive(Serialize, Deserialize)]
pub struct SignedObject {
    pub url: String,
    pub bytes: u64,
}

pub fn encode_piece(answer: Result<Piece, ApiError>) -> Bytes {
    match answer {
        Ok(Piece::Bytes(piece)) => [&[PIECE], &piece[..]].concat().into(),
        Ok(Piece::Object(object)) => [vec![OBJECT], Encoding::MessagePack.encode(&object)].concat().into(),
        Err(refusal) => [vec![REFUSAL], Encoding::MessagePack.encode(&refusal)].concat().into(),
    }
}

fn decode_piece(mut answer: Bytes) -> Result<Piece, ApiError> {
    match answer.try_get_u8() {
        Ok(PIECE) => Ok(Piece::Bytes(answer)),
        Ok(OBJECT) => Encoding::MessagePack.decode(&answer).map(Piece::Object),
        _ => Err(Encoding::MessagePack.decode(&answer)?),
    }
}

/// With `last_by_subj`, NATS would keep every block that it has read in memory for seconds.
pub(crate) fn first_message_of(subject: String) -> serde_json::Value {
    json!({"seq": 1, "next_by_subj": subject})
}

impl Bus {
    pub(crate) fn blobs_api(&self, call: &str) -> String {
        format!("{call}.{}", StreamKind::Blobs.name(&self.subjects))
    }

    /// Safe to repeat.
    pub async fn add_piece(&self, upload: Upload, number: u64, piece: Bytes) -> Result<(), BusError> {
        let subject = self.subjects.blob_piece(upload.digest, upload.id, number);
        self.store(subject, PublishMessage::build().payload(piece), "store a piece of a blob").await.map(drop)
    }

    /// None unless the blob is whole.
    pub async fn seal_of(&self, digest: Digest) -> Result<Option<Seal>, BusError> {
        Ok(self.seal_state(digest).await?.seal)
    }

    pub async fn seal_state(&self, digest: Digest) -> Result<SealState, BusError> {
        let last =
            self.stored(StreamKind::Blobs, json!({"last_by_subj": self.subjects.blob_seal(digest)})).await?;
        let sequence = last.as_ref().map_or(0, |stored| stored.sequence);
        let seal = last.and_then(|stored| Encoding::MessagePack.decode(&stored.payload).ok());
        Ok(SealState { digest, sequence, seal })
    }

    /// False if the seal has changed since `state` was read. Writing even the same seal again makes a deletion fail
    /// that an earlier leader still has on its way.
    pub async fn write_seal(&self, state: &SealState, seal: &Seal) -> Result<bool, BusError> {
        let is_written = self.replace_seal(state, Some(seal)).await?.is_some();
        if is_written && state.sequence > 0 {
            let earlier = json!({"seq": state.sequence, "no_erase": true});
            // If this fails, the earlier seal goes with the blob.
            let _ =
                self.ask::<IgnoredAny>("delete a seal", self.blobs_api("STREAM.MSG.DELETE"), earlier).await;
        }
        Ok(is_written)
    }

    /// From then on the blob is not there. False if the seal has changed since `state` was read.
    pub async fn break_seal(&self, state: &SealState) -> Result<bool, BusError> {
        let Some(sequence) = self.replace_seal(state, None).await? else { return Ok(false) };
        // However late this arrives, it leaves the seal of a later upload alone.
        let up_to_here = json!({"filter": self.subjects.blob_seal(state.digest), "seq": sequence + 1});
        self.ask::<IgnoredAny>("delete a blob", self.blobs_api("STREAM.PURGE"), up_to_here).await?;
        Ok(true)
    }

    async fn replace_seal(&self, state: &SealState, seal: Option<&Seal>) -> Result<Option<u64>, BusError> {
        const WHAT: &str = "change a blob's seal";
        let payload = seal.map(|seal| Encoding::MessagePack.encode(seal)).unwrap_or_default();
        let mut message =
            PublishMessage::build().payload(payload.into()).expected_last_subject_sequence(state.sequence);
        if state.sequence > 0 {
            // As for the log's appends, the id has NATS 2.10 refuse a rival before it is replicated.
            message = message.message_id(state.sequence.to_string());
        }
        let sent = self.jetstream().send_publish(self.subjects.blob_seal(state.digest), message).await;
        match sent.map_err(BusError::while_doing(WHAT))?.await {
            Ok(stored) => Ok((!stored.duplicate).then_some(stored.sequence)),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
            Err(error) => Err(BusError::while_doing(WHAT)(error)),
        }
    }

    /// None past the blob's end.
    pub async fn read_piece(&self, upload: Upload, number: u64) -> Result<Option<Bytes>, BusError> {
        self.read_first(self.subjects.blob_piece(upload.digest, upload.id, number)).await
    }

    pub(crate) async fn read_first(&self, subject: String) -> Result<Option<Bytes>, BusError> {
        let query = first_message_of(subject);
        // Any replica answers this, and with no base64. One that lags leaves it to the stream's leader.
        let direct = Request::new().payload(query.to_string().into()).timeout(Some(READ_TIMEOUT));
        match self.nats.send_request(self.direct_get_of_blobs(), direct).await {
            Ok(answer) if !answer.payload.is_empty() => Ok(Some(answer.payload)),
            _ => {
                let stored = self.stored(StreamKind::Blobs, query).await?;
                Ok(stored.map(|stored| stored.payload.into()))
            }
        }
    }

    pub(crate) fn direct_get_of_blobs(&self) -> String {
        format!("$JS.API.{}", self.blobs_api("DIRECT.GET"))
    }

    /// Asks any server, as an agent does.
    pub async fn ask_for_piece(&self, worker: &WorkerId, request: PieceRequest) -> Result<Piece, ApiError> {
        let request = Request::new()
            .payload(Encoding::MessagePack.encode(&request).into())
            .timeout(Some(PIECE_TIMEOUT));
        let answer =
            self.nats.send_request(self.subjects.pieces(worker), request).await.map_err(|error| {
                ApiError::unavailable(format!("could not get a piece of an image from a server: {error}"))
            })?;
        decode_piece(answer.payload)
    }

    /// The blobs that have a seal, or have just lost it. NATS lists at most 100,000.
    pub async fn sealed_blobs(&self) -> Result<Vec<Digest>, BusError> {
        let seals = self.subjects.blob_seal("*");
        let digest = |subject: String| subject.rsplit('.').nth(1)?.parse().ok();
        Ok(self.subjects_in(StreamKind::Blobs, &seals, "list the blobs").await?.filter_map(digest).collect())
    }

    /// The size of the stream, with the uploads that are not finished.
    pub async fn blob_bytes(&self) -> Result<u64, BusError> {
        self.bytes_in(StreamKind::Blobs, "measure the blobs").await
    }

    /// Finished or not. NATS lists at most 100,000.
    pub async fn uploads(&self) -> Result<Vec<Upload>, BusError> {
        let first_pieces = self.subjects.blob_piece("*", "*", 0);
        let upload = |subject: String| {
            let mut tokens = subject.rsplit('.').skip(1);
            let id = tokens.next()?.parse().ok()?;
            Some(Upload { id, digest: tokens.next()?.parse().ok()? })
        };
        Ok(self
            .subjects_in(StreamKind::Blobs, &first_pieces, "list the blobs")
            .await?
            .filter_map(upload)
            .collect())
    }

    /// For an upload that is sealed, [`Self::break_seal`] must come first, so that no blob is sealed and not whole.
    pub async fn delete_upload(&self, upload: Upload) -> Result<(), BusError> {
        let pieces = json!({"filter": self.subjects.blob_piece(upload.digest, upload.id, "*")});
        self.ask::<IgnoredAny>("delete a blob", self.blobs_api("STREAM.PURGE"), pieces).await.map(drop)
    }
}
