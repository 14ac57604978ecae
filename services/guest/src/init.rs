//! The life of a guest.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

use crate::handover::{
    LEASE_FD, OUTCOME_FD, OUTPUT_FD, Outcome, PROGRAM_FD, READY, SOCKET_FD, Setup, USER_ID,
};
use crate::processes::{Process, Processes};
use crate::protocol::{RpcError, to_json};
use crate::service::serve;
use crate::tail::TailWriter;

const HOME: &str = "/home/user";
/// Longer than the agent's grace, so that a renewal which the agent has confirmed is always seen in time.
const GRACE: Duration = Duration::from_secs(2);
/// A lease can be shortened, so it is read again at least this often.
const LEASE_POLL: Duration = Duration::from_secs(2);

/// Returns when the sandbox is to end.
pub fn run() -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("only an agent starts the guest, as the first process of a sandbox"));
    }
    // Commands run as the same user. This keeps them from tracing the guest or opening its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop(inherit(PROGRAM_FD)?);
    let listener = UnixListener::from(inherit(SOCKET_FD)?);
    let [lease, output, mut outcome] =
        [inherit(LEASE_FD)?, inherit(OUTPUT_FD)?, inherit(OUTCOME_FD)?].map(File::from);
    // If the agent died while it started this sandbox, the input is cut short and the sandbox ends here.
    let setup: Setup = serde_json::from_reader(io::stdin().lock())?;
    furnish()?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = LocalSet::new().block_on(&runtime, live(setup, listener, lease, TailWriter::new(output)))?;
    outcome.write_all(&to_json(&ended))
}

#[expect(unsafe_code, reason = "the standard library has no safe way to own an inherited descriptor")]
fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: it is open, as just checked, and each number is taken once, before anything else opens a file.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}

/// Writes what programs expect of a machine, so that none of the host's own files need be shown.
fn furnish() -> io::Result<()> {
    for folder in [HOME, "/etc", "/var/tmp", "/tmp"] {
        fs::create_dir_all(folder)?;
    }
    let users = format!("user:x:{USER_ID}:{USER_ID}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n");
    fs::write("/etc/passwd", users)?;
    fs::write("/etc/group", format!("user:x:{USER_ID}:\nnogroup:x:65534:\n"))?;
    fs::write("/etc/hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n")
}

async fn live(setup: Setup, listener: UnixListener, lease: File, output: TailWriter) -> io::Result<Outcome> {
    let processes = Rc::new(Processes::new(&setup, lease));
    let mut children = signal(SignalKind::child())?;
    let reaper = Rc::clone(&processes);
    spawn_local(async move {
        while children.recv().await.is_some() {
            reaper.reap();
        }
    });
    listener.set_nonblocking(true)?;
    spawn_local(serve(tokio::net::UnixListener::from_std(listener)?, Rc::clone(&processes)));

    // An agent that has died by now adopts the sandbox when it returns.
    let _ = io::stdout().write_all(READY).and_then(|()| io::stdout().flush());
    let main = (!setup.command.is_empty()).then(|| processes.start_main(&setup.command));
    tokio::select! {
        outcome = follow_main(main, output) => Ok(outcome),
        expired = outlive(&processes) => expired.map(|()| Outcome::Expired),
    }
}

async fn follow_main(main: Option<Result<Process, RpcError>>, mut tail: TailWriter) -> Outcome {
    match main {
        None => std::future::pending().await,
        // The fault is the claim's and not the worker's, so it counts as an exit and not as a failed start.
        Some(Err(error)) => {
            Outcome::Exited { exit_code: error.exit_code().unwrap_or(126), message: Some(error.message) }
        }
        Some(Ok(process)) => {
            // A full disk on the host loses output, and must not stop the command.
            let end = process.follow(async |output| drop(tail.append(output.bytes()))).await;
            Outcome::Exited { exit_code: end.exit_code, message: (!end.exited).then_some(end.status) }
        }
    }
}

async fn outlive(processes: &Processes) -> io::Result<()> {
    loop {
        let end = Duration::from_millis(processes.follow_lease()?.deadline_millis) + GRACE;
        let left = end.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        if left.is_zero() {
            return Ok(());
        }
        tokio::time::sleep(left.min(LEASE_POLL)).await;
    }
}
