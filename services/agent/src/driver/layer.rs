//! What a sandbox of runc or runsc has written: its disk, as the agent holds it. It is mounted at no path of
//! the host's, so no mount can be left behind.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::fstatvfs;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
    fsmount, fsopen,
};
use sandfleet_guest::protocol::Disk;

use super::folder::Folder;

/// The overlay's upper folder, or the whole root of a sandbox without an image.
pub(super) const UPPER: &str = "upper";
/// Nothing need reach the host's disk, and nothing is prepared in the background.
const OPTIONS: [&str; 3] = ["nobarrier", "noinit_itable", "no_prefetch_block_bitmaps"];

/// Dropping the last one of a sandbox that has ended unmounts the disk, which blocks.
pub(super) struct Layer(OwnedFd);

impl Layer {
    /// A device that is mounted already gives the same file system again.
    pub fn mount(device: &Path) -> io::Result<Self> {
        let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", device)?;
        OPTIONS.into_iter().try_for_each(|option| fsconfig_set_flag(&context, option))?;
        fsconfig_create(&context)?;
        Ok(Self(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV)?))
    }

    /// That of a sandbox which an earlier run of the agent started, if it has one and still lives.
    pub fn find(folder: &Folder, is_alive: impl FnOnce() -> bool) -> io::Result<Option<Self>> {
        let Some(device) = folder.read_device() else { return Ok(None) };
        // If the sandbox lives once the device is open, the device is still its own.
        let held = File::open(&device);
        if is_alive() { held.and_then(|_held| Self::mount(&device)).map(Some) } else { Ok(None) }
    }

    pub fn upper(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{UPPER}", self.0.as_raw_fd()).into()
    }

    /// One that has no inode left is full too.
    pub fn disk(&self) -> io::Result<Disk> {
        let disk = fstatvfs(&self.0)?;
        let (used, free) = (disk.f_blocks - disk.f_bfree, if disk.f_favail == 0 { 0 } else { disk.f_bavail });
        let total = used + disk.f_bavail;
        Ok(Disk { used: (total - free) * disk.f_frsize, total: total * disk.f_frsize })
    }
}

impl AsFd for Layer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
