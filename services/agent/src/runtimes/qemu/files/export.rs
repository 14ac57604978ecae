//! The mounts that a machine is served, which become all that its file server sees.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, chownat, mkdirat, mknodat, openat2,
};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_change,
    move_mount, open_tree, unmount,
};
use rustix::process::{chdir, pivot_root, umask};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use sandfleet_guest_protocol::handover::{LEASE_FILE, OUTCOME_FILE, OUTPUT_FILE, USER_ID};
use sandfleet_guest_protocol::machine::{
    GUEST_FOLDER, HANDOVER_FOLDER, MODULES_FOLDER, MOUNTS_FILE, MachineSetup, REPORT_FILE, ROOT_FOLDER,
    SETUP_FILE, SLOTS_FOLDER,
};
use sandfleet_images::FIRST_HOST_ID;
use serde::{Deserialize, Serialize};

use crate::runtimes::oci::stage;
use crate::runtimes::process::system_paths;

/// What a file server is started with.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    /// The sandbox's.
    pub folder: PathBuf,
    pub guest: PathBuf,
    pub modules: PathBuf,
    pub release: String,
    /// With none the machine boots for an image, and has no root.
    pub setup: Option<MachineSetup>,
    /// The root gets the host's `/usr`.
    pub is_bare: bool,
    pub is_restored: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

/// Makes the export the root of this process, and gives it.
#[expect(unsafe_code, reason = "there is no safe unshare")]
pub(super) fn enter(plan: &Plan) -> anyhow::Result<OwnedFd> {
    // SAFETY: this flag leaves descriptors as they are.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    umask(Mode::WGRP | Mode::WOTH);
    let handed = |name: &str, access| (plan.folder.join(name), format!("{HANDOVER_FOLDER}/{name}"), access);
    let mut parts = vec![
        (plan.guest.clone(), GUEST_FOLDER.to_owned(), Access::Read),
        (plan.modules.clone(), format!("{MODULES_FOLDER}/{}", plan.release), Access::Read),
        handed(REPORT_FILE, Access::Write),
        handed(MOUNTS_FILE, Access::Read),
    ];
    if plan.setup.is_some() {
        parts.extend([
            (stage::path(stage::ROOT), ROOT_FOLDER.to_owned(), Access::Write),
            (stage::path(stage::SLOTS), SLOTS_FOLDER.to_owned(), Access::Write),
            handed(LEASE_FILE, Access::Read),
            handed(OUTPUT_FILE, Access::Write),
            handed(OUTCOME_FILE, Access::Write),
        ]);
    }
    let mut trees = Vec::new();
    for (source, name, access) in parts {
        let tree =
            copy_mounts(&source, access).with_context(|| format!("cannot take {}", source.display()))?;
        trees.push((tree, name, source.is_dir()));
    }

    // The stage is of no more use here, so the export takes its place.
    mount("export", stage::path(""), "tmpfs", MountFlags::NODEV | MountFlags::NOSUID, c"mode=755")?;
    chdir(stage::path(""))?;
    [HANDOVER_FOLDER, SLOTS_FOLDER].into_iter().try_for_each(fs::create_dir_all)?;
    for (tree, name, is_folder) in trees {
        match is_folder {
            true => fs::create_dir_all(&name)?,
            false => fs::write(&name, "")?,
        }
        move_mount(tree, "", CWD, &name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    if let Some(setup) = &plan.setup {
        fs::write(Path::new(HANDOVER_FOLDER).join(SETUP_FILE), serde_json::to_vec(setup)?)?;
    }
    if plan.is_bare {
        let root = File::open(ROOT_FOLDER)?;
        for (path, _) in system_paths().filter(|(_, target)| target.is_none()) {
            show_in(&root, path).with_context(|| format!("cannot show {}", path.display()))?;
        }
    }
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    chdir("/")?;
    Ok(File::open("/")?.into())
}

/// With those beneath it. Each keeps the restrictions that it has.
#[expect(unsafe_code, reason = "there is no safe mount_setattr")]
fn copy_mounts(source: &Path, access: Access) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, source, flags)?;
    let read_only = if access == Access::Read { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = [libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | read_only, 0, 0, 0];
    let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: the kernel reads the empty path, and one `mount_attr`, which is four such numbers.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size,
        )
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(tree) }
}

/// Shows a path of the host's at the same path in `root`. A sandbox that was saved may have put anything on the way
/// there, so no link is followed, and a path that it has done away with stays away.
fn show_in(root: &File, path: &Path) -> anyhow::Result<()> {
    let open = |path: &Path| {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    };
    let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
    let Ok(parent) = open(parent) else { return Ok(()) };
    let made = match path.is_dir() {
        true => mkdirat(&parent, name, Mode::from_raw_mode(0o755)),
        false => mknodat(&parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
    };
    if made.is_ok() {
        let (uid, gid) = (Uid::from_raw(FIRST_HOST_ID + USER_ID), Gid::from_raw(FIRST_HOST_ID + USER_ID));
        chownat(&parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    let Ok(target) = open(path).map(File::from) else { return Ok(()) };
    if target.metadata()?.is_dir() == path.is_dir() {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(copy_mounts(path, Access::Read)?, "", target.as_fd(), "", flags)?;
    }
    Ok(())
}
