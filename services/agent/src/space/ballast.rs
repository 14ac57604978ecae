//! A file that holds a little space, for an agent that starts after other programs have filled the disk.

use std::fs::{self, File};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};

use super::free::{MIB, free_bytes_in};

const FILE_NAME: &str = "ballast";
const BYTES: u64 = 4 * MIB;

/// Call this before anything is written in the data folder.
pub(crate) fn release_ballast_if_full(data: &Path) {
    if free_bytes_in(data).is_ok_and(|free| free < MIB) {
        let _ = fs::remove_file(data.join(FILE_NAME));
    }
}

/// Makes the file if it is missing and there is room. A failure is tried again at the next call.
pub(super) fn keep(data: &Path, free_bytes: u64) {
    let path = data.join(FILE_NAME);
    if free_bytes >= 4 * BYTES && !path.metadata().is_ok_and(|file| file.len() == BYTES) {
        let _ = File::create(path).map(|file| fallocate(file, FallocateFlags::empty(), 0, BYTES));
    }
}
