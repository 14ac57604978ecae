//! How much memory a sandbox holds: that of its processes, its files, which are in memory too, and its pipes and sockets.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::fs::fstatvfs;

use super::buffers;
use super::table::{self, GUEST, Process};

/// About what the kernel keeps for a file.
const INODE_BYTES: u64 = 1024;
const STAT_BLOCK_BYTES: u64 = 512;
/// Pipes, sockets and files in memory that have no name are found among descriptors, which takes longer than the rest.
const UNNAMED_INTERVAL: Duration = Duration::from_millis(200);
const UNNAMED_PREFIX: &str = "/memfd:";
/// How `smaps` names anonymous memory that is shared.
const SHARED_PREFIX: &str = "/dev/zero";
/// Until it runs its program, a child of `vfork` shows its parent's memory as its own.
const VFORK_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Meter {
    pub limit_bytes: u64,
    file_systems: [File; 2],
    /// Whether this process is in the sandbox's IPC and network namespaces.
    is_inside: bool,
    /// By inode.
    unnamed: HashMap<u64, Unnamed>,
    /// Likewise. Pipes and sockets take their inodes from one counter.
    buffers: HashMap<u64, Unnamed>,
    next_search: Instant,
    first_seen: HashMap<u32, Instant>,
}

struct Unnamed {
    bytes: u64,
    holder: u32,
}

pub(super) struct Measured {
    pub bytes: u64,
    /// The process to kill, if the sandbox is over its limit and has any but its guest.
    pub largest: Option<u32>,
}

impl Meter {
    pub fn new(limit_bytes: u64, file_systems: [File; 2], is_inside: bool) -> Self {
        Self {
            limit_bytes,
            file_systems,
            is_inside,
            unnamed: HashMap::new(),
            buffers: HashMap::new(),
            next_search: Instant::now(),
            first_seen: HashMap::new(),
        }
    }

    /// A quick sum counts shared pages once for each process. Only one that is over the limit is made exact.
    pub fn measure(&mut self, processes: &[Process]) -> Measured {
        let now = Instant::now();
        let since = |pid| self.first_seen.get(&pid).copied().unwrap_or(now);
        self.first_seen = processes.iter().map(|process| (process.pid, since(process.pid))).collect();
        if now >= self.next_search {
            self.search_for_unnamed(processes);
        }
        let bytes = self.file_bytes() + processes.iter().map(rough_bytes).sum::<u64>();
        if bytes <= self.limit_bytes {
            return Measured { bytes, largest: None };
        }
        self.search_for_unnamed(processes);
        let counted = processes.iter().filter(|process| process.mapped_bytes > 0);
        let counted = counted.filter(|process| !self.may_be_vfork(process, processes));
        let sizes: Vec<_> = counted.map(|process| (process.pid, self.exact_bytes(process))).collect();
        let commands = sizes.iter().filter(|(pid, _)| *pid != GUEST);
        Measured {
            bytes: self.file_bytes() + sizes.iter().map(|(_, bytes)| bytes).sum::<u64>(),
            largest: commands
                .max_by_key(|(pid, bytes)| bytes + self.unnamed_bytes_of(*pid))
                .map(|(pid, _)| *pid),
        }
    }

    fn file_bytes(&self) -> u64 {
        let used = self.file_systems.iter().flat_map(fstatvfs).map(|files| {
            (files.f_blocks - files.f_bfree) * files.f_frsize + (files.f_files - files.f_ffree) * INODE_BYTES
        });
        let system_v = if self.is_inside { system_v_bytes(&table::read("sysvipc/shm")) } else { 0 };
        used.chain(self.all_unnamed().map(|file| file.bytes)).sum::<u64>() + system_v
    }

    fn search_for_unnamed(&mut self, processes: &[Process]) {
        self.unnamed.clear();
        self.buffers.clear();
        let mut socket_holders = HashMap::new();
        for process in processes.iter().filter(|process| process.pid != GUEST) {
            let holder = process.pid;
            for descriptor in fs::read_dir(process.folder.join("fd")).into_iter().flatten().flatten() {
                let path = descriptor.path();
                let name = fs::read_link(&path).unwrap_or_default();
                let name = name.to_string_lossy();
                if let Some(inode) = inode_in(&name, "socket") {
                    socket_holders.insert(inode, holder);
                } else if let Some(inode) = inode_in(&name, "pipe") {
                    self.buffers.entry(inode).or_insert_with(|| Unnamed {
                        bytes: buffers::in_pipe(&path, inode).unwrap_or(0),
                        holder,
                    });
                } else if name.starts_with(UNNAMED_PREFIX)
                    && let Ok(file) = fs::metadata(&path)
                {
                    let bytes = file.blocks() * STAT_BLOCK_BYTES;
                    self.unnamed.entry(file.ino()).or_insert(Unnamed { bytes, holder });
                }
            }
        }
        if self.is_inside && !socket_holders.is_empty() {
            // To kill a command would not free a socket that none of them holds.
            self.buffers.extend(buffers::in_sockets().into_iter().filter_map(|(inode, bytes)| {
                Some((inode, Unnamed { bytes, holder: *socket_holders.get(&inode)? }))
            }));
        }
        self.next_search = Instant::now() + UNNAMED_INTERVAL;
    }

    fn all_unnamed(&self) -> impl Iterator<Item = &Unnamed> {
        self.unnamed.values().chain(self.buffers.values())
    }

    fn unnamed_bytes_of(&self, pid: u32) -> u64 {
        self.all_unnamed().filter(|file| file.holder == pid).map(|file| file.bytes).sum()
    }

    fn may_be_vfork(&self, child: &Process, processes: &[Process]) -> bool {
        let is_twin = |parent: &Process| {
            parent.pid == child.parent
                && parent.mapped_bytes == child.mapped_bytes
                && parent.page_table_bytes == child.page_table_bytes
        };
        self.first_seen.get(&child.pid).is_some_and(|since| since.elapsed() < VFORK_TIMEOUT)
            && processes.iter().any(is_twin)
    }

    /// A page that several processes share counts for each in part.
    fn exact_bytes(&self, process: &Process) -> u64 {
        let sums = table::read(process.folder.join("smaps_rollup"));
        if sums.is_empty() && process.folder.join("exe").read_link().is_ok() {
            return rough_bytes(process);
        }
        let shared = match process.pid != GUEST && process.shared_bytes > 0 {
            true => shared_bytes(&table::read(process.folder.join("smaps")), &self.unnamed),
            false => 0,
        };
        table::bytes(&sums, "Pss_Anon:") + table::bytes(&sums, "SwapPss:") + process.page_table_bytes + shared
    }
}

/// From a descriptor's link, such as `pipe:[1234]`.
fn inode_in(name: &str, kind: &str) -> Option<u64> {
    name.strip_prefix(kind)?.strip_prefix(":[")?.strip_suffix(']')?.parse().ok()
}

/// The guest's program is a file in memory that all sandboxes share.
fn rough_bytes(process: &Process) -> u64 {
    let shared = if process.pid == GUEST { 0 } else { process.shared_bytes };
    process.anonymous_bytes + process.page_table_bytes + shared
}

/// Of the mappings in `smaps` whose memory is in no file that is `counted` already.
fn shared_bytes(smaps: &str, counted: &HashMap<u64, Unnamed>) -> u64 {
    let (mut bytes, mut counts) = (0, false);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("Pss:") if counts => bytes += table::bytes(line, "Pss:"),
            Some(first) if !first.ends_with(':') => {
                let inode = words.nth(3).and_then(|inode| inode.parse().ok()).unwrap_or(0);
                let name = words.next().unwrap_or_default();
                counts = name == SHARED_PREFIX
                    || (name.starts_with(UNNAMED_PREFIX) && !counted.contains_key(&inode));
            }
            _ => {}
        }
    }
    bytes
}

/// The last two columns are what each segment has in memory and in swap.
fn system_v_bytes(segments: &str) -> u64 {
    let amounts = segments.lines().flat_map(|line| line.split_whitespace().rev().take(2));
    amounts.filter_map(|bytes| bytes.parse::<u64>().ok()).sum()
}
