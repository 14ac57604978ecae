//! The mounts from which a runtime makes a sandbox. They are in a namespace that only one thread and the runtime
//! have, so they vanish with those, and the runtime's own state with them.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, mount, mount_bind, mount_change, mount_remount,
    move_mount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use sandfleet_guest_protocol::handover::{PLACEHOLDER, USER_ID};
use sandfleet_images::{FIRST_HOST_ID, Limits, MAX_ENTRIES, Unpacker};

use crate::cgroups;
use crate::runtimes::process::{Disk, Slot, UPPER, system_paths};

/// The sandbox's root user must be able to reach the stage, which it cannot in the data folder. Every machine has this
/// folder, and nothing that a runtime needs is in it.
const STAGE: &str = "/dev/pts";
pub(crate) const ROOT: &str = "root";
/// The folder of the guest's program.
pub(crate) const GUEST: &str = "guest";
/// It has a folder for each volume of a checkpoint.
pub(crate) const SLOTS: &str = "volumes";
const DISK: &str = "disk";
const MAX_USER_FILE_BYTES: i64 = 4 << 20;
/// With these the upper folder means the same over any copy of the image. `volatile` makes `fsync` free.
/// With `xino` all files have one device, by which CRIU finds those that inotify watches.
const OVERLAY_OPTIONS: &str = "redirect_dir=off,metacopy=off,index=off,xino=on,volatile";

pub(crate) fn path(name: &str) -> PathBuf {
    Path::new(STAGE).join(name)
}

/// Only for a thread that ends once it has started the runtime.
#[expect(unsafe_code, reason = "there is no safe unshare or mount_setattr")]
pub(crate) fn enter() -> anyhow::Result<()> {
    // SAFETY: the thread goes on sharing descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.context("cannot make a mount namespace")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // The thread has its own umask now, and the agent's may shut the sandbox's users out.
    rustix::process::umask(0o022.into());
    mount("stage", STAGE, "tmpfs", MountFlags::NODEV, c"mode=755")?;

    // The runtime starts in the sandbox's cgroups. This keeps runc from making its own, which takes it as long
    // as all the rest.
    let (top, read_only) = (File::open(cgroups::MOUNT)?, [libc::MOUNT_ATTR_RDONLY, 0, 0, 0]);
    let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&read_only));
    // SAFETY: the kernel reads the empty path, and one `mount_attr`, which is four such numbers.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            top.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const read_only,
            size,
        )
    };
    if result < 0 { Err(io::Error::last_os_error()).context("cannot shield the cgroups") } else { Ok(()) }
}

fn make_folder(path: &Path, owner: u32) -> io::Result<()> {
    fs::create_dir(path)?;
    chown(path, Some(FIRST_HOST_ID + owner), Some(FIRST_HOST_ID + owner))
}

/// Shows a folder of the host's as `name`.
pub(crate) fn show(folder: &Path, name: &str) -> io::Result<()> {
    fs::create_dir(path(name))?;
    Ok(mount_bind(folder, path(name))?)
}

/// A restore needs the same flags on every worker, however its data folder is mounted.
pub(crate) fn show_guest(folder: &Path) -> io::Result<()> {
    show(folder, GUEST)?;
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::RELATIME;
    Ok(mount_remount(path(GUEST), flags, "")?)
}

/// They have the flags of a volume that is mounted later.
pub(crate) fn show_slots(slots: &[Slot]) -> io::Result<()> {
    fs::create_dir(path(SLOTS))?;
    for Slot { name, source, is_read_only } in slots {
        let folder = path(SLOTS).join(name);
        fs::create_dir(&folder)?;
        let Some(source) = source else { continue };
        mount_bind(source, &folder)?;
        let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::RELATIME;
        flags.set(MountFlags::RDONLY, *is_read_only);
        mount_remount(&folder, flags, "")?;
    }
    Ok(())
}

pub(crate) fn show_file(file: &Path, name: &str) -> io::Result<()> {
    File::create(path(name))?;
    Ok(mount_bind(file, path(name))?)
}

/// `image` has the lower folders, top first. With none, the root is to get the host's `/usr`. `saved` is a tar of the
/// upper folder.
pub(crate) fn mount_root(disk: &Disk, image: Option<&[PathBuf]>, saved: Option<File>) -> anyhow::Result<()> {
    fs::create_dir(path(DISK))?;
    move_mount(disk, "", CWD, path(DISK), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    let upper = path(DISK).join(UPPER);
    let is_restored = saved.is_some();
    if let Some(saved) = saved {
        // The disk itself bounds the bytes.
        let mut unpacker = Unpacker::create(&upper, Limits { bytes: u64::MAX, entries: 2 * MAX_ENTRIES })?;
        unpacker.add_snapshot(saved).context("cannot restore its files")?;
    }
    match image {
        Some(lowers) => mount_overlay(&upper, lowers).context("cannot mount its image"),
        None if is_restored => Ok(show(&upper, ROOT)?),
        None => Ok(mount_bare(&upper)?),
    }
}

/// Call this before a runtime boots a guest in an image.
pub(crate) fn check_root() -> anyhow::Result<()> {
    check_user_files(&File::open(path(ROOT))?)
}

/// runc reads these as it starts. A pipe in their place would hold it up, and with it the worker's other starts.
fn check_user_files(root: &File) -> anyhow::Result<()> {
    for (name, kind) in [
        ("etc", FileType::Directory),
        ("etc/passwd", FileType::RegularFile),
        ("etc/group", FileType::RegularFile),
    ] {
        let find = |flags| {
            openat2(root, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)
        };
        let is_sound = match find(OFlags::empty()).and_then(fstat) {
            Ok(found) => {
                FileType::from_raw_mode(found.st_mode) == kind && found.st_size <= MAX_USER_FILE_BYTES
            }
            // A link that leads nowhere yet may lead into /dev or /proc later.
            Err(_) => find(OFlags::NOFOLLOW).is_err(),
        };
        ensure!(
            is_sound,
            "its image's /{name} is a pipe, a broken link, over 4 MiB or the like: fix the template"
        );
    }
    Ok(())
}

fn mount_overlay(upper: &Path, lowers: &[PathBuf]) -> io::Result<()> {
    let work = upper.with_file_name("work");
    fs::create_dir(&work)?;
    fs::create_dir(path(ROOT))?;
    // These hide any link that the image has where the runtime will mount.
    for folder in ["", "dev", "proc", "sys"] {
        if !fs::symlink_metadata(upper.join(folder)).is_ok_and(|restored| restored.is_dir()) {
            make_folder(&upper.join(folder), 0)?;
        }
    }
    // By descriptor, their paths need no escaping, and the sandbox does not learn them.
    let lowers = lowers.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
    let names: Vec<_> = lowers.iter().map(|lower| format!("/proc/self/fd/{}", lower.as_raw_fd())).collect();
    let options = format!(
        "lowerdir={},upperdir={},workdir={},{OVERLAY_OPTIONS}",
        names.join(":"),
        upper.display(),
        work.display()
    );
    Ok(mount("overlay", path(ROOT), "overlay", MountFlags::NODEV, &*std::ffi::CString::new(options)?)?)
}

fn mount_bare(root: &Path) -> io::Result<()> {
    for folder in ["", "etc", "etc/ssl"] {
        make_folder(&root.join(folder), USER_ID)?;
    }
    for (link, target) in
        system_paths().filter_map(|(path, target)| Some((path.strip_prefix("/").ok()?, target?)))
    {
        symlink(target, root.join(link))?;
        lchown(root.join(link), Some(FIRST_HOST_ID + USER_ID), Some(FIRST_HOST_ID + USER_ID))?;
    }
    show(root, ROOT)
}

/// gVisor puts a `/tmp` that is empty into memory, where it has no limit of its own and is in no snapshot.
pub(crate) fn keep_tmp_on_disk(owner: u32) -> io::Result<()> {
    let tmp = path(ROOT).join("tmp");
    if make_folder(&tmp, owner).is_ok() {
        fs::set_permissions(&tmp, PermissionsExt::from_mode(0o1777))?;
    }
    // Nothing runs in the root yet, so what is no link now stays so.
    if fs::symlink_metadata(&tmp)?.is_dir() {
        let _ = make_folder(&path(ROOT).join(PLACEHOLDER.trim_start_matches('/')), owner);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_whose_users_could_not_be_read_at_once_is_refused() {
        let is_accepted = |make: fn(&Path)| {
            let root = tempfile::tempdir().unwrap();
            fs::create_dir(root.path().join("etc")).unwrap();
            fs::write(root.path().join("real"), "").unwrap();
            make(&root.path().join("etc/group"));
            check_user_files(&File::open(root.path()).unwrap()).is_ok()
        };
        assert!(is_accepted(|_| ()) && is_accepted(|path| symlink("/real", path).unwrap()));
        assert!(!is_accepted(|path| rustix::fs::mkfifoat(CWD, path, Mode::RWXU).unwrap()));
        assert!(!is_accepted(|path| symlink("/dev/null", path).unwrap()));
        assert!(!is_accepted(|path| File::create(path).unwrap().set_len(1 << 30).unwrap()));
    }
}
