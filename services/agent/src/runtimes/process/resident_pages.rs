//! Reads the pages that running processes have in memory, without stopping them or faulting any in.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rustix::param::page_size;

use super::pagemap::{Mapping, Process, Search};

/// Their bytes stay in a core's cache.
const PAGES_AT_ONCE: usize = 64;

/// Writes each physical page of the mappings whose names are wanted, up to `max_bytes`. It passes over what cannot be
/// read, so only a write can fail.
pub(super) fn copy(
    processes: impl Iterator<Item = Process>,
    is_wanted: fn(&str) -> bool,
    max_bytes: u64,
    mut out: impl Write,
) -> io::Result<()> {
    let mut search = Search::default();
    let mut frames = HashSet::new();
    let mut pages_left = max_bytes as usize / page_size();
    let mut bytes = Vec::new();
    for process in processes {
        let Ok(memory) = File::open(process.path("mem")) else { continue };
        for piece in process.mappings(&mut search, is_wanted).iter().flat_map(Mapping::pieces) {
            let pages = piece.clone().zip(process.entries(piece));
            let new = pages
                .filter(|(_, entry)| entry.frame().is_some_and(|frame| frame == 0 || frames.insert(frame)));
            let new: Vec<u64> = new.map(|(page, _)| page).take(pages_left).collect();
            pages_left -= new.len();
            for run in new.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(PAGES_AT_ONCE)) {
                bytes.resize(run.len() * page_size(), 0);
                if memory.read_exact_at(&mut bytes, run[0] * page_size() as u64).is_ok() {
                    out.write_all(&bytes)?;
                }
            }
        }
    }
    out.flush()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::super::pagemap::pid_namespace_of;
    use super::*;

    #[test]
    fn a_process_gives_its_pages_within_the_limit_and_only_in_the_namespace_asked_for() {
        let script = "export word=$(echo SECRET | tr A-Z a-z); echo; read never";
        let mut shell = Command::new("sh");
        let mut shell =
            shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(shell.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let pid = shell.id() as i32;
        let heap = |max_bytes| {
            let mut pages = Vec::new();
            let process = Process::open(pid, &pid_namespace_of(pid).unwrap());
            copy(process.into_iter(), |name| name == "[heap]", max_bytes, &mut pages).unwrap();
            pages
        };
        assert!(heap(u64::MAX).windows(11).any(|bytes| bytes == b"word=secret"));
        assert_eq!(heap(page_size() as u64 + 1).len(), page_size());
        assert!(Process::open(pid, "pid:[1]".as_ref()).is_none());
        shell.wait().unwrap();
    }
}
