//! The sandboxes that this data folder has tried to start, and how they exited. After a restart, a repeated `start`
//! then runs no command twice, and an exit that the server never heard of is not lost.
//!
//! Nothing is synced, because a reboot raises the epoch, and a `start` of an earlier epoch runs nothing.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use sandfleet_events::agent::Report;

use crate::status::Attempt;

/// At least this many of the latest starts are remembered, or half as many restores.
const MOST_IN_A_FILE: u64 = 16_384;
const LINE_BYTES: u64 = 17;
const MAX_EXITS_BYTES: u64 = 1 << 20;

pub(super) struct Attempts {
    starts: RollingFile,
    exits: RollingFile,
}

impl Attempts {
    pub fn new(data: &Path) -> Self {
        Self {
            starts: RollingFile { path: data.join("attempts"), max_bytes: MOST_IN_A_FILE * LINE_BYTES },
            exits: RollingFile { path: data.join("exits"), max_bytes: MAX_EXITS_BYTES },
        }
    }

    pub fn note(&mut self, Attempt { uid, binding }: Attempt) -> io::Result<()> {
        self.starts.append(&if binding == 0 { uid.to_string() } else { format!("{uid} {binding}") })
    }

    pub fn read(&self) -> io::Result<Vec<Attempt>> {
        self.starts.read(|line| {
            let (uid, binding) = line.split_once(' ').unwrap_or((line, "0"));
            Some(Attempt { uid: uid.parse().ok()?, binding: binding.parse().ok()? })
        })
    }

    pub fn note_exit(&mut self, exit: &Report) -> io::Result<()> {
        self.exits.append(&serde_json::to_string(exit)?)
    }

    pub fn read_exits(&self) -> io::Result<Vec<Report>> {
        self.exits.read(|line| serde_json::from_str(line).ok())
    }
}

/// Lines in a file that, once full, takes the place of the one before it.
struct RollingFile {
    path: PathBuf,
    max_bytes: u64,
}

impl RollingFile {
    fn older(&self) -> PathBuf {
        self.path.with_extension("old")
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        if fs::metadata(&self.path).is_ok_and(|file| file.len() >= self.max_bytes) {
            fs::rename(&self.path, self.older())?;
        }
        // The line break goes first, so that a line which a full disk cut short spoils no other.
        File::options().append(true).create(true).open(&self.path)?.write_all(format!("\n{line}").as_bytes())
    }

    fn read<T>(&self, parse: fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
        let mut items = Vec::new();
        for path in [&self.older(), &self.path] {
            let bytes = match fs::read(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                read => read?,
            };
            items.extend(String::from_utf8_lossy(&bytes).lines().filter_map(parse));
        }
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::SandboxUid;

    use super::*;

    fn start(uid: u64) -> Attempt {
        Attempt { uid: SandboxUid::new(uid), binding: 0 }
    }

    #[test]
    fn the_latest_are_remembered_within_a_bound_and_past_a_damaged_line() {
        let data = tempfile::tempdir().unwrap();
        let mut attempts = Attempts::new(data.path());
        assert_eq!(attempts.read().unwrap(), []);
        fs::write(data.path().join("attempts"), b"\n5fa3\xff").unwrap();
        attempts.note(start(1)).unwrap();
        assert_eq!(attempts.read().unwrap(), [start(1)]);

        let last = 2 * MOST_IN_A_FILE + 1;
        (2..=last).for_each(|uid| attempts.note(start(uid)).unwrap());
        let kept = Attempts::new(data.path()).read().unwrap();
        assert_eq!(kept, (MOST_IN_A_FILE + 1..=last).map(start).collect::<Vec<_>>());

        let restore = Attempt { binding: 6, ..start(1) };
        attempts.note(restore).unwrap();
        assert_eq!(attempts.read().unwrap().last(), Some(&restore));
    }
}
