//! The user namespace of a sandbox of runc. If runc made it, it would belong to the host's root.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mount::mount_bind;

use crate::host_users;

/// Makes a namespace, and mounts it at `path`.
pub(super) fn create_namespace(path: &Path) -> io::Result<()> {
    File::create(path)?;
    host_users::create_namespace(|namespace| Ok(mount_bind(namespace, path)?))
}

/// The host user that the namespace of process `pid` belongs to.
#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
pub(super) fn owner_of(pid: i32) -> io::Result<u32> {
    let (namespace, mut owner) = (File::open(format!("/proc/{pid}/ns/user"))?, 0_u32);
    // SAFETY: the kernel writes one user id.
    let result = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut owner) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(owner) }
}
