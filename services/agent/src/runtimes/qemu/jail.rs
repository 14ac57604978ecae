//! All that a QEMU has, should its guest take it over: a user of its own with no capability, empty namespaces, a
//! read-only root with its own program, and a filter of system calls. QEMU adds a second filter itself.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};
use rustix::process::{Gid, Resource, Rlimit, Uid, chdir, pivot_root, setrlimit};
use rustix::thread::{
    UnshareFlags, set_no_new_privs, set_thread_groups, set_thread_res_gid, set_thread_res_uid, unshare_unsafe,
};

use super::program::{LIBRARY_FOLDER, Program, Shown};
use crate::host_users::sandbox_user;
use crate::runtimes::oci::stage;
use crate::runtimes::seccomp;

/// On the stage.
const ROOT: &str = "jail";
const READ_ONLY: MountFlags = MountFlags::BIND.union(MountFlags::RDONLY).union(MountFlags::NOSUID);

pub(super) struct Jail {
    user: u32,
}

/// Call this before any socket is made for QEMU, since a socket reaches the namespace in which it was made. It is only
/// for the thread that has the stage.
#[expect(unsafe_code, reason = "there is no safe unshare")]
pub(super) fn leave_host_network() -> anyhow::Result<()> {
    // SAFETY: the thread goes on sharing descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("cannot make a network namespace")
}

fn path_of(target: impl AsRef<Path>) -> PathBuf {
    let target = target.as_ref();
    stage::path(ROOT).join(target.strip_prefix("/").unwrap_or(target))
}

impl Jail {
    /// `kvm` is the number of that device.
    pub fn build(program: &Program, kvm: Option<u64>) -> anyhow::Result<Self> {
        let jail = Self { user: sandbox_user() };
        fs::create_dir(path_of(""))?;
        mount("jail", path_of(""), "tmpfs", MountFlags::NOSUID, c"mode=755")?;
        for Shown { source, target } in &program.files {
            jail.show(source, target).with_context(|| format!("cannot give QEMU {}", source.display()))?;
        }
        if let Some(number) = kvm {
            // The host's own node is closed to all but a group.
            let node = path_of("/dev/kvm");
            fs::create_dir(path_of("/dev"))?;
            mknodat(CWD, &node, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number)
                .context("cannot make a /dev/kvm for QEMU: the agent needs CAP_MKNOD")?;
            chown(node, Some(jail.user), Some(jail.user))?;
        }
        Ok(jail)
    }

    /// Shows a file or folder of the host's, read-only.
    pub fn show(&self, source: &Path, target: impl AsRef<Path>) -> io::Result<()> {
        self.show_writable(source, &target)?;
        Ok(mount_remount(path_of(target), READ_ONLY | MountFlags::NODEV, "")?)
    }

    pub fn show_writable(&self, source: &Path, target: impl AsRef<Path>) -> io::Result<()> {
        let point = path_of(target);
        if source.is_dir() {
            fs::create_dir_all(&point)?;
        } else {
            point.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::create(&point)?;
        }
        Ok(mount_bind(source, point)?)
    }

    pub fn write(&self, target: &str, bytes: &[u8]) -> io::Result<()> {
        fs::write(path_of(target), bytes)
    }

    /// Has `command` run in the jail. Call this after all else that prepares it. The thread's next child is the first
    /// process of a namespace, so the thread may start no other.
    #[expect(unsafe_code, reason = "only code between fork and exec can confine a program from its start")]
    pub fn lock(self, command: &mut Command) -> anyhow::Result<()> {
        mount_remount(path_of(""), READ_ONLY, "")?;
        command.env("LD_LIBRARY_PATH", LIBRARY_FOLDER).env("QEMU_MODULE_DIR", LIBRARY_FOLDER);
        let root = CString::new(path_of("").into_os_string().into_vec())?;
        let (user, group, filter) = (Uid::from_raw(self.user), Gid::from_raw(self.user), seccomp::program()?);
        let length = u16::try_from(filter.len() / size_of::<libc::sock_filter>())?;
        let enter = move || {
            let kinds =
                UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
            // SAFETY: these flags leave descriptors as they are.
            unsafe { unshare_unsafe(kinds) }?;
            chdir(root.as_c_str())?;
            pivot_root(c".", c".")?;
            unmount(c".", UnmountFlags::DETACH)?;
            chdir(c"/")?;
            // A core dump would put the sandbox's memory on a disk.
            setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
            set_thread_groups(&[])?;
            set_thread_res_gid(group, group, group)?;
            set_thread_res_uid(user, user, user)?;
            set_no_new_privs(true)?;
            let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut().cast() };
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            // SAFETY: the kernel only reads `program`, and the `length` instructions that it points to.
            let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
            if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: `enter` makes only system calls. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
        // SAFETY: the thread goes on sharing descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.context("cannot make a namespace of processes")
    }
}
