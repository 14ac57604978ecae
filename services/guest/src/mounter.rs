//! Carries out a [`MountPlan`], in a process of its own. Only one with a single thread can enter a sandbox's namespaces,
//! and the guest itself has no right to mount.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, statx};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_bind, mount_remount, move_mount,
    open_tree, unmount,
};
use rustix::process::{chroot, fchdir, geteuid, umask};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use sandfleet_guest_protocol::handover::inherit;
use sandfleet_guest_protocol::mounts::{MountPlan, MountStep, NAMESPACE_FD, ROOT_FD};

use crate::users::act_as;

/// A mount turns read-only only at a moment when no file in it is open for writing, which may be a short one.
const WRITERS_TIMEOUT: Duration = Duration::from_millis(500);
const WRITERS_RETRY_DELAY: Duration = Duration::from_micros(100);

/// The kernel's `mount_attr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    set: u64,
    clear: u64,
    propagation: u64,
    user_namespace: u64,
}

pub(crate) fn run(plan: &OsStr) -> io::Result<()> {
    carry_out(serde_json::from_slice(plan.as_encoded_bytes())?)
}

pub(crate) fn carry_out(MountPlan { enters, steps }: MountPlan) -> io::Result<()> {
    umask(Mode::WGRP | Mode::WOTH);
    let mut trees = if enters { enter(&steps)? } else { VecDeque::new() };
    for step in &steps {
        let (verb, target, outcome) = match step {
            MountStep::Attach { target, .. } => ("mount at", target, attach(trees.pop_front(), target)),
            MountStep::Bind { source, target } => {
                ("mount at", target, make_folders(target).and_then(|()| Ok(mount_bind(source, target)?)))
            }
            MountStep::Remount { target, read_only } => {
                let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
                flags.set(MountFlags::RDONLY, *read_only);
                ("remount", target, mount_remount(target, flags, "").map_err(Into::into))
            }
            MountStep::Detach { target } => {
                ("unmount", target, unmount(target, UnmountFlags::empty()).map_err(Into::into))
            }
            &MountStep::SetReadOnly { ref target, mount_id, read_only } => {
                ("remount", target, set_read_only(target, mount_id, read_only))
            }
        };
        outcome.map_err(|error| io::Error::other(format!("cannot {verb} {}: {error}", target.display())))?;
    }
    Ok(())
}

/// Gives a mount for each folder to attach, since the host's paths are out of reach afterwards.
#[expect(unsafe_code, reason = "there is no safe unshare, nor a safe form of this ioctl")]
fn enter(steps: &[MountStep]) -> io::Result<VecDeque<OwnedFd>> {
    let (namespace, root) = (inherit(NAMESPACE_FD)?, inherit(ROOT_FD)?);
    let is_root = geteuid().is_root();
    if !is_root {
        // An ordinary user has the right to mount only in the user namespace that it made for the sandbox.
        // SAFETY: the call takes no argument.
        let owner = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) };
        if owner < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let owner = unsafe { OwnedFd::from_raw_fd(owner) };
        move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User))?;
        // SAFETY: this flag leaves descriptors as they are.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    }
    let mut trees = VecDeque::new();
    for step in steps {
        let MountStep::Attach { source, read_only, .. } = step else { continue };
        let tree = open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        let access = if *read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
        let attributes = Attributes {
            set: libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | access,
            // A restore needs the same flags on every worker. Only root may change these, and only root restores.
            clear: if is_root { libc::MOUNT_ATTR__ATIME } else { 0 },
            propagation: libc::MS_PRIVATE,
            ..Attributes::default()
        };
        set_attributes(&tree, &attributes)?;
        trees.push_back(tree);
    }
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
    fchdir(root)?;
    chroot(".")?;
    Ok(trees)
}

fn attach(tree: Option<OwnedFd>, target: &Path) -> io::Result<()> {
    make_folders(target)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(move_mount(tree.ok_or(io::ErrorKind::InvalidInput)?, "", CWD, target, flags)?)
}

/// Each belongs to the owner of the folder that it is made in.
fn make_folders(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    make_folders(parent)?;
    let owner = fs::metadata(parent)?;
    act_as(owner.uid(), owner.gid(), || fs::create_dir(path))?
}

fn set_read_only(target: &Path, mount_id: u64, read_only: bool) -> io::Result<()> {
    let mount = rustix::fs::open(target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    // The sandbox can have put a link to any other mount there.
    if statx(&mount, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id != mount_id {
        return Err(io::Error::other("the mount has moved"));
    }
    let attributes = match read_only {
        true => Attributes { set: libc::MOUNT_ATTR_RDONLY, ..Attributes::default() },
        false => Attributes { clear: libc::MOUNT_ATTR_RDONLY, ..Attributes::default() },
    };
    let give_up_at = Instant::now() + WRITERS_TIMEOUT;
    loop {
        match set_attributes(&mount, &attributes) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < give_up_at => {
                std::thread::sleep(WRITERS_RETRY_DELAY);
            }
            outcome => return outcome,
        }
    }
}

#[expect(unsafe_code, reason = "there is no safe mount_setattr")]
fn set_attributes(mount: &OwnedFd, attributes: &Attributes) -> io::Result<()> {
    let (path, size) = (c"".as_ptr(), size_of::<Attributes>());
    let attributes = std::ptr::from_ref(attributes);
    // SAFETY: the kernel reads the empty path, and one `mount_attr`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), path, libc::AT_EMPTY_PATH, attributes, size)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
