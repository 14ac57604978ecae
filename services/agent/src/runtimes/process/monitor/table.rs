//! What a sandbox's `/proc` says of its processes. That is the monitor's working folder.

use std::fs::{self, File};
use std::path::PathBuf;

use rustix::process::{Signal, pidfd_send_signal};

use crate::procfs;
pub(super) use crate::procfs::{read, word};

pub(super) const GUEST: u32 = 1;
/// `/proc` counts so on every architecture that the agent runs on.
const MILLIS_PER_TICK: u64 = 10;

pub(super) struct Process {
    pub pid: u32,
    pub parent: u32,
    pub threads: u64,
    /// The folder of a thread which lives. The first may have ended before the others.
    pub folder: PathBuf,
    /// The process's own pages, and those that it shares since a fork.
    pub anonymous_bytes: u64,
    pub shared_bytes: u64,
    pub page_table_bytes: u64,
    pub mapped_bytes: u64,
}

pub(super) fn number(text: &str, key: &str) -> u64 {
    procfs::number(text, key).unwrap_or(0)
}

/// For an amount in KiB.
pub(super) fn bytes(text: &str, key: &str) -> u64 {
    number(text, key) << 10
}

fn numbers_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Lowest first, which is as a rule oldest first.
pub(super) fn pids() -> Vec<u32> {
    numbers_in(".")
}

pub(super) fn threads_of(pid: u32) -> impl Iterator<Item = PathBuf> {
    numbers_in(&format!("{pid}/task")).into_iter().map(move |thread| format!("{pid}/task/{thread}").into())
}

pub(super) fn processes() -> Vec<Process> {
    pids().into_iter().map(describe).collect()
}

fn describe(pid: u32) -> Process {
    let with_status = |folder: PathBuf| (read(folder.join("status")), folder);
    let has_memory = |(status, _): &(String, PathBuf)| word(status, "VmSize:").is_some();
    let first = with_status(pid.to_string().into());
    let (status, folder) = if has_memory(&first) {
        first
    } else {
        threads_of(pid).map(with_status).find(has_memory).unwrap_or(first)
    };
    Process {
        pid,
        parent: number(&status, "PPid:") as u32,
        threads: number(&status, "Threads:"),
        folder,
        anonymous_bytes: bytes(&status, "RssAnon:") + bytes(&status, "VmSwap:"),
        shared_bytes: bytes(&status, "RssShmem:"),
        page_table_bytes: bytes(&status, "VmPTE:"),
        mapped_bytes: bytes(&status, "VmSize:"),
    }
}

/// With the time of the children that it has reaped. The process's name is in brackets, and may hold any byte.
pub(super) fn cpu_millis(pid: u32) -> u64 {
    let stat = read(format!("{pid}/stat"));
    let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
    times.filter_map(|ticks| ticks.parse::<u64>().ok()).sum::<u64>() * MILLIS_PER_TICK
}

pub(super) fn is_running(pid: u32) -> bool {
    threads_of(pid)
        .any(|thread| word(&read(thread.join("status")), "State:").is_some_and(|state| state != "Z"))
}

/// The signal fails only if the process has gone.
pub(super) fn signal(pid: u32, signal: Signal) {
    let _ = File::open(pid.to_string()).map(|folder| pidfd_send_signal(folder, signal));
}
