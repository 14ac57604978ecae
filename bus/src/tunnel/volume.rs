//! What a server and an agent say about the files of a volume, on a tunnel for each call.
//!
//! Both send frames, each with its length in four bytes. An answer is a frame with a `Result` in JSON.

use std::io;

use sandfleet_events::{ApiError, Encoding, EntryAttributes, TenantId, VolumeEntry, VolumePin};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const MAX_VOLUME_FRAME_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeCall {
    pub tenant: TenantId,
    pub volume: VolumePin,
    /// As the caller wrote it.
    pub path: String,
    pub action: VolumeAction,
}

/// An agent that cannot reach the shared file system answers `unavailable`, and has then done nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeAction {
    /// Gives the entry.
    Stat,
    /// Gives the entry, and then its bytes with no frames.
    Read,
    /// Gives nothing, takes frames of content up to an empty one, and gives the entry.
    Write { attributes: EntryAttributes, overwrites: bool, bytes: Option<u64> },
    /// Gives a [`VolumeListing`].
    List { depth: u32, after: Option<String>, most: usize },
    /// Gives the entry. With `parents`, the folder may exist, and those above it need not.
    MakeFolder { attributes: EntryAttributes, parents: bool },
    /// Gives the entry.
    Change { attributes: EntryAttributes },
    /// Gives nothing. A folder goes with all that is in it.
    Delete,
    /// Gives the bytes in use.
    Measure,
    /// Gives nothing, once the whole volume is gone.
    Remove,
}

impl VolumeAction {
    /// Whether it can be sent to another agent if the first may have had it.
    pub fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Delete | Self::MakeFolder { parents: false, .. })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct VolumeListing {
    /// By name, with each folder before what is in it.
    pub entries: Vec<VolumeEntry>,
    pub has_more: bool,
}

pub async fn write_volume_frame(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_u32(bytes.len().try_into().map_err(io::Error::other)?).await?;
    stream.write_all(bytes).await
}

pub async fn read_volume_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await? as usize;
    if length > MAX_VOLUME_FRAME_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame is too long"));
    }
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub async fn write_volume_answer(
    stream: &mut (impl AsyncWrite + Unpin),
    answer: Result<impl Serialize + Send, ApiError>,
) -> io::Result<()> {
    let json = Encoding::Json.encode(&answer);
    write_volume_frame(stream, &json).await
}

pub async fn read_volume_answer<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Result<T, ApiError>> {
    Encoding::Json.decode(&read_volume_frame(stream).await?).map_err(io::Error::other)
}
