//! The state that a process starts in, if it is to outlive the agent.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::fcntl_dupfd_cloexec;

use super::program::ENVIRONMENT;

/// Above every number that a child is given.
const FIRST_FREE_FD: RawFd = 10;

/// It joins the cgroups behind the doors, and has each of `inherited` under its number, and no others.
pub(super) fn detach(
    command: &mut Command,
    cgroup_doors: Vec<File>,
    inherited: impl IntoIterator<Item = (RawFd, OwnedFd)>,
) -> io::Result<()> {
    command.env_clear().envs(ENVIRONMENT).current_dir("/");
    // Each is first moved out of the way, so that putting one in place cannot close another.
    let lifted =
        inherited.into_iter().map(|(number, fd)| Ok((number, fcntl_dupfd_cloexec(fd, FIRST_FREE_FD)?)));
    prepare_child(command, cgroup_doors, lifted.collect::<io::Result<_>>()?);
    Ok(())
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
