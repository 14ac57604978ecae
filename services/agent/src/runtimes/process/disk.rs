//! A sandbox's disk, as the agent holds it. It is mounted at no path of the host's, so no mount can be left behind.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::fstatvfs;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
    fsmount, fsopen,
};
use sandfleet_guest_protocol::Disk as DiskSize;

use super::balloon::Balloon;
use super::folder::Folder;
use crate::space::Usage;

/// The overlay's upper folder, or the whole root of a sandbox without an image.
pub(crate) const UPPER: &str = "upper";
/// Nothing need reach the host's disk, and nothing is prepared in the background.
const OPTIONS: [&str; 3] = ["nobarrier", "noinit_itable", "no_prefetch_block_bitmaps"];

/// Dropping this once the sandbox has ended unmounts the disk, which blocks.
pub(crate) struct Disk {
    mount: OwnedFd,
    /// The file that holds the disk.
    backing: File,
}

impl Disk {
    /// A device that is mounted already gives the same file system again.
    pub fn mount(device: &Path, backing: File) -> io::Result<Self> {
        let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", device)?;
        OPTIONS.into_iter().try_for_each(|option| fsconfig_set_flag(&context, option))?;
        fsconfig_create(&context)?;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV)?;
        // A loop device writes zeros by making a hole, which gives up the host's space. If ext4 cannot be told to
        // write none, `headroom` fills such holes again.
        let settings = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default());
        let _ = std::fs::write(settings.join("extent_max_zeroout_kb"), "0");
        Ok(Self { mount, backing })
    }

    /// The disk of a sandbox which an earlier run of the agent started, if it has one and still lives.
    pub fn find(folder: &Folder, is_alive: impl FnOnce() -> bool) -> io::Result<Option<Self>> {
        let Some(device) = folder.read_device() else { return Ok(None) };
        // If the sandbox lives once the device is open, the device is still its own.
        let held = File::open(&device);
        if is_alive() {
            held.and_then(|_held| Self::mount(&device, folder.open_disk()?)).map(Some)
        } else {
            Ok(None)
        }
    }

    pub fn upper(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{UPPER}", self.mount.as_raw_fd()).into()
    }

    pub(super) fn balloon(&self) -> Balloon<'_> {
        Balloon { root: self.mount.as_fd(), backing: &self.backing }
    }

    pub fn usage(&self) -> io::Result<Usage> {
        // A balloon that changes between the two would be taken for the sandbox's files.
        loop {
            let withheld_bytes = self.balloon().bytes()?;
            let figures = fstatvfs(&self.mount)?;
            if self.balloon().bytes()? == withheld_bytes {
                let used_bytes =
                    ((figures.f_blocks - figures.f_bfree) * figures.f_frsize).saturating_sub(withheld_bytes);
                let free_bytes = figures.f_bavail * figures.f_frsize;
                return Ok(Usage { used_bytes, free_bytes, withheld_bytes, is_writing: false });
            }
        }
    }

    /// A disk that has no inode left is full too.
    pub fn size(&self) -> io::Result<DiskSize> {
        let Usage { used_bytes, free_bytes, withheld_bytes, .. } = self.usage()?;
        let total = used_bytes + free_bytes + withheld_bytes;
        Ok(DiskSize { used: if fstatvfs(&self.mount)?.f_favail == 0 { total } else { used_bytes }, total })
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mount.as_fd()
    }
}
