//! Refuses a dump that would outgrow the disk, or whose restore would outgrow the sandbox.
//!
//! A page that processes have shared since a fork counts once against the sandbox's limit. CRIU writes it once for each
//! process. Its restore shares the page again only between a parent and a child that have the same program and the very
//! same mapping (`prepare_cow_vmas` in its mem.c).

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::anyhow;
use rustix::param::page_size;

use crate::procfs;
use crate::runtime::SaveError;
use crate::runtimes::process::pagemap::{Process, Search, pid_namespace_of};
use crate::runtimes::process::{Dump, check_room};

/// A dump may come to so many times the sandbox's limit.
const MAX_GROWTH: u64 = 8;

/// Its parent, if that runs the same program.
fn forked_from(process: &Process, pid_namespace: &Path) -> Option<Process> {
    let program =
        |process: &Process| fs::metadata(process.path("exe")).ok().map(|file| (file.dev(), file.ino()));
    let parent =
        Process::open(procfs::number(&procfs::read(process.path("status")), "PPid:")?, pid_namespace)?;
    (program(&parent)? == program(process)?).then_some(parent)
}

/// What a restore would have to copy of the pages that are shared now.
fn unshared_bytes(processes: impl Iterator<Item = Process>, pid_namespace: &Path) -> u64 {
    let mut search = Search::default();
    let mut search_of_parents = Search::default();
    let mut frames = HashSet::new();
    let mut copies = 0;
    for process in processes {
        let parent = forked_from(&process, pid_namespace);
        let of_parent = parent.iter().flat_map(|parent| parent.mappings(&mut search_of_parents, |_| true));
        let of_parent: HashSet<_> = of_parent.map(|mapping| mapping.pages).collect();
        // One that a process has many times is the kernel's page of zeros, which is not dumped.
        let mut own_frames = HashSet::new();
        for mapping in process.mappings(&mut search, |_| true) {
            let parent = parent.as_ref().filter(|_| of_parent.contains(&mapping.pages));
            for piece in mapping.pieces() {
                let inherited = parent.map(|parent| parent.entries(piece.clone())).unwrap_or_default();
                for (index, entry) in process.entries(piece).into_iter().enumerate() {
                    if let Some(frame) = entry.copy_on_write_frame()
                        && inherited.get(index).and_then(|entry| entry.frame()) != Some(frame)
                        && (frame == 0 || own_frames.insert(frame))
                        && !frames.insert(frame)
                    {
                        copies += 1;
                    }
                }
            }
        }
    }
    copies * page_size() as u64
}

pub(super) fn check(dump: &Dump) -> Result<(), SaveError> {
    let namespace = pid_namespace_of(dump.pid)?;
    let processes = || dump.cgroup.members().into_iter().filter_map(|pid| Process::open(pid, &namespace));
    let kib = |process: Process| {
        let status = procfs::read(process.path("status"));
        ["RssAnon:", "VmSwap:"].into_iter().filter_map(move |field| procfs::number::<u64>(&status, field))
    };
    let dumped = processes().flat_map(kib).sum::<u64>() << 10;
    let limit = dump.spec.memory_bytes();
    let too_much = |bytes: u64, when: &str| {
        SaveError::Memory(anyhow!(
            "its forked processes share memory that would take {} MiB {when}, and it has {}: end some, or claim more",
            bytes >> 20,
            limit >> 20
        ))
    };
    if dumped > MAX_GROWTH * limit {
        return Err(too_much(dumped, "in a dump"));
    }
    let memory = dump.cgroup.memory();
    let used = memory.used();
    if used + dumped > limit {
        let unshared = unshared_bytes(processes(), &namespace);
        if unshared > 0 && used + unshared > limit {
            return Err(too_much(used + unshared, "after a restore"));
        }
    }
    Ok(check_room(dumped + memory.shared, dump.room_bytes)?)
}
