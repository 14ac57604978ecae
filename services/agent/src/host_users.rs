//! Who sandboxes and uplinks are on the host of a root agent. systemd leaves these ranges unused.
//! An image's users come just before them, at `sandfleet_images::FIRST_HOST_ID`.

use std::{fs, io};

use rustix::process::{Gid, Pid, Uid, WaitId, WaitIdOptions, geteuid, waitid};
use rustix::thread::{
    CapabilitiesSecureBits, UnshareFlags, set_capabilities_secure_bits, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid, unshare_unsafe,
};
use sandfleet_images::{FIRST_HOST_ID, ID_COUNT, NOBODY};

const FIRST_SANDBOX_USER: u32 = 0x7100_0000;
const FIRST_UPLINK_USER: u32 = 0x7200_0000;

/// In a container most may not be mapped.
pub(crate) fn has_every_user_id() -> bool {
    fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// A user of its own for one sandbox.
pub(crate) fn sandbox_user() -> u32 {
    or_nobody(rand::random_range(FIRST_SANDBOX_USER..FIRST_UPLINK_USER))
}

/// Likewise for the uplink that this process is.
pub(crate) fn uplink_user() -> u32 {
    or_nobody(FIRST_UPLINK_USER + std::process::id())
}

/// Makes this thread, if it is root's, the user of a sandbox of bubblewrap. That user owns the sandbox's namespaces,
/// and so may look into it even where root has given up that right.
pub(crate) fn become_user_of(pid: i32) -> io::Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let status = crate::procfs::read(format!("/proc/{pid}/status"));
    let id = |key| crate::procfs::number(&status, key).ok_or(io::ErrorKind::NotFound);
    let (user, group) = (Uid::from_raw(id("Uid:")?), Gid::from_raw(id("Gid:")?));
    set_thread_groups(&[])?;
    set_thread_res_gid(group, group, group)?;
    Ok(set_thread_res_uid(user, user, user)?)
}

/// Makes a user namespace with the ids of an image, which belongs to a host user of its own. It lasts for as long as
/// what `keep` makes of its path.
///
/// The kernel counts inotify watches, queued signals and the like against the user who made a namespace. So one sandbox
/// cannot use up the allowance of the others, though they have the same ids.
#[expect(unsafe_code, reason = "the standard library has no fork")]
pub(crate) fn create_namespace<T>(keep: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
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
        Ok(Some(0)) => map_ids(child).and_then(|()| keep(format!("/proc/{child}/ns/user"))),
        Ok(error) => Err(io::Error::from_raw_os_error(error.unwrap_or(libc::EINTR))),
        Err(error) => Err(error.into()),
    };
    waitid(WaitId::Pid(pid), WaitIdOptions::EXITED)?;
    kept
}

fn map_ids(pid: i32) -> io::Result<()> {
    let ids = format!("0 {FIRST_HOST_ID} {ID_COUNT}");
    ["uid_map", "gid_map"].into_iter().try_for_each(|map| fs::write(format!("/proc/{pid}/{map}"), &ids))
}

fn or_nobody(user: u32) -> u32 {
    if has_every_user_id() { user } else { NOBODY }
}
