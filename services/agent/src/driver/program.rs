//! The guest's program, which is the agent's own.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

/// This path holds even after an upgrade has replaced the program.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";
/// A guest gives back at once what a large file needed. This does not reach the commands that it runs.
pub(super) const ENVIRONMENT: [(&str, &str); 1] = [("MIMALLOC_PURGE_DELAY", "0")];

/// A copy that no sandbox can alter and no upgrade can take away. Every guest shares its pages.
pub(super) fn sealed_copy() -> io::Result<File> {
    let mut copy =
        File::from(memfd_create("sandfleet-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    io::copy(&mut File::open(OWN_PROGRAM)?, &mut copy)?;
    fcntl_add_seals(&copy, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    // A program that is open for writing cannot be run.
    File::open(format!("/proc/self/fd/{}", copy.as_raw_fd()))
}
