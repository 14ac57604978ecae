//! What `/proc` says of the sandbox's processes.

use std::collections::BTreeSet;
use std::fs;

pub(super) fn pids() -> BTreeSet<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub(super) fn is_stopped(pid: &i32) -> bool {
    field(*pid, 0).is_some_and(|state| state == "T")
}

/// Whether any process but the guest runs, or waits for something other than a `SIGCONT`.
pub(crate) fn is_any_awake() -> bool {
    others().any(|pid| field(pid, 0).is_some_and(|state| state == "R" || state == "S"))
}

/// The user and system time of every process but the guest.
pub(crate) fn cpu_ticks() -> u64 {
    let fields = others().flat_map(|pid| [11, 12].map(|position| field(pid, position)));
    fields.filter_map(|ticks| ticks?.parse::<u64>().ok()).sum()
}

fn others() -> impl Iterator<Item = i32> {
    pids().into_iter().filter(|&pid| pid != 1)
}

pub(super) fn session_of(pid: i32) -> Option<u32> {
    field(pid, 3)?.parse().ok()
}

/// Counted from the end of the name, which is in brackets and may hold any byte.
fn field(pid: i32, position: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    rest.split_whitespace().nth(position).map(str::to_owned)
}
