//! The sandboxes that this data folder has tried to start, so that a `start` which is repeated after a restart
//! runs no command twice.
//!
//! Nothing is synced, because a reboot raises the epoch, and a `start` of an earlier epoch runs nothing.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use sandfleet_events::Uid;

const NEWER: &str = "attempts";
const OLDER: &str = "attempts.old";
/// At least this many of the latest are remembered.
const MOST_IN_A_FILE: u64 = 16_384;
const LINE_BYTES: u64 = 17;

pub(super) struct Attempts {
    newer: PathBuf,
    older: PathBuf,
}

impl Attempts {
    pub fn new(data: &Path) -> Self {
        Self { newer: data.join(NEWER), older: data.join(OLDER) }
    }

    pub fn note(&mut self, uid: Uid) -> io::Result<()> {
        if fs::metadata(&self.newer).is_ok_and(|file| file.len() >= MOST_IN_A_FILE * LINE_BYTES) {
            fs::rename(&self.newer, &self.older)?;
        }
        // The line break goes first, so that a line which a full disk cut short spoils no other.
        File::options().append(true).create(true).open(&self.newer)?.write_all(format!("\n{uid}").as_bytes())
    }

    pub fn read(&self) -> io::Result<Vec<Uid>> {
        let mut uids = Vec::new();
        for path in [&self.older, &self.newer] {
            let bytes = match fs::read(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                read => read?,
            };
            uids.extend(String::from_utf8_lossy(&bytes).lines().filter_map(|line| line.parse::<Uid>().ok()));
        }
        Ok(uids)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_are_remembered_within_a_bound_and_past_a_damaged_line() {
        let data = tempfile::tempdir().unwrap();
        let mut attempts = Attempts::new(data.path());
        assert_eq!(attempts.read().unwrap(), []);
        fs::write(data.path().join(NEWER), b"\n5fa3\xff").unwrap();
        attempts.note(Uid(1)).unwrap();
        assert_eq!(attempts.read().unwrap(), [Uid(1)]);

        let last = 2 * MOST_IN_A_FILE + 1;
        (2..=last).for_each(|uid| attempts.note(Uid(uid)).unwrap());
        let kept = Attempts::new(data.path()).read().unwrap();
        assert_eq!(kept, (MOST_IN_A_FILE + 1..=last).map(Uid).collect::<Vec<_>>());
    }
}
