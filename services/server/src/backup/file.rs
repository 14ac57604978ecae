//! A backup in bytes. One that has no blobs is just a snapshot, as in revision 1.
//!
//! One that has is the line `sandfleet snapshot 2 with blobs`, records, and the SHA-256 of all that. An earlier release
//! knows that beginning and that end, and so says to upgrade. A record is a [`Tag`], its length in 4 big-endian bytes,
//! and its payload. The snapshot comes first, so that a restore can be refused before any blob is stored.

use std::fmt::Display;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::{Stream, StreamExt};
use sandfleet_events::{ApiError, Digest, Encoding, ErrorCode, PartId, TenantId, text};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio::time::timeout;

const FIRST_LINE: &[u8] = b"sandfleet snapshot 2 with blobs\n";
pub(super) const MAX_RECORD_BYTES: usize = 256 << 10;
const RECORD_HEAD_BYTES: usize = 5;
const CHECKSUM_BYTES: usize = 32;
/// A restore holds the state in memory until the whole file has been checked.
const MAX_STATE_BYTES: u64 = 4 << 30;
/// A longer list of missing blobs is cut.
pub(super) const MAX_LISTED: usize = 100;
const STALL_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub(super) enum Tag {
    /// The next bytes of the snapshot.
    State = b'S',
    /// Begins a blob: the SHA-256 of a [`BlobHead`], and that head in MessagePack.
    Blob = b'B',
    /// The next bytes of the blob.
    Data = b'D',
    /// Says which blob could not be read, and why. If a blob is unfinished, it is that one.
    Missing = b'M',
    /// Says why the server gave up. Nothing follows.
    Failed = b'F',
    /// The checksum follows.
    End = b'E',
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct BlobHead {
    pub digest: Digest,
    pub bytes: u64,
    /// Set for a snapshot of files, which counts against that tenant.
    pub tenant: Option<TenantId>,
    /// Set for a chunk of a checkpoint, whose name is then the `digest`. The chunks of a part follow one another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<PartId>,
}

/// Each method gives the file's next bytes.
pub(super) struct Encoder {
    checksum: Sha256,
    unsent: &'static [u8],
}

impl Encoder {
    pub fn new() -> Self {
        Self { checksum: Sha256::new(), unsent: FIRST_LINE }
    }

    pub fn record(&mut self, tag: Tag, payload: &[u8]) -> Bytes {
        let mut bytes = BytesMut::with_capacity(self.unsent.len() + RECORD_HEAD_BYTES + payload.len());
        bytes.put_slice(std::mem::take(&mut self.unsent));
        bytes.put_u8(tag as u8);
        bytes.put_u32(payload.len() as u32);
        bytes.put_slice(payload);
        self.checksum.update(&bytes);
        bytes.freeze()
    }

    /// The head has a checksum of its own, since a blob is stored before the file's checksum has been seen.
    pub fn blob(&mut self, head: &BlobHead) -> Bytes {
        let head = Encoding::MessagePack.encode(head);
        self.record(Tag::Blob, &[&Sha256::digest(&head)[..], &head].concat())
    }

    pub fn end(&mut self) -> Bytes {
        let end = self.record(Tag::End, &[]);
        [&end[..], &self.checksum.clone().finalize()[..]].concat().into()
    }
}

/// What a sound file has turned out to hold, beside the state.
#[derive(Debug, Default, Serialize)]
pub struct BackupContents {
    /// A part of a checkpoint counts as one.
    pub blobs: u64,
    pub blob_bytes: u64,
    /// The blobs that could not be read when the backup was taken, with the reasons.
    pub missing_blobs: Vec<String>,
    /// The SHA-256 of the whole file.
    #[serde(skip)]
    pub sha256: [u8; 32],
}

/// The blob that is being read.
struct OpenBlob {
    bytes: u64,
    left: u64,
    /// A later chunk of a part is not.
    is_counted: bool,
}

/// Reads a backup as it arrives.
pub struct BackupReader<S> {
    source: S,
    unread: BytesMut,
    /// Of what has been taken from `unread`.
    sum: Sha256,
    has_records: bool,
    blob: Option<OpenBlob>,
    last_part: Option<PartId>,
    contents: BackupContents,
    /// Set by a chunk that could not be read, since whoever stores a blob passes on only an error of its own.
    failure: Option<ApiError>,
}

fn damaged() -> ApiError {
    ApiError::invalid("it is cut short or altered")
}

impl<E: Display, S: Stream<Item = Result<Bytes, E>> + Unpin> BackupReader<S> {
    pub fn new(source: S) -> Self {
        Self {
            source,
            unread: BytesMut::new(),
            sum: Sha256::new(),
            has_records: false,
            blob: None,
            last_part: None,
            contents: BackupContents::default(),
            failure: None,
        }
    }

    /// Says whether that many bytes are there to be read.
    async fn fill(&mut self, bytes: usize) -> Result<bool, ApiError> {
        while self.unread.len() < bytes {
            let chunk = timeout(STALL_TIMEOUT, self.source.next()).await;
            let Some(chunk) = chunk.map_err(|_| ApiError::invalid("it stopped arriving"))? else {
                return Ok(false);
            };
            self.unread.extend_from_slice(&chunk.map_err(|error| ApiError::invalid(error.to_string()))?);
        }
        Ok(true)
    }

    async fn take(&mut self, bytes: usize) -> Result<Bytes, ApiError> {
        if !self.fill(bytes).await? {
            return Err(damaged());
        }
        let taken = self.unread.split_to(bytes).freeze();
        self.sum.update(&taken);
        Ok(taken)
    }

    /// Takes the next record if it has this tag.
    async fn record(&mut self, wanted: Tag) -> Result<Option<Bytes>, ApiError> {
        if !self.fill(RECORD_HEAD_BYTES).await? {
            return Err(damaged());
        }
        let tag = Tag::from_repr(self.unread[0]).ok_or_else(damaged)?;
        if tag != wanted && tag != Tag::Failed {
            return Ok(None);
        }
        let length = self.take(RECORD_HEAD_BYTES).await?.slice(1..).get_u32() as usize;
        if length > MAX_RECORD_BYTES {
            return Err(damaged());
        }
        let payload = self.take(length).await?;
        match tag == wanted {
            true => Ok(Some(payload)),
            false => {
                Err(ApiError::invalid(format!("the server did not finish it: {:.1000}", line(&payload)?)))
            }
        }
    }

    /// Call this first. It gives the snapshot's bytes to `push`, which must check them.
    pub async fn read_state(&mut self, mut push: impl FnMut(&[u8])) -> Result<(), ApiError> {
        self.has_records = self.fill(FIRST_LINE.len()).await? && self.unread.starts_with(FIRST_LINE);
        if self.has_records {
            self.take(FIRST_LINE.len()).await?;
        }
        let mut length = 0;
        loop {
            let piece = if self.has_records {
                self.record(Tag::State).await?
            } else if self.fill(1).await? {
                let bytes = self.unread.len();
                Some(self.take(bytes).await?)
            } else {
                None
            };
            let Some(piece) = piece else { return Ok(()) };
            length += piece.len() as u64;
            if length > MAX_STATE_BYTES {
                return Err(ApiError::new(ErrorCode::TooLarge, "its state is over 4 GiB: check the file"));
            }
            push(&piece);
            tokio::task::yield_now().await;
        }
    }

    /// False for a backup that is the snapshot alone, of which this reader checks nothing.
    pub fn has_blobs(&self) -> bool {
        self.has_records
    }

    /// Says whether the next record told of a missing blob.
    async fn note_missing(&mut self) -> Result<bool, ApiError> {
        let Some(why) = self.record(Tag::Missing).await? else { return Ok(false) };
        if self.contents.missing_blobs.len() < MAX_LISTED {
            self.contents.missing_blobs.push(line(&why)?);
        }
        Ok(true)
    }

    /// Passes over the rest of the present blob. None after the last.
    pub(super) async fn next_blob(&mut self) -> Result<Option<BlobHead>, ApiError> {
        if !self.has_records {
            return Ok(None);
        }
        self.skip_blob().await?;
        while self.note_missing().await? {}
        let Some(record) = self.record(Tag::Blob).await? else { return Ok(None) };
        let (checksum, head) = record.split_at_checked(CHECKSUM_BYTES).ok_or_else(damaged)?;
        if Sha256::digest(head)[..] != *checksum {
            return Err(damaged());
        }
        let head: BlobHead = Encoding::MessagePack.decode(head)?;
        let is_counted =
            std::mem::replace(&mut self.last_part, head.part) != head.part || head.part.is_none();
        self.blob = Some(OpenBlob { bytes: head.bytes, left: head.bytes, is_counted });
        Ok(Some(head))
    }

    /// The present blob's next bytes. None at its end, and where the server could read no more of it.
    pub(super) async fn next_chunk(&mut self) -> Result<Option<Bytes>, ApiError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let Some(left) = self.blob.as_ref().map(|blob| blob.left).filter(|&left| left > 0) else {
            return Ok(None);
        };
        let chunk = match self.record(Tag::Data).await {
            Ok(Some(chunk)) if chunk.len() as u64 > left => Err(damaged()),
            chunk => chunk,
        };
        match (&chunk, &mut self.blob) {
            (Ok(Some(chunk)), Some(blob)) => blob.left -= chunk.len() as u64,
            (Err(failure), _) => self.failure = Some(failure.clone()),
            _ => {}
        }
        chunk
    }

    /// Reads to the end of the present blob, and says whether the file has all of it.
    pub(super) async fn skip_blob(&mut self) -> Result<bool, ApiError> {
        while self.next_chunk().await?.is_some() {}
        let Some(OpenBlob { bytes, left, is_counted }) = self.blob.take() else { return Ok(false) };
        if left == 0 {
            self.contents.blobs += u64::from(is_counted);
            self.contents.blob_bytes += bytes;
        } else if !self.note_missing().await? {
            return Err(damaged());
        }
        Ok(left == 0)
    }

    /// Reads the rest, and checks the whole file.
    pub async fn finish(mut self) -> Result<BackupContents, ApiError> {
        if self.has_records {
            while self.next_blob().await?.is_some() {}
            self.record(Tag::End).await?.ok_or_else(damaged)?;
            let checksum = self.sum.clone().finalize();
            if self.take(CHECKSUM_BYTES).await?[..] != checksum[..] || self.fill(1).await? {
                return Err(damaged());
            }
        }
        Ok(BackupContents { sha256: self.sum.finalize().into(), ..self.contents })
    }
}

fn line(payload: &[u8]) -> Result<String, ApiError> {
    text::decode(payload).map(|text| text.into_owned()).map_err(|_| damaged())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    fn head(content: &[u8]) -> BlobHead {
        BlobHead {
            digest: Digest::of(&[content]),
            bytes: content.len() as u64,
            tenant: "acme".parse().ok(),
            part: None,
        }
    }

    /// A blob that broke off, one that was never found, and a whole one.
    fn file() -> Vec<u8> {
        let mut encoder = Encoder::new();
        [
            encoder.record(Tag::State, b"sta"),
            encoder.record(Tag::State, b"te"),
            encoder.blob(&head(b"broken")),
            encoder.record(Tag::Data, b"br"),
            encoder.record(Tag::Missing, b"first"),
            encoder.record(Tag::Missing, b"second"),
            encoder.blob(&head(b"whole")),
            encoder.record(Tag::Data, b"who"),
            encoder.record(Tag::Data, b"le"),
            encoder.end(),
        ]
        .concat()
    }

    fn reader(file: &[u8]) -> BackupReader<impl Stream<Item = Result<Bytes, Infallible>> + Unpin> {
        BackupReader::new(futures::stream::iter(
            file.chunks(7).map(|chunk| Ok(Bytes::copy_from_slice(chunk))),
        ))
    }

    /// As a snapshot's decoder would, it refuses any other state.
    async fn check(file: &[u8]) -> Result<BackupContents, ApiError> {
        let mut reader = reader(file);
        let mut state = Vec::new();
        reader.read_state(|piece| state.extend_from_slice(piece)).await?;
        if state == b"state" { reader.finish().await } else { Err(damaged()) }
    }

    #[tokio::test]
    async fn whole_blobs_read_back_and_the_others_are_named() {
        let file = file();
        let mut reader = reader(&file);
        reader.read_state(|_| {}).await.unwrap();
        assert_eq!(reader.next_blob().await.unwrap(), Some(head(b"broken")));
        assert!(!reader.skip_blob().await.unwrap());
        assert_eq!(reader.next_blob().await.unwrap(), Some(head(b"whole")));
        assert_eq!(reader.next_chunk().await.unwrap().unwrap(), "who");
        assert_eq!(reader.next_chunk().await.unwrap().unwrap(), "le");
        let contents = reader.finish().await.unwrap();
        assert_eq!((contents.blobs, contents.blob_bytes), (1, 5));
        assert_eq!(contents.missing_blobs, ["first", "second"]);
        assert_eq!(Digest::from(contents.sha256), Digest::of(&[&file]));
    }

    #[tokio::test]
    async fn any_cut_flipped_or_added_byte_is_caught() {
        let file = file();
        assert!(check(&file).await.is_ok());
        for position in 0..file.len() {
            let mut flipped = file.clone();
            flipped[position] ^= 1;
            assert!(
                check(&flipped).await.is_err() && check(&file[..position]).await.is_err(),
                "byte {position}"
            );
        }
        assert!(check(&[&file[..], b"\n"].concat()).await.is_err());
    }

    #[tokio::test]
    async fn a_file_that_the_server_gave_up_on_says_why() {
        let mut encoder = Encoder::new();
        let file =
            [encoder.record(Tag::State, b"state"), encoder.record(Tag::Failed, b"S3 is down")].concat();
        assert!(check(&file).await.unwrap_err().message.ends_with("S3 is down"));
    }
}
