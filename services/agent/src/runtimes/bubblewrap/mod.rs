//! The default runtime: the host's `/usr` read-only, a private writable root in memory, namespaces of its
//! own, seccomp and no capabilities.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Gid, Uid};
use rustix::thread::{
    LinkNameSpaceType, move_into_link_name_space, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};
use sandfleet_events::Driver;
use sandfleet_guest_protocol::handover::{HOST_NAME, PROGRAM_FD, USER_ID};
use sandfleet_images::FIRST_HOST_ID;

use crate::host_users::{create_namespace, has_every_user_id, sandbox_user};
use crate::machine::Machine;
use crate::runtimes::process::{Launch, Launched, Launcher, Profile, system_paths};
use crate::runtimes::seccomp;

pub(super) static PLUGIN: Profile = Profile {
    driver: Driver::Bubblewrap,
    new_launcher: Bubblewrap::open,
    requirements: "version 0.8 or later and user namespaces: see sysctl user.max_user_namespaces. \
                   A container must be privileged",
    runs_images: false,
    detaches: false,
    has_own_kernel: false,
    takes_device_at_boot: false,
    checkpointer: None,
    binder: None,
    virtual_machine: None,
};

const SECCOMP_FD: RawFd = 8;
const INFO_FD: RawFd = 9;

struct Bubblewrap {
    bwrap: PathBuf,
    seccomp: Vec<u8>,
    system_mounts: Vec<PathBuf>,
}

impl Bubblewrap {
    fn open(_: &Machine) -> anyhow::Result<Arc<dyn Launcher>> {
        let system_mounts = system_paths().flat_map(|(path, target)| match target {
            Some(target) => ["--symlink".into(), target, path.into()],
            None => ["--ro-bind".into(), path.into(), path.into()],
        });
        Ok(Arc::new(Self {
            bwrap: which::which("bwrap").context("bwrap is not on PATH: install the bubblewrap package")?,
            seccomp: seccomp::program()?,
            system_mounts: system_mounts.collect(),
        }))
    }
}

impl Launcher for Bubblewrap {
    fn launch(&self, launch: Launch) -> anyhow::Result<Launched> {
        let user = USER_ID.to_string();
        let mut command = Command::new(&self.bwrap);
        command
            .args(["--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"])
            .args(["--unshare-cgroup-try", "--disable-userns"])
            .args(["--cap-drop", "ALL", "--new-session", "--as-pid-1"])
            .args(["--uid", &user, "--gid", &user, "--hostname", HOST_NAME])
            .args(["--size", &launch.spec.memory_disk_bytes().to_string(), "--tmpfs", "/"])
            .args(&self.system_mounts)
            .args(["--proc", "/proc", "--dev", "/dev"])
            .args(["--size", &launch.spec.shared_memory_bytes().to_string(), "--tmpfs", "/dev/shm"])
            .args(["--remount-ro", "/dev"])
            .args(["--seccomp", &SECCOMP_FD.to_string(), "--info-fd", &INFO_FD.to_string()])
            .args(["--", &format!("/proc/self/fd/{PROGRAM_FD}"), "guest"]);
        if rustix::process::geteuid().is_root() {
            choose_host_user(&mut command, &launch).context("cannot give it a user")?;
        }

        let mut filter = File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
        filter.write_all(&self.seccomp)?;
        filter.rewind()?;
        let own_files = [(SECCOMP_FD, filter), (INFO_FD, launch.folder.create_info()?)];
        Ok(Launched {
            child: launch.spawn(command, own_files).context("cannot run bwrap")?,
            disk: None,
            restorer: None,
            machine: None,
        })
    }
}

/// A sandbox is a host user of its own. But one with volumes must own the same files as any other, so it is the `user` of
/// an image, in a namespace that keeps its allowances apart.
#[expect(unsafe_code, reason = "only code between fork and exec can enter a user namespace")]
fn choose_host_user(command: &mut Command, launch: &Launch) -> io::Result<()> {
    let shares_user = launch.spec.has_volumes && has_every_user_id();
    // Without a cgroup it has a monitor, whose user must own the sandbox's namespaces.
    if !shares_user || launch.cgroup.is_none() {
        let host_user = if shares_user { FIRST_HOST_ID + USER_ID } else { sandbox_user() };
        command.uid(host_user).gid(host_user);
        return Ok(());
    }
    let namespace = create_namespace(File::open)?;
    let (user, group) = (Uid::from_raw(USER_ID), Gid::from_raw(USER_ID));
    let enter = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?;
        set_thread_groups(&[])?;
        set_thread_res_gid(group, group, group)?;
        Ok(set_thread_res_uid(user, user, user)?)
    };
    // SAFETY: `enter` makes only system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
    Ok(())
}
