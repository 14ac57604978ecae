//! A folder that is to be saved, cut into pages.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::chunk::Keys;
use crate::manifest::{Entry, Fingerprint, MAX_ENTRIES, MAX_PATH_BYTES, PAGE_BYTES};

/// What one [`Folder::scan`] covers, roughly.
const SPAN_BYTES: u64 = 4 << 20;
/// So much is read at once, which stays in a core's cache.
const READ_BYTES: usize = 256 << 10;
const TAR_BLOCK_BYTES: u64 = 512;
static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

/// Nothing else may write to the folder from its listing on.
pub struct Folder {
    root: PathBuf,
    /// The memory comes last.
    pub(crate) entries: Vec<Entry>,
    spans: Vec<Span>,
}

/// Bytes of a file whose pages are counted from its start.
#[derive(Clone, Copy)]
struct Run {
    offset: u64,
    bytes: u64,
}

struct Span {
    entry: u32,
    runs: Vec<Run>,
    bytes: u64,
}

/// At most 4 KiB of a file, which are not all zeros.
#[derive(Clone, Copy)]
pub struct Page {
    pub(crate) entry: u32,
    pub(crate) offset: u64,
    pub(crate) bytes: u32,
    pub(crate) fingerprint: Fingerprint,
}

fn list_entries(root: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut unread = vec![String::new()];
    while let Some(prefix) = unread.pop() {
        for found in root.join(&prefix).read_dir()? {
            let found = found?;
            let refusal = |why: &str| io::Error::other(format!("{:?} {why}", found.path()));
            let path = found.file_name().to_str().map(|name| format!("{prefix}{name}"));
            let path = path.filter(|path| path.len() <= MAX_PATH_BYTES);
            let path = path.ok_or_else(|| refusal("has a name that is too long, or not UTF-8"))?;
            let metadata = found.metadata()?;
            if metadata.is_dir() {
                unread.push(format!("{path}/"));
            } else if !metadata.is_file() {
                return Err(refusal("is neither a file nor a folder"));
            }
            if entries.len() == MAX_ENTRIES {
                return Err(io::Error::other(format!("it has over {MAX_ENTRIES} files")));
            }
            entries.push(Entry { path, length: metadata.is_file().then_some(metadata.len()) });
        }
    }
    entries.sort_by(|a, b| a.is_memory().cmp(&b.is_memory()).then_with(|| a.path.cmp(&b.path)));
    Ok(entries)
}

/// All but the holes.
fn data_runs(file: &File, length: u64) -> io::Result<Vec<Run>> {
    let mut runs = Vec::new();
    let mut end = 0;
    while end < length {
        let data = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            found => found?,
        };
        let offset = data - data % PAGE_BYTES as u64;
        end = seek(file, SeekFrom::Hole(data))?.next_multiple_of(PAGE_BYTES as u64).min(length);
        runs.push(Run { offset, bytes: end.saturating_sub(offset) });
    }
    Ok(runs)
}

/// Of the entry that begins with `header`, with its padding.
fn tar_entry_bytes(header: &[u8; TAR_BLOCK_BYTES as usize]) -> Option<u64> {
    let size = str::from_utf8(&header[124..136]).ok().filter(|_| header[257..].starts_with(b"ustar"))?;
    let size = u64::from_str_radix(size.trim_matches(['\0', ' ']), 8).ok()?;
    Some(TAR_BLOCK_BYTES + size.next_multiple_of(TAR_BLOCK_BYTES))
}

/// One for each entry, so that its pages stay the same when an entry before it changes size. What follows a header
/// that is not understood is one run, which costs only space.
fn tar_runs(file: &File, length: u64) -> io::Result<Vec<Run>> {
    let mut runs = Vec::new();
    let mut offset = 0;
    let mut header = [0; TAR_BLOCK_BYTES as usize];
    while offset < length {
        let mut bytes = length - offset;
        if bytes >= TAR_BLOCK_BYTES {
            file.read_exact_at(&mut header, offset)?;
            bytes = tar_entry_bytes(&header).map_or(bytes, |entry| entry.min(bytes));
        }
        runs.push(Run { offset, bytes });
        offset += bytes;
    }
    Ok(runs)
}

impl Folder {
    /// A file whose name ends in `.tar` is cut at its entries.
    pub fn list(root: &Path) -> io::Result<Self> {
        let entries = list_entries(root)?;
        let mut spans: Vec<Span> = Vec::new();
        for (entry, Entry { path, length }) in (0..).zip(&entries) {
            let Some(length) = *length else { continue };
            let file = File::open(root.join(path))?;
            let runs =
                if path.ends_with(".tar") { tar_runs(&file, length) } else { data_runs(&file, length) };
            for whole in runs? {
                for start in (0..whole.bytes).step_by(READ_BYTES) {
                    let run = Run {
                        offset: whole.offset + start,
                        bytes: (whole.bytes - start).min(READ_BYTES as u64),
                    };
                    match spans.last_mut().filter(|span| span.entry == entry && span.bytes < SPAN_BYTES) {
                        Some(span) => {
                            span.runs.push(run);
                            span.bytes += run.bytes;
                        }
                        None => spans.push(Span { entry, runs: vec![run], bytes: run.bytes }),
                    }
                }
            }
        }
        Ok(Self { root: root.to_owned(), entries, spans })
    }

    pub fn spans(&self) -> usize {
        self.spans.len()
    }

    /// The pages of one of the [`Self::spans`].
    pub fn scan(&self, keys: &Keys, span: usize) -> io::Result<Vec<Page>> {
        let Span { entry, ref runs, .. } = self.spans[span];
        let file = File::open(self.path_of(entry))?;
        let mut buffer = vec![0; READ_BYTES];
        let mut pages = Vec::new();
        for run in runs {
            let read = &mut buffer[..run.bytes as usize];
            file.read_exact_at(read, run.offset)?;
            for (offset, page) in (run.offset..).step_by(PAGE_BYTES).zip(read.chunks_mut(PAGE_BYTES)) {
                if *page != ZEROS[..page.len()] {
                    pages.push(Page {
                        entry,
                        offset,
                        bytes: page.len() as u32,
                        fingerprint: keys.fingerprint(page),
                    });
                }
            }
        }
        Ok(pages)
    }

    pub(crate) fn path_of(&self, entry: u32) -> PathBuf {
        self.root.join(&self.entries[entry as usize].path)
    }

    /// A file with another name as well is someone else's too, and stays whole.
    pub(crate) fn truncate(&self, entry: u32, length: u64) -> io::Result<()> {
        let file = fs::OpenOptions::new().write(true).open(self.path_of(entry))?;
        if file.metadata()?.nlink() == 1 { file.set_len(length) } else { Ok(()) }
    }
}
