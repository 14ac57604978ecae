//! Reads and rewrites the files of a dump, each of which is a list of protobuf messages.

use std::path::Path;
use std::{fs, io};

use anyhow::Context;
use prost::Message;

/// It has every open file.
pub(super) const FILES: &str = "files.img";
/// Two magic numbers. Each entry after them has its length in four bytes.
const HEADER_BYTES: usize = 8;

/// An entry of [`FILES`], of the kinds that are rewritten. The fields' numbers are those of CRIU's `fdinfo.proto`,
/// `regfile.proto` and `tty.proto`.
#[derive(Message)]
pub(super) struct OpenFile {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(uint32, required, tag = "2")]
    pub id: u32,
    #[prost(message, optional, tag = "3")]
    pub regular: Option<RegularFile>,
    #[prost(message, optional, tag = "19")]
    pub terminal: Option<OpenTerminal>,
}

/// This has all the fields but those that CRIU checks.
#[derive(Message)]
pub(super) struct RegularFile {
    #[prost(uint32, required, tag = "1")]
    pub id: u32,
    #[prost(uint32, required, tag = "2")]
    pub flags: u32,
    #[prost(uint64, required, tag = "3")]
    pub position: u64,
    #[prost(bytes = "vec", required, tag = "5")]
    pub owner: Vec<u8>,
    #[prost(bytes = "vec", required, tag = "6")]
    pub path: Vec<u8>,
    #[prost(sint32, optional, tag = "7")]
    pub mount: Option<i32>,
    #[prost(bool, optional, tag = "9")]
    pub is_external: Option<bool>,
}

/// This has all the fields, since it is written again.
#[derive(Clone, Message)]
pub(super) struct OpenTerminal {
    #[prost(uint32, required, tag = "1")]
    pub id: u32,
    #[prost(uint32, required, tag = "2")]
    pub terminal: u32,
    #[prost(uint32, required, tag = "3")]
    pub flags: u32,
    #[prost(bytes = "vec", required, tag = "4")]
    pub owner: Vec<u8>,
    /// The entry that has its path.
    #[prost(uint32, optional, tag = "6")]
    pub path: Option<u32>,
}

/// CRIU writes no image that would have no entry.
pub(super) fn read<T: Message + Default>(images: &Path, name: &str) -> anyhow::Result<Vec<T>> {
    match fs::read(images.join(format!("{name}.img"))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        image => entries_in(&image?)?.into_iter().map(|entry| Ok(T::decode(entry)?)).collect(),
    }
}

pub(super) fn entries_in(image: &[u8]) -> anyhow::Result<Vec<&[u8]>> {
    const CUT_SHORT: &str = "an image of CRIU's is cut short";
    let (mut rest, mut entries) = (image.get(HEADER_BYTES..).context(CUT_SHORT)?, Vec::new());
    while let Some((length, after)) = rest.split_first_chunk() {
        let (entry, after) =
            after.split_at_checked(u32::from_ne_bytes(*length) as usize).context(CUT_SHORT)?;
        entries.push(entry);
        rest = after;
    }
    Ok(entries)
}

/// Puts `entries` in the place of those of `image`, which has been read whole.
pub(super) fn write(path: &Path, image: &[u8], entries: Vec<Vec<u8>>) -> anyhow::Result<()> {
    let mut rewritten = image[..HEADER_BYTES].to_vec();
    for entry in entries {
        rewritten.extend(u32::try_from(entry.len())?.to_ne_bytes());
        rewritten.extend(entry);
    }
    Ok(fs::write(path, rewritten)?)
}
