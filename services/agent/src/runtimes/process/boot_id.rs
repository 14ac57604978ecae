//! Gives a sandbox on the host's kernel a boot id of its own.
//!
//! Programs read it to learn whether the pids and locks that they have noted still mean anything. With the host's, a
//! sandbox that has started afresh from its files would pass for the same boot. runc refuses to mount over this file.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;

use rustix::mount::mount_bind;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    LinkNameSpaceType, UnshareFlags, move_into_link_name_space, set_thread_res_gid, set_thread_res_uid,
    unshare_unsafe,
};
use sandfleet_images::FIRST_HOST_ID;

const KERNELS: &str = "/proc/sys/kernel/random/boot_id";
/// What is under `/dev` is saved with the sandbox's memory, and never with only its files.
const OWN: &str = "/dev/.sandfleet-boot-id";

/// For a guest that has run nothing yet. This blocks.
pub(super) fn give_to(guest_pid: i32) -> io::Result<()> {
    let id = fs::read("/proc/sys/kernel/random/uuid")?;
    let namespace = File::open(format!("/proc/{guest_pid}/ns/mnt"))?;
    let mounting = std::thread::Builder::new().spawn(move || mount_from_own_thread(&namespace, &id))?;
    mounting.join().map_err(|_| io::Error::other("the thread that mounts it has panicked"))?
}

#[expect(unsafe_code, reason = "there is no safe unshare")]
fn mount_from_own_thread(namespace: &File, id: &[u8]) -> io::Result<()> {
    // SAFETY: only `FILES` would be unsound.
    unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
    // Only a user of the sandbox's can make a file in its `/dev`.
    set_thread_res_gid(None::<Gid>, Gid::from_raw(FIRST_HOST_ID), None::<Gid>)?;
    set_thread_res_uid(None::<Uid>, Uid::from_raw(FIRST_HOST_ID), None::<Uid>)?;
    fs::write(OWN, id)?;
    fs::set_permissions(OWN, Permissions::from_mode(0o444))?;
    set_thread_res_uid(None::<Uid>, Uid::ROOT, None::<Uid>)?;
    Ok(mount_bind(OWN, KERNELS)?)
}
