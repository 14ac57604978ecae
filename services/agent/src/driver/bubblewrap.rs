//! The default runtime: the host's `/usr` read-only, a private writable root in memory, namespaces of its
//! own, seccomp and no capabilities.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::{MemfdFlags, memfd_create};
use sandfleet_events::Driver as Kind;
use sandfleet_guest::handover::{HOST_NAME, PROGRAM_FD, USER_ID};

use super::runtime::{Launch, Launched, Runtime, spawn_with_pipes, system_paths};
use super::{child, seccomp};
use crate::host_users::sandbox_user;

const SECCOMP_FD: RawFd = 8;
const INFO_FD: RawFd = 9;

pub(super) struct Bubblewrap {
    bwrap: PathBuf,
    program: Arc<File>,
    seccomp: Vec<u8>,
    system_mounts: Vec<PathBuf>,
}

impl Bubblewrap {
    pub fn new(program: Arc<File>) -> anyhow::Result<Self> {
        let system_mounts = system_paths().flat_map(|(path, target)| match target {
            Some(target) => ["--symlink".into(), target, path.into()],
            None => ["--ro-bind".into(), path.into(), path.into()],
        });
        Ok(Self {
            bwrap: which::which("bwrap").context("bwrap is not on PATH: install the bubblewrap package")?,
            program,
            seccomp: seccomp::program()?,
            system_mounts: system_mounts.collect(),
        })
    }
}

impl Runtime for Bubblewrap {
    fn kind(&self) -> Kind {
        Kind::Bubblewrap
    }

    fn launch(&self, Launch { blank, folder, files, cgroup_doors, .. }: Launch) -> anyhow::Result<Launched> {
        let user = USER_ID.to_string();
        let mut command = Command::new(&self.bwrap);
        command
            .args(["--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"])
            .args(["--unshare-cgroup-try", "--disable-userns"])
            .args(["--cap-drop", "ALL", "--new-session", "--as-pid-1"])
            .args(["--uid", &user, "--gid", &user, "--hostname", HOST_NAME])
            .args(["--size", &blank.memory_disk_bytes().to_string(), "--tmpfs", "/"])
            .args(&self.system_mounts)
            .args(["--proc", "/proc", "--dev", "/dev"])
            .args(["--size", &blank.shared_memory_bytes().to_string(), "--tmpfs", "/dev/shm"])
            .args(["--remount-ro", "/dev"])
            .args(["--seccomp", &SECCOMP_FD.to_string(), "--info-fd", &INFO_FD.to_string()])
            .args(["--", &format!("/proc/self/fd/{PROGRAM_FD}"), "guest"]);
        if rustix::process::geteuid().is_root() {
            let host_user = sandbox_user();
            command.uid(host_user).gid(host_user);
        }

        let mut filter = File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
        filter.write_all(&self.seccomp)?;
        filter.rewind()?;
        let own =
            [(PROGRAM_FD, self.program.try_clone()?), (SECCOMP_FD, filter), (INFO_FD, folder.create_info()?)];
        let inherited = files.numbered().into_iter().chain(own.map(|(number, file)| (number, file.into())));
        child::detach(&mut command, cgroup_doors, inherited)?;
        Ok(Launched { child: spawn_with_pipes(command).context("cannot run bwrap")?, layer: None })
    }

    fn needs(&self) -> &'static str {
        "version 0.8 or later and user namespaces: see sysctl user.max_user_namespaces, and on Ubuntu \
         kernel.apparmor_restrict_unprivileged_userns"
    }
}
