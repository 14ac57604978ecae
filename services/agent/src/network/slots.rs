//! A table of a fixed size that is mirrored in a file, so that it outlives its process and others can read it.
//!
//! Each entry is a line of JSON of a fixed length, so a change is one write, and the file has a bound.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest host name fits, with a few fields beside it.
const SLOT_BYTES: usize = 640;

pub(super) struct Slots<T> {
    file: File,
    entries: Vec<Entry<T>>,
    capacity: usize,
    last_serial: u64,
}

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    /// Rises with each change of the table.
    serial: u64,
    item: T,
}

/// What the file has already stays.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

impl<T: Serialize + DeserializeOwned> Slots<T> {
    /// A slot that cannot be read is skipped.
    pub fn load(file: File, capacity: usize) -> Self {
        let mut slot = [0; SLOT_BYTES];
        let read = |place| {
            file.read_exact_at(&mut slot, (place * SLOT_BYTES) as u64).ok()?;
            Some(serde_json::from_slice(&slot).ok())
        };
        let entries: Vec<Entry<T>> = (0..capacity).map_while(read).flatten().collect();
        let last_serial = entries.iter().map(|entry| entry.serial).max().unwrap_or_default();
        Self { file, entries, capacity, last_serial }
    }

    /// `make` gets the item that `is_same` picks, and gives what replaces it. A full table loses its oldest item.
    pub fn put(&mut self, is_same: impl Fn(&T) -> bool, make: impl FnOnce(Option<&T>) -> T) {
        let found = self.entries.iter().position(|entry| is_same(&entry.item));
        self.last_serial += 1;
        let entry =
            Entry { serial: self.last_serial, item: make(found.map(|place| &self.entries[place].item)) };
        let Some(mut line) = serde_json::to_vec(&entry).ok().filter(|line| line.len() < SLOT_BYTES) else {
            return;
        };
        line.resize(SLOT_BYTES - 1, b' ');
        line.push(b'\n');

        let count = self.entries.len();
        let oldest = || (0..count).min_by_key(|&place| self.entries[place].serial);
        let place = found.or_else(|| oldest().filter(|_| count >= self.capacity)).unwrap_or(count);
        match self.entries.get_mut(place) {
            Some(old) => *old = entry,
            None => self.entries.push(entry),
        }
        // A full disk on the host must not cut the sandbox off.
        let _ = self.file.write_all_at(&line, (place * SLOT_BYTES) as u64);
    }

    /// The items that `is_wanted` picks, the latest first.
    pub fn latest(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<&T> {
        let mut entries: Vec<_> = self.entries.iter().filter(|entry| is_wanted(&entry.item)).collect();
        entries.sort_by_key(|entry| Reverse(entry.serial));
        entries.into_iter().map(|entry| &entry.item).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_loses_what_was_put_longest_ago_and_its_file_has_the_same() {
        let file = tempfile::tempfile().unwrap();
        let mut slots = Slots::<(char, u32)>::load(file.try_clone().unwrap(), 3);
        for key in "abcad".chars() {
            slots.put(|item| item.0 == key, |old| (key, old.map_or(1, |old| old.1 + 1)));
        }
        assert_eq!(file.metadata().unwrap().len(), 3 * SLOT_BYTES as u64);
        for slots in [slots, Slots::load(file, 3)] {
            assert_eq!(slots.latest(|_| true), [&('d', 1), &('a', 2), &('c', 1)]);
        }
    }
}
