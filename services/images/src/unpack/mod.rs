//! Unpacks layers into one folder, and never writes outside it.
//!
//! The kernel resolves each entry's parent as if the folder were the root (`tree`). The last name is then made or
//! removed in that parent, and never followed. Nobody else may write to the folder meanwhile.

mod attributes;
#[cfg(test)]
mod tests;
mod tree;

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use sandfleet_events::excerpt;
use tar::{Archive, Entry, EntryType};

use crate::compression::decompress;
use attributes::Attributes;
pub use tree::Limits;
use tree::{Budget, Folder, Tree};

/// For one entry's long names and attributes, which the library reads into memory.
pub(crate) const MAX_HEADER_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: usize = 64 << 10;
/// The least that a file system leaves out, so that no file takes more room than it had.
const HOLE_BYTES: usize = 4096;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";

/// Unpacking needs root, since it gives every file to the users of sandboxes.
pub struct Unpacker {
    tree: Tree,
    budget: Budget,
    written: Written,
}

/// What the layer under way has made, which its own whiteouts spare. Hashes of the paths take little memory.
#[derive(Default)]
struct Written(HashSet<u64>);

impl Written {
    fn hash(&self, path: &Path) -> u64 {
        self.0.hasher().hash_one(path)
    }
}

/// A reader that fails once it has given what it was allowed.
pub(crate) struct Bounded<'a, R>(pub R, pub &'a Cell<u64>);

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's header is over 1 MiB"))?);
        Ok(length)
    }
}

impl Unpacker {
    /// Makes `folder`, which must not exist.
    pub fn create(folder: &Path, limits: Limits) -> anyhow::Result<Self> {
        Ok(Self { tree: Tree::create(folder)?, budget: Budget::new(limits), written: Written::default() })
    }

    /// An OCI layer. Its whiteouts remove what earlier layers made.
    pub fn add_layer(&mut self, layer: impl Read + Send) -> anyhow::Result<()> {
        self.add(layer, false)
    }

    /// What [`crate::pack_upper`] wrote. Its whiteouts stay, for an overlay to read.
    pub fn add_snapshot(&mut self, layer: impl Read + Send) -> anyhow::Result<()> {
        self.add(layer, true)
    }

    /// About how much of the disk it has taken.
    pub fn bytes(&self) -> u64 {
        self.budget.bytes
    }

    fn add(&mut self, layer: impl Read + Send, is_snapshot: bool) -> anyhow::Result<()> {
        const UNREADABLE: &str = "the layer is not a whole tar file, plain, gzip or zstd";
        self.written.0.clear();
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut archive = Archive::new(Bounded(decompress(layer).context(UNREADABLE)?, &allowance));
        for entry in archive.entries()? {
            // The library's message quotes the layer.
            let mut entry =
                entry.map_err(|error| anyhow::anyhow!("{UNREADABLE}: {}", excerpt(&error.to_string())))?;
            self.budget.spend(entry.size())?;
            allowance.set(u64::MAX);
            let added = self.add_entry(&mut entry, is_snapshot);
            added.with_context(|| {
                format!("entry {}", excerpt(&String::from_utf8_lossy(&entry.path_bytes())))
            })?;
            io::copy(&mut entry, &mut io::sink()).context(UNREADABLE)?;
            allowance.set(MAX_HEADER_BYTES);
        }
        Ok(self.tree.leave()?)
    }

    fn add_entry(&mut self, entry: &mut Entry<impl Read>, is_snapshot: bool) -> anyhow::Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let path = inside(&entry.path_bytes())?;
        let attributes = Attributes::of(entry, is_snapshot)?;
        // Old archives mark a folder only by a slash.
        let is_folder = kind.is_dir() || (kind.is_file() && entry.path_bytes().ends_with(b"/"));
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            ensure!(is_folder, "the root must be a folder");
            self.tree.leave()?;
            return Ok(attributes.give_to(self.tree.root())?);
        };
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        // `tar` writes a file that it is given twice as a link to itself.
        if kind.is_hard_link() && inside(&target)? == path {
            return Ok(());
        }
        let linked = kind.is_hard_link().then(|| self.tree.find(&inside(&target)?)).transpose()?;
        let folder = self.tree.enter(parent, &mut self.budget)?;
        if !is_snapshot && let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            return match (name.as_bytes(), hidden) {
                (OPAQUE_WHITEOUT, _) => clear(&folder.path, &self.written, &mut self.budget),
                (_, b"" | b"." | b"..") => bail!("it is a whiteout that names no file"),
                _ => hide(&folder.path.join(OsStr::from_bytes(hidden)), &self.written, &mut self.budget),
            };
        }
        if is_folder {
            attributes.give_to(folder.make_folder(name)?)?;
        } else if let Some((home, first)) = linked {
            folder.remove(name)?;
            fs::linkat(home, first, &folder.fd, name, AtFlags::empty())
                .context("its target cannot be linked to")?;
        } else {
            folder.remove(name)?;
            if !make(folder, name, entry, &attributes, is_snapshot)? {
                return Ok(());
            }
        }
        self.written.0.insert(self.written.hash(&folder.path.join(name)));
        Ok(())
    }
}

/// False for what is left out.
fn make(
    folder: &Folder,
    name: &OsStr,
    entry: &mut Entry<impl Read>,
    attributes: &Attributes,
    is_snapshot: bool,
) -> anyhow::Result<bool> {
    let header = entry.header();
    let is_zero = |number: io::Result<Option<u32>>| matches!(number, Ok(Some(0)));
    let is_whiteout = is_snapshot && is_zero(header.device_major()) && is_zero(header.device_minor());
    match header.entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(fs::openat(&folder.fd, name, flags, Mode::RUSR | Mode::WUSR)?);
            ensure!(fill(&file, entry)? == entry.size(), "the layer ends in the middle of it");
            attributes.give_to(file)?;
        }
        EntryType::Symlink => {
            fs::symlinkat(&*entry.link_name_bytes().unwrap_or_default(), &folder.fd, name)?;
            attributes.give_to_link(&folder.fd, name)?;
        }
        EntryType::Fifo => {
            fs::mknodat(&folder.fd, name, FileType::Fifo, Mode::empty(), 0)?;
            let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            attributes.give_to(fs::openat(&folder.fd, name, flags, Mode::empty())?)?;
        }
        EntryType::Char if is_whiteout => {
            fs::mknodat(&folder.fd, name, FileType::CharacterDevice, Mode::empty(), 0)?
        }
        // A sandbox gets its devices from its driver.
        _ => return Ok(false),
    }
    Ok(true)
}

/// Blocks of zeros become holes. Gives the file's size.
fn fill(file: &File, content: &mut Entry<impl Read>) -> io::Result<u64> {
    static ZEROS: [u8; HOLE_BYTES] = [0; HOLE_BYTES];
    let is_hole = |page: &[u8]| *page == ZEROS[..page.len()];
    let mut block = Vec::with_capacity(content.size().min(BLOCK_BYTES as u64) as usize);
    let mut size = 0;
    let mut written = 0;
    while content.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block)? > 0 {
        let mut rest = &block[..];
        while !rest.is_empty() {
            let is_data = !is_hole(&rest[..rest.len().min(HOLE_BYTES)]);
            let length =
                rest.chunks(HOLE_BYTES).take_while(|page| is_hole(page) != is_data).map(<[u8]>::len).sum();
            let (run, later) = rest.split_at(length);
            if is_data {
                file.write_all_at(run, size)?;
                written = size + length as u64;
            }
            size += length as u64;
            rest = later;
        }
        block.clear();
    }
    if written < size {
        file.set_len(size)?;
    }
    Ok(size)
}

/// An entry's name, from the root.
fn inside(name: &[u8]) -> anyhow::Result<PathBuf> {
    let parts = Path::new(OsStr::from_bytes(name)).components();
    ensure!(!parts.clone().any(|part| part == Component::ParentDir), "it has `..` in a path");
    Ok(parts.filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// Removes what earlier layers left at `path`, which has no link before its last name.
fn hide(path: &Path, written: &Written, budget: &mut Budget) -> anyhow::Result<()> {
    let found = match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    if found.is_dir() {
        clear(path, written, budget)?;
    }
    if written.0.contains(&written.hash(path)) {
        return Ok(());
    }
    match if found.is_dir() { std::fs::remove_dir(path) } else { std::fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn clear(folder: &Path, written: &Written, budget: &mut Budget) -> anyhow::Result<()> {
    let paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.iter().try_for_each(|path| budget.visit().and_then(|()| hide(path, written, budget)))
}
