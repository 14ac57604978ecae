//! What `/proc` tells of a process's pages. The kernel's Documentation/admin-guide/mm/pagemap.rst has the format.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::param::page_size;

const ENTRY_BYTES: usize = 8;
const ENTRIES_AT_ONCE: u64 = 4096;
/// Of address space, in all of a sandbox's processes. It bounds the work, since addresses cost a sandbox nothing.
const MAX_SEARCHED_BYTES: u64 = 256 << 30;
/// What each mapping counts for, beside its size.
const MAPPING_BYTES: u64 = 256 << 10;

/// One process, whoever gets its pid later.
pub(crate) struct Process {
    folder: File,
    pagemap: File,
}

/// A part of the address space that can be read.
pub(crate) struct Mapping {
    /// Addresses, divided by the size of a page.
    pub pages: Range<u64>,
    /// Empty for most anonymous memory.
    pub name: String,
}

/// Of one page.
#[derive(Clone, Copy)]
pub(crate) struct Entry(u64);

/// How much address space has been given out to be searched.
#[derive(Default)]
pub(crate) struct Search(u64);

impl Entry {
    /// The physical page, if there is one. It is 0 for all but the host's root.
    pub fn frame(self) -> Option<u64> {
        (self.0 & 1 << 63 != 0).then_some(self.0 & ((1 << 55) - 1))
    }

    /// The frame of a private page that is mapped more than once, as after a fork.
    pub fn copy_on_write_frame(self) -> Option<u64> {
        const EXCLUSIVE: u64 = 1 << 56;
        const FILE_OR_SHARED: u64 = 1 << 61;
        self.frame().filter(|_| self.0 & (EXCLUSIVE | FILE_OR_SHARED) == 0)
    }
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let page = |address| Some(u64::from_str_radix(address, 16).ok()? / page_size() as u64);
        let pages = page(start)?..page(end)?;
        let is_readable = fields.next()?.starts_with('r');
        is_readable.then(|| Self { pages, name: fields.nth(3).unwrap_or_default().trim().to_owned() })
    }

    /// Its pages, in pieces of a size for [`Process::entries`].
    pub fn pieces(&self) -> impl Iterator<Item = Range<u64>> {
        let piece = |first: u64| first..self.pages.end.min(first + ENTRIES_AT_ONCE);
        self.pages.clone().step_by(ENTRIES_AT_ONCE as usize).map(piece)
    }
}

impl Search {
    fn take(&mut self, bytes: u64) -> bool {
        let total = self.0.checked_add(bytes).filter(|&total| total <= MAX_SEARCHED_BYTES);
        total.inspect(|&total| self.0 = total).is_some()
    }
}

pub(crate) fn pid_namespace_of(pid: i32) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/pid"))
}

fn path_in(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

impl Process {
    /// None if it has ended, or is in another namespace.
    pub fn open(pid: i32, pid_namespace: &Path) -> Option<Self> {
        let folder = File::open(format!("/proc/{pid}")).ok()?;
        let pagemap = File::open(path_in(&folder, "pagemap")).ok()?;
        (fs::read_link(path_in(&folder, "ns/pid")).ok()? == pid_namespace).then_some(Self { folder, pagemap })
    }

    /// Of a file in its folder in `/proc`.
    pub fn path(&self, name: &str) -> PathBuf {
        path_in(&self.folder, name)
    }

    /// In the order of their addresses, and without those that `search` has no room for.
    pub fn mappings(&self, search: &mut Search, is_wanted: fn(&str) -> bool) -> Vec<Mapping> {
        let Ok(maps) = File::open(self.path("maps")) else { return Vec::new() };
        let mut mappings = Vec::new();
        for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
            if !search.take(MAPPING_BYTES) {
                break;
            }
            mappings.extend(Mapping::parse(&String::from_utf8_lossy(&line)).filter(
                |Mapping { pages, name }| {
                    is_wanted(name) && search.take((pages.end - pages.start) * page_size() as u64)
                },
            ));
        }
        mappings
    }

    /// None are left of a process that has ended.
    pub fn entries(&self, pages: Range<u64>) -> Vec<Entry> {
        let mut entries = vec![[0; ENTRY_BYTES]; (pages.end - pages.start) as usize];
        match self.pagemap.read_exact_at(entries.as_flattened_mut(), pages.start * ENTRY_BYTES as u64) {
            Ok(()) => entries.into_iter().map(|entry| Entry(u64::from_ne_bytes(entry))).collect(),
            Err(_) => Vec::new(),
        }
    }
}
