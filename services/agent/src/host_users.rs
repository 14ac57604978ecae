//! Who sandboxes and uplinks are on the host of a root agent. systemd leaves these ranges unused.
//! An image's users come just before them, at `sandfleet_images::FIRST_HOST_ID`.

use std::{fs, io};

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandfleet_images::NOBODY;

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
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let id = |key| {
        let ids = status.lines().find_map(|line| line.strip_prefix(key));
        ids.and_then(|ids| ids.split_whitespace().next()?.parse().ok()).ok_or(io::ErrorKind::InvalidData)
    };
    let (user, group) = (Uid::from_raw(id("Uid:")?), Gid::from_raw(id("Gid:")?));
    set_thread_groups(&[])?;
    set_thread_res_gid(group, group, group)?;
    Ok(set_thread_res_uid(user, user, user)?)
}

fn or_nobody(user: u32) -> u32 {
    if has_every_user_id() { user } else { NOBODY }
}
