//! Makes a folder from its layout and its chunks.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use sandfleet_events::{ChunkId, Saved};

use crate::error::FormatError;
use crate::manifest::{Chunk, Entry, Extent, Layout};

pub struct Unpacker {
    entries: Vec<Entry>,
    keeps: Saved,
    needed: Vec<Needed>,
}

/// A chunk, and where its bytes go.
struct Needed {
    chunk: Chunk,
    extents: Vec<Extent>,
}

fn is_kept(entry: &Entry, keeps: Saved) -> bool {
    keeps == Saved::Memory || !entry.is_memory()
}

impl Unpacker {
    pub fn new(layout: Layout, keeps: Saved) -> Self {
        let Layout { chunks, entries, extents, .. } = layout;
        let mut needed: Vec<_> =
            chunks.into_iter().map(|chunk| Needed { chunk, extents: Vec::new() }).collect();
        for extent in extents.into_iter().filter(|extent| is_kept(&entries[extent.entry as usize], keeps)) {
            needed[extent.source.chunk as usize].extents.push(extent);
        }
        needed.retain(|needed| !needed.extents.is_empty());
        Self { entries, keeps, needed }
    }

    /// What will be written. The zeros are left as holes.
    pub fn bytes(&self) -> u64 {
        self.needed
            .iter()
            .flat_map(|needed| &needed.extents)
            .map(|extent| u64::from(extent.source.bytes))
            .sum()
    }

    pub fn chunks(&self) -> impl Iterator<Item = ChunkId> {
        self.needed.iter().map(|needed| needed.chunk.id)
    }

    /// Call this first, with an empty folder. Only files and folders are made, so no path can lead out of it.
    pub fn create(&self, root: &Path) -> io::Result<()> {
        for Entry { path, length } in self.entries.iter().filter(|entry| is_kept(entry, self.keeps)) {
            match *length {
                Some(length) => File::create_new(root.join(path))?.set_len(length)?,
                None => fs::create_dir(root.join(path))?,
            }
        }
        Ok(())
    }

    /// `plain` is the opened chunk that has the place `number` among [`Self::chunks`]. Any order will do.
    pub fn write(&self, root: &Path, number: usize, plain: &[u8]) -> io::Result<()> {
        let Needed { chunk, extents } = &self.needed[number];
        if plain.len() != chunk.plain_bytes as usize {
            return Err(io::Error::other(FormatError::Manifest("has the wrong size for a chunk")));
        }
        for extents in extents.chunk_by(|a, b| a.entry == b.entry) {
            let path = root.join(&self.entries[extents[0].entry as usize].path);
            let file = OpenOptions::new().write(true).open(path)?;
            for Extent { offset, source, .. } in extents {
                file.write_all_at(&plain[source.start as usize..][..source.bytes as usize], *offset)?;
            }
        }
        Ok(())
    }
}
