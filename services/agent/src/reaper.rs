//! The duties of a container's first process, which inherits every orphan and gets no signal that it does not catch.

use std::io;
use std::mem::zeroed;
use std::process::ExitCode;
use std::ptr::null_mut;

use rustix::process::{Pid, WaitOptions, wait};

use crate::cgroups::Cgroups;

const FORWARDED: [libc::c_int; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// If this is process 1, it forks. The child gets None and does the work, as does any other process. Process 1 reaps,
/// forwards signals, and returns the child's exit code. Call it before any thread is started.
///
/// One process cannot do both, since it would reap the children that its own threads wait for.
#[expect(unsafe_code, reason = "the standard library has no fork, and no signal mask")]
pub fn reap_if_first_process() -> io::Result<Option<ExitCode>> {
    if std::process::id() != 1 {
        return Ok(None);
    }
    // SAFETY: zeros are a valid set, and each call takes pointers to such sets or null. With one thread, the child of
    // the fork may go on as it likes.
    let (child, awaited) = unsafe {
        let (mut awaited, mut earlier) = (zeroed(), zeroed());
        for signal in FORWARDED.into_iter().chain([libc::SIGCHLD]) {
            libc::sigaddset(&raw mut awaited, signal);
        }
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const awaited, &raw mut earlier);
        let child = libc::fork();
        if child == 0 {
            libc::sigprocmask(libc::SIG_SETMASK, &raw const earlier, null_mut());
            return Ok(None);
        }
        (Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)?, awaited)
    };
    let code = loop {
        // SAFETY: zeros are a valid `siginfo_t`, which the call then fills.
        let (signal, origin) = unsafe {
            let mut info: libc::siginfo_t = zeroed();
            (libc::sigwaitinfo(&raw const awaited, &raw mut info), info.si_code)
        };
        // A terminal sends Ctrl-C to the child too, and a second signal would cut a drain short.
        let is_from_keyboard = origin == libc::SI_KERNEL && signal != libc::SIGHUP;
        if FORWARDED.contains(&signal) && !is_from_keyboard {
            // SAFETY: the call takes no pointer. The child is not reaped yet, so the number is still its own.
            unsafe { libc::kill(child.as_raw_pid(), signal) };
        }
        if let Some(code) = reap_all(child) {
            break code;
        }
    };
    // The kernel is about to kill the whole namespace, and would wait for ever for what cgroup v1 has frozen.
    Cgroups::end_visible_sandboxes();
    Ok(Some(code))
}

/// The exit code of `child`, as a shell would give it, if that is among those that have ended.
fn reap_all(child: Pid) -> Option<ExitCode> {
    let mut ended = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten());
    let (_, status) = ended.find(|(pid, _)| *pid == child)?;
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))?;
    Some((code as u8).into())
}
