//! What a checkpoint consists of. Numbers are big-endian, and a list begins with its length in 4 bytes.
//!
//! The log names the [`Root`], which is one chunk. It names the chunks of two tables: the [`Layout`], which is all that
//! a restore needs, and the [`PageTable`], by which the next save finds what has not changed.
//!
//! Another worker wrote the manifest, so nothing in it is believed before it has been checked.

use bytes::{Buf, BufMut};
use sandfleet_events::{ChunkId, Digest, MAX_PARTS, PartId};

use crate::error::FormatError;

/// The folder that has the memory. A restore of files alone leaves it out.
pub const MEMORY_FOLDER: &str = "memory";
pub const MAX_METADATA_BYTES: usize = 4 << 20;
pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const CHUNK_PLAIN_BYTES: usize = 252 * PAGE_BYTES;
/// 128 GiB that are not zeros.
pub(crate) const MAX_PAGES: usize = 1 << 25;
pub(crate) const MAX_ENTRIES: usize = 65_536;
pub(crate) const MAX_PATH_BYTES: usize = 1024;
/// Enough for either table of the largest checkpoint.
const MAX_TABLE_CHUNKS: usize = 2048;

pub(crate) type Fingerprint = [u8; 16];

/// Its chunks are all in the checkpoint's own part.
#[derive(Debug, PartialEq)]
pub struct Root {
    pub layout: Vec<Digest>,
    pub pages: Vec<Digest>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// The caller's own.
    pub metadata: Vec<u8>,
    pub(crate) parts: Vec<PartSize>,
    pub(crate) chunks: Vec<Chunk>,
    /// A folder comes before what is in it.
    pub(crate) entries: Vec<Entry>,
    /// What no extent covers is zeros.
    pub(crate) extents: Vec<Extent>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PartSize {
    pub id: PartId,
    /// Of all the pages that the part's save stored.
    pub plain_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Chunk {
    pub id: ChunkId,
    pub plain_bytes: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub path: String,
    /// None for a folder.
    pub length: Option<u64>,
}

/// Some bytes of a chunk, after decryption.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slice {
    /// An index into [`Layout::chunks`].
    pub chunk: u32,
    pub start: u32,
    pub bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extent {
    /// An index into [`Layout::entries`].
    pub entry: u32,
    pub offset: u64,
    pub source: Slice,
}

/// Each distinct page of a checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PageTable(pub(crate) Vec<KnownPage>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct KnownPage {
    pub fingerprint: Fingerprint,
    pub source: Slice,
}

fn check(holds: bool, otherwise: &'static str) -> Result<(), FormatError> {
    holds.then_some(()).ok_or(FormatError::Manifest(otherwise))
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
    out.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(out, item));
}

/// The list grows as its items are read, so a false length allocates nothing.
fn get_list<T>(
    rest: &mut &[u8],
    most: usize,
    mut get: impl FnMut(&mut &[u8]) -> Result<T, FormatError>,
) -> Result<Vec<T>, FormatError> {
    let length = rest.try_get_u32()? as usize;
    check(length <= most, "has a list that is too long")?;
    (0..length).map(|_| get(rest)).collect()
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}

fn get_bytes(rest: &mut &[u8], most: usize) -> Result<Vec<u8>, FormatError> {
    let length = rest.try_get_u32()? as usize;
    check(length <= most, "has a value that is too long")?;
    Ok(rest.split_off(..length).ok_or(FormatError::Manifest("is cut short"))?.to_vec())
}

fn get_array<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], FormatError> {
    let mut array = [0; N];
    rest.try_copy_to_slice(&mut array)?;
    Ok(array)
}

fn put_name(out: &mut Vec<u8>, name: &Digest) {
    out.extend(<[u8; 32]>::from(*name));
}

fn get_name(rest: &mut &[u8]) -> Result<Digest, FormatError> {
    get_array::<32>(rest).map(Digest::from)
}

fn check_end(rest: &[u8]) -> Result<(), FormatError> {
    check(rest.is_empty(), "goes on past its end")
}

impl Root {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_list(&mut out, &self.layout, put_name);
        put_list(&mut out, &self.pages, put_name);
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, FormatError> {
        let layout = get_list(&mut bytes, MAX_TABLE_CHUNKS, get_name)?;
        let pages = get_list(&mut bytes, MAX_TABLE_CHUNKS, get_name)?;
        check_end(bytes).map(|()| Self { layout, pages })
    }
}

impl Entry {
    pub fn is_memory(&self) -> bool {
        self.path.split('/').next() == Some(MEMORY_FOLDER)
    }

    fn put(out: &mut Vec<u8>, entry: &Self) {
        put_bytes(out, entry.path.as_bytes());
        out.put_u8(entry.length.is_some().into());
        out.put_u64(entry.length.unwrap_or(0));
    }

    fn get(rest: &mut &[u8]) -> Result<Self, FormatError> {
        let path = String::from_utf8(get_bytes(rest, MAX_PATH_BYTES)?).unwrap_or_default();
        let stays_inside =
            path.split('/').all(|name| !matches!(name, "" | "." | "..") && !name.contains('\0'));
        check(stays_inside, "has a path that is not inside its folder")?;
        let is_file = rest.try_get_u8()? != 0;
        let length = rest.try_get_u64()?;
        Ok(Self { path, length: is_file.then_some(length) })
    }
}

impl Slice {
    fn put(self, out: &mut Vec<u8>) {
        out.put_u32(self.chunk);
        out.put_u32(self.start);
        out.put_u32(self.bytes);
    }

    fn get(rest: &mut &[u8], chunks: &[Chunk]) -> Result<Self, FormatError> {
        let slice =
            Self { chunk: rest.try_get_u32()?, start: rest.try_get_u32()?, bytes: rest.try_get_u32()? };
        let end = u64::from(slice.start) + u64::from(slice.bytes);
        let is_inside = chunks.get(slice.chunk as usize).is_some_and(|chunk| end <= chunk.plain_bytes.into());
        check(is_inside, "names bytes that no chunk has").map(|()| slice)
    }
}

impl Layout {
    pub fn chunks(&self) -> impl Iterator<Item = ChunkId> {
        self.chunks.iter().map(|chunk| chunk.id)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_bytes(&mut out, &self.metadata);
        put_list(&mut out, &self.parts, |out, part| {
            out.put_u64(part.id.plain().0);
            out.put_u64(part.plain_bytes);
        });
        put_list(&mut out, &self.chunks, |out, chunk| {
            out.put_u64(chunk.id.part.plain().0);
            put_name(out, &chunk.id.name);
            out.put_u32(chunk.plain_bytes);
        });
        put_list(&mut out, &self.entries, Entry::put);
        put_list(&mut out, &self.extents, |out, extent| {
            out.put_u32(extent.entry);
            out.put_u64(extent.offset);
            extent.source.put(out);
        });
        out
    }

    /// From the start of an encoded layout. It fails if that is too short to have all of the metadata.
    pub fn decode_metadata(mut start: &[u8]) -> Result<Vec<u8>, FormatError> {
        get_bytes(&mut start, MAX_METADATA_BYTES)
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self, FormatError> {
        let metadata = get_bytes(&mut bytes, MAX_METADATA_BYTES)?;
        let parts = get_list(&mut bytes, MAX_PARTS, |rest| {
            Ok(PartSize { id: PartId::new(rest.try_get_u64()?), plain_bytes: rest.try_get_u64()? })
        })?;
        let chunks = get_list(&mut bytes, MAX_PAGES, |rest| {
            let id = ChunkId { part: PartId::new(rest.try_get_u64()?), name: get_name(rest)? };
            check(parts.iter().any(|part| part.id == id.part), "has a chunk in none of its parts")?;
            let plain_bytes = rest.try_get_u32()?;
            check(plain_bytes as usize <= CHUNK_PLAIN_BYTES, "has a chunk that is too large")?;
            Ok(Chunk { id, plain_bytes })
        })?;
        let entries = get_list(&mut bytes, MAX_ENTRIES, Entry::get)?;
        let extents = get_list(&mut bytes, MAX_PAGES, |rest| {
            let entry = rest.try_get_u32()?;
            let offset = rest.try_get_u64()?;
            let source = Slice::get(rest, &chunks)?;
            let length = entries.get(entry as usize).and_then(|entry| entry.length);
            let end = offset.checked_add(source.bytes.into());
            check(end.is_some() && end <= length, "has bytes outside its files")?;
            Ok(Extent { entry, offset, source })
        })?;
        check_end(bytes).map(|()| Self { metadata, parts, chunks, entries, extents })
    }
}

impl PageTable {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_list(&mut out, &self.0, |out, page| {
            out.put_slice(&page.fingerprint);
            page.source.put(out);
        });
        out
    }

    pub fn decode(mut bytes: &[u8], layout: &Layout) -> Result<Self, FormatError> {
        let pages = get_list(&mut bytes, MAX_PAGES, |rest| {
            Ok(KnownPage { fingerprint: get_array(rest)?, source: Slice::get(rest, &layout.chunks)? })
        })?;
        check_end(bytes).map(|()| Self(pages))
    }
}
