//! How much a file system has free.

use std::io;
use std::path::Path;

pub(super) const MIB: u64 = 1 << 20;
/// A file system with fewer inodes left counts as full.
const LEAST_FREE_INODES: u64 = 64;

pub(super) fn free_bytes_in(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    let has_inodes = disk.f_files == 0 || disk.f_favail >= LEAST_FREE_INODES;
    Ok(if has_inodes { disk.f_bavail.saturating_mul(disk.f_frsize) } else { 0 })
}
