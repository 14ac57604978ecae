//! The user namespace of a sandbox of runc.
//!
//! The kernel counts inotify watches, queued signals and the like against the user who made a namespace. If runc
//! made it, one sandbox could use up the allowance of the host's root, and so of every other sandbox.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mount::mount_bind;
use rustix::process::{Pid, Uid, WaitId, WaitIdOptions, waitid};
use rustix::thread::{
    CapabilitiesSecureBits, UnshareFlags, set_capabilities_secure_bits, set_thread_res_uid, unshare_unsafe,
};
use sandfleet_images::{FIRST_HOST_ID, ID_COUNT};

use crate::host_users::sandbox_user;

/// Makes a namespace that belongs to a host user of its own, and mounts it at `path`.
#[expect(unsafe_code, reason = "the standard library has no fork")]
pub(super) fn create_namespace(path: &Path) -> io::Result<()> {
    let owner = Uid::from_raw(sandbox_user());
    // SAFETY: the child makes only system calls. It neither allocates nor takes a lock.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // The child keeps its capabilities, since a host may let no ordinary user make a namespace.
        let made = set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)
            .and_then(|()| set_thread_res_uid(owner, owner, owner))
            // SAFETY: this flag leaves descriptors as they are.
            .and_then(|()| unsafe { unshare_unsafe(UnshareFlags::NEWUSER) });
        // SAFETY: it ends the child without running anything of the agent's.
        unsafe { libc::_exit(made.err().map_or(0, |error| error.raw_os_error())) }
    }
    let pid = Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)?;
    // Until the child is reaped, its namespace can be reached.
    let ended = waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
    let kept = match ended.map(|status| status.and_then(|status| status.exit_status())) {
        Ok(Some(0)) => keep(child, path),
        Ok(error) => Err(io::Error::from_raw_os_error(error.unwrap_or(libc::EINTR))),
        Err(error) => Err(error.into()),
    };
    waitid(WaitId::Pid(pid), WaitIdOptions::EXITED)?;
    kept
}

/// The host user that the namespace of process `pid` belongs to.
#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
pub(super) fn owner_of(pid: i32) -> io::Result<u32> {
    let (namespace, mut owner) = (File::open(format!("/proc/{pid}/ns/user"))?, 0_u32);
    // SAFETY: the kernel writes one user id.
    let result = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut owner) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(owner) }
}

fn keep(pid: i32, path: &Path) -> io::Result<()> {
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{pid}/{map}"), format!("0 {FIRST_HOST_ID} {ID_COUNT}"))?;
    }
    File::create(path)?;
    Ok(mount_bind(format!("/proc/{pid}/ns/user"), path)?)
}
