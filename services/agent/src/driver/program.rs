//! The guest's program, which is the agent's own.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

pub(super) const OWN_PROGRAM: &str = "/proc/self/exe";
/// Without these the allocator takes a huge page in every guest, and keeps what a large file once needed.
pub(super) const ENVIRONMENT: [(&str, &str); 2] =
    [("MIMALLOC_ALLOW_THP", "0"), ("MIMALLOC_PURGE_DELAY", "0")];

/// A copy that no sandbox can alter and no upgrade can take away. Every guest shares its pages.
pub(super) fn sealed_copy() -> io::Result<File> {
    let mut copy =
        File::from(memfd_create("sandfleet-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    io::copy(&mut File::open(OWN_PROGRAM)?, &mut copy)?;
    fcntl_add_seals(&copy, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    // A program that is open for writing cannot be run.
    File::open(format!("/proc/self/fd/{}", copy.as_raw_fd()))
}
