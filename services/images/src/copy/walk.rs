//! Reads a tar, and refuses every entry that could lead out of the folder that it is unpacked in.

use std::cell::Cell;
use std::collections::HashSet;
use std::hash::BuildHasher;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::excerpt;
use tar::{Archive, Entry, EntryType};

use crate::compression::decompress;
use crate::limits::MAX_ENTRIES;
use crate::unpack::{Bounded, MAX_HEADER_BYTES};

const MAX_UNPACKED_BYTES: u64 = 32 << 30;
const MAX_PATH_BYTES: usize = 3072;
const UNREADABLE: &str = "it is not a whole tar file, plain, gzip or zstd";

pub(super) struct Item {
    /// From the tar's root, which is itself the empty path.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u64, u64),
    pub modified: u64,
    /// 0 for all but a file.
    pub size: u64,
}

pub(super) enum Kind {
    Folder,
    File,
    Symlink(PathBuf),
    /// To an earlier item.
    HardLink(PathBuf),
}

/// The paths that are no folders. Any of them may be a link, so nothing may lie beneath one. Hashes take little memory.
#[derive(Default)]
pub(super) struct Leaves(HashSet<u64>);

impl Leaves {
    pub fn hash(&self, path: &Path) -> u64 {
        self.0.hasher().hash_one(path)
    }

    fn has(&self, path: &Path) -> bool {
        self.0.contains(&self.hash(path))
    }

    pub fn add(&mut self, path: &Path, kind: &Kind) -> anyhow::Result<()> {
        let is_folder = matches!(kind, Kind::Folder);
        let mut folders = path.ancestors().skip(usize::from(!is_folder));
        ensure!(!folders.any(|folder| self.has(folder)), "it lies beneath a link or a file");
        if !is_folder {
            self.0.insert(self.hash(path));
        }
        Ok(())
    }
}

fn inside(name: &Path) -> anyhow::Result<PathBuf> {
    ensure!(name.as_os_str().len() <= MAX_PATH_BYTES, "its name is over {MAX_PATH_BYTES} bytes");
    let keep = |part| match part {
        Component::Normal(_) => Some(Ok(part)),
        Component::CurDir => None,
        _ => Some(Err(anyhow!("it leads out of its folder: use relative names, with no `..`"))),
    };
    name.components().filter_map(keep).collect()
}

/// None for a device, a pipe and the like, which are left out.
fn item_of(entry: &Entry<impl Read>, leaves: &Leaves) -> anyhow::Result<Option<Item>> {
    let header = entry.header();
    let target = || anyhow::Ok(entry.link_name()?.context("it is a link to nothing")?.into_owned());
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Folder,
        // Old archives mark a folder only by a slash.
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File,
        EntryType::Symlink => Kind::Symlink(target()?),
        EntryType::Link => Kind::HardLink(inside(&target()?)?),
        _ => return Ok(None),
    };
    let path = inside(&entry.path()?)?;
    ensure!(path.file_name().is_some() || matches!(kind, Kind::Folder), "the root must be a folder");
    if let Kind::HardLink(target) = &kind {
        ensure!(leaves.has(target), "it is a hard link to no earlier file");
        // `tar` writes a file that it is given twice as a link to itself.
        if *target == path {
            return Ok(None);
        }
    }
    Ok(Some(Item {
        path,
        mode: header.mode()? & 0o7777,
        owner: (header.uid().unwrap_or(0), header.gid().unwrap_or(0)),
        modified: header.mtime().unwrap_or(0),
        size: if matches!(kind, Kind::File) { entry.size() } else { 0 },
        kind,
    }))
}

/// `visit` gets each item with its bytes.
pub(super) fn walk(
    tar: impl Read + Send,
    mut visit: impl FnMut(&Item, &mut dyn Read) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Bounded(decompress(tar).context(UNREADABLE)?, &allowance));
    let mut leaves = Leaves::default();
    let mut bytes = 0;
    for (count, entry) in (1u64..).zip(archive.entries()?) {
        // The library's message quotes the tar.
        let mut entry = entry.map_err(|error| anyhow!("{UNREADABLE}: {}", excerpt(&error.to_string())))?;
        let header_bytes = MAX_HEADER_BYTES - allowance.replace(u64::MAX);
        bytes = entry.size().saturating_add(bytes + header_bytes);
        ensure!(
            count <= MAX_ENTRIES && bytes <= MAX_UNPACKED_BYTES,
            "it has over {MAX_ENTRIES} entries or 32 GiB: copy less at a time"
        );
        let mut add = || -> anyhow::Result<()> {
            let item = item_of(&entry, &leaves)?;
            let size = entry.size();
            let mut content = entry.by_ref().take(size);
            if let Some(item) = item {
                leaves.add(&item.path, &item.kind)?;
                visit(&item, &mut content.by_ref().take(item.size))?;
            }
            io::copy(&mut content, &mut io::sink()).context(UNREADABLE)?;
            ensure!(content.limit() == 0, "the tar ends in the middle of it");
            Ok(())
        };
        let added = add();
        added.with_context(|| format!("entry {}", excerpt(&String::from_utf8_lossy(&entry.path_bytes()))))?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // Only at its end does a compressed tar show whether it is sound.
    io::copy(&mut archive.into_inner().0.take(MAX_UNPACKED_BYTES), &mut io::sink()).context(UNREADABLE)?;
    Ok(())
}
