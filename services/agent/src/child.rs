//! The agent's child processes: the state that they start in, and how they say that they are ready, or why not.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::OptionFuture;
use rustix::io::fcntl_dupfd_cloexec;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr};
use tokio::time::timeout;

/// This path holds even after an upgrade has replaced the program.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";
/// A guest gives back at once what a large file needed. This does not reach the commands that it runs.
pub(crate) const ENVIRONMENT: [(&str, &str); 1] = [("MIMALLOC_PURGE_DELAY", "0")];
const READY: u8 = b'\n';
const MAX_COMPLAINT_BYTES: u64 = 4096;
const COMPLAINT_TIMEOUT: Duration = Duration::from_secs(2);
/// Above every number that a child is given.
const FIRST_FREE_FD: RawFd = 10;

/// Prepares a child that is to outlive the agent. The child joins the cgroups of `cgroup_join_files`, and has each of
/// `inherited` under its number, and no other descriptor.
pub(crate) fn detach(
    command: &mut Command,
    cgroup_join_files: Vec<File>,
    inherited: impl IntoIterator<Item = (RawFd, OwnedFd)>,
) -> io::Result<()> {
    command.env_clear().envs(ENVIRONMENT).current_dir("/");
    // Each is first moved out of the way, so that putting one in place cannot close another.
    let lifted =
        inherited.into_iter().map(|(number, fd)| Ok((number, fcntl_dupfd_cloexec(fd, FIRST_FREE_FD)?)));
    prepare_child(command, cgroup_join_files, lifted.collect::<io::Result<_>>()?);
    Ok(())
}

#[expect(
    unsafe_code,
    reason = "only code between fork and exec can join a cgroup first and number descriptors"
)]
fn prepare_child(command: &mut Command, cgroup_join_files: Vec<File>, inherited: Vec<(RawFd, OwnedFd)>) {
    let prepare = move || {
        for file in &cgroup_join_files {
            rustix::io::write(file, b"0")?;
        }
        // A session of its own, so that Ctrl-C at the agent's terminal leaves the sandbox running.
        rustix::process::setsid()?;
        for signal in 1..libc::SIGSYS {
            // SAFETY: the call takes no handler. A signal that the agent ignores would stay ignored in the sandbox.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        // SAFETY: the call takes no pointer. It keeps whatever the agent itself inherited out of the sandbox.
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

/// For a helper process of the agent's, such as a monitor or an uplink.
pub(crate) fn say_ready() -> io::Result<()> {
    io::stdout().write_all(&[READY]).and_then(|()| io::stdout().flush())
}

/// Waits until a helper with piped outputs has called [`say_ready`], or has ended. `name` is for the error.
pub(crate) async fn until_ready(helper: &mut Child, name: &str) -> anyhow::Result<()> {
    let stdout = helper.stdout.as_mut().with_context(|| format!("{name} has no output"))?;
    if stdout.read_u8().await.is_ok_and(|answer| answer == READY) {
        return Ok(());
    }
    match OptionFuture::from(helper.stderr.take().map(read_complaint)).await.flatten() {
        Some(complaint) => bail!(complaint),
        None => bail!("{name} ended with {}", helper.wait().await?),
    }
}

/// What a child that has ended said of its failure.
pub(crate) async fn read_complaint(stderr: ChildStderr) -> Option<String> {
    let mut said = Vec::new();
    timeout(COMPLAINT_TIMEOUT, stderr.take(MAX_COMPLAINT_BYTES).read_to_end(&mut said)).await.ok()?.ok()?;
    complaint_in(&said)
}

pub(crate) fn complaint_in(stderr: &[u8]) -> Option<String> {
    let said = String::from_utf8_lossy(stderr);
    Some(said.trim().trim_start_matches("sandfleet: ").to_owned()).filter(|said| !said.is_empty())
}
