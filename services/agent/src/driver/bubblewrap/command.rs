//! The bubblewrap command line, and the state that its process starts in.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::fcntl_dupfd_cloexec;
use sandfleet_guest::handover::{LEASE_FD, OUTCOME_FD, OUTPUT_FD, PROGRAM_FD, SOCKET_FD, USER_ID};

use super::folder::GuestFiles;
use super::seccomp;
use crate::driver::Tag;

const SECCOMP_FD: RawFd = 8;

const INFO_FD: RawFd = 9;
const FIRST_FREE_FD: RawFd = 10;

/// Shown read-only where the host has them. Nothing else of the host is visible.
const SYSTEM_PATHS: [&str; 10] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/os-release",
];
/// Under a root agent each sandbox is a host user of its own, from a range that systemd leaves unused.
const FIRST_HOST_USER: u32 = 0x7100_0000;
const HOST_USERS: u32 = 1 << 24;
const NOBODY: u32 = 65_534;

pub(super) struct Launcher {
    bwrap: PathBuf,
    /// A sealed copy of this program, which no sandbox can alter and no upgrade can take away.
    guest: File,
    seccomp: Vec<u8>,
    system_mounts: Vec<PathBuf>,
    has_user_range: bool,
}

impl Launcher {
    pub fn new() -> anyhow::Result<Self> {
        let bwrap = which::which("bwrap").context("bwrap is not on PATH: install the bubblewrap package")?;
        let mut guest =
            File::from(memfd_create("sandfleet-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        io::copy(&mut File::open("/proc/self/exe")?, &mut guest)
            .context("cannot copy the guest's program")?;
        fcntl_add_seals(&guest, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
        // A program that is open for writing cannot be run.
        let guest = File::open(format!("/proc/self/fd/{}", guest.as_raw_fd()))?;

        let system_mounts =
            SYSTEM_PATHS.into_iter().map(Path::new).filter(|path| path.exists()).flat_map(|path| {
                match fs::read_link(path)
                    .ok()
                    .filter(|_| path.canonicalize().is_ok_and(|real| real.starts_with("/usr")))
                {
                    Some(target) => ["--symlink".into(), target, path.into()],
                    None => ["--ro-bind".into(), path.into(), path.into()],
                }
            });
        // In a container the range may not be mapped.
        let has_user_range =
            fs::read_to_string("/proc/self/uid_map")?.split_whitespace().eq(["0", "0", "4294967295"]);
        Ok(Self {
            bwrap,
            guest,
            seccomp: seccomp::program()?,
            system_mounts: system_mounts.collect(),
            has_user_range,
        })
    }

    /// The guest's standard input, output and error are pipes.
    pub fn command(&self, tag: &Tag, files: GuestFiles, cgroup_doors: Vec<File>) -> io::Result<Command> {
        // Files count as memory. With an eighth left over, a full disk is an error and not a kill.
        let eighth = (u64::from(tag.limits().memory_mib) << 20) / 8;
        let [disk_bytes, shared_bytes] = [6 * eighth, eighth].map(|bytes| bytes.to_string());
        let user = USER_ID.to_string();
        let mut command = Command::new(&self.bwrap);
        command
            .args(["--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"])
            .args(["--unshare-cgroup-try", "--disable-userns"])
            .args(["--cap-drop", "ALL", "--new-session", "--as-pid-1"])
            .args(["--uid", &user, "--gid", &user, "--hostname", "sandbox"])
            .args(["--size", &disk_bytes, "--tmpfs", "/"])
            .args(&self.system_mounts)
            .args(["--proc", "/proc", "--dev", "/dev"])
            .args(["--size", &shared_bytes, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"])
            .args(["--seccomp", &SECCOMP_FD.to_string(), "--info-fd", &INFO_FD.to_string()])
            .args(["--", &format!("/proc/self/fd/{PROGRAM_FD}"), "guest"])
            .env_clear()
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        if rustix::process::geteuid().is_root() {
            let host_user =
                if self.has_user_range { FIRST_HOST_USER + (tag.uid.0 as u32) % HOST_USERS } else { NOBODY };
            command.uid(host_user).gid(host_user);
        }

        let mut filter = File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
        filter.write_all(&self.seccomp)?;
        filter.rewind()?;
        let inherited = [
            (SOCKET_FD, files.socket),
            (LEASE_FD, files.lease),
            (OUTPUT_FD, files.output),
            (OUTCOME_FD, files.outcome),
            (PROGRAM_FD, self.guest.try_clone()?.into()),
            (SECCOMP_FD, filter.into()),
            (INFO_FD, files.info),
        ];
        // Each is first moved out of the way, so that putting one in place cannot close another.
        let lifted =
            inherited.into_iter().map(|(number, fd)| Ok((number, fcntl_dupfd_cloexec(fd, FIRST_FREE_FD)?)));
        prepare_child(&mut command, cgroup_doors, lifted.collect::<io::Result<_>>()?);
        Ok(command)
    }
}

#[expect(
    unsafe_code,
    reason = "only code between fork and exec can join a cgroup first and number descriptors"
)]
fn prepare_child(command: &mut Command, cgroup_doors: Vec<File>, inherited: Vec<(RawFd, OwnedFd)>) {
    let prepare = move || {
        for door in &cgroup_doors {
            rustix::io::write(door, b"0")?;
        }
        // A session of its own, so that Ctrl-C at the agent's terminal leaves the sandbox running.
        rustix::process::setsid()?;
        for signal in 1..libc::SIGSYS {
            // SAFETY: it takes no handler. A signal that the agent ignores would stay ignored in the sandbox.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        // SAFETY: it takes no pointer. It keeps whatever the agent itself inherited out of the sandbox.
        // Kernels before 5.11 lack it, and descriptors that the agent opens close on exec anyway.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        for (number, descriptor) in &inherited {
            // SAFETY: `descriptor` is open, and nothing in the child uses what had `number` before.
            if unsafe { libc::dup2(descriptor.as_raw_fd(), *number) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}
