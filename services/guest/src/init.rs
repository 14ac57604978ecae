//! The life of a guest.

mod expiry;
mod furnish;
mod keeper;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::rc::Rc;

use rustix::fs::Mode;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{DumpableBehavior, set_dumpable_behavior, umask};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_blocking, spawn_local};

use crate::handover::{
    BEGIN, BOOTED, DOOR_FOLDER, KEEPER_WORD, LEASE_FD, OUTCOME_FD, OUTPUT_FD, Outcome, PROGRAM_FD, READY,
    SOCKET_FD, SOCKET_NAME, Setup,
};
use crate::processes::{Process, Processes};
use crate::protocol::{RpcError, to_json};
use crate::service::serve;
use crate::tail::TailWriter;

/// Returns when the sandbox is to end.
pub fn run() -> io::Result<()> {
    let words: Vec<_> = std::env::args_os().skip(2).collect();
    if let [word, freeze, thaw] = &words[..]
        && word == KEEPER_WORD
    {
        return keeper::run(freeze.as_encoded_bytes(), thaw.as_encoded_bytes());
    }
    if std::process::id() != 1 {
        return Err(io::Error::other("only an agent starts the guest, as the first process of a sandbox"));
    }
    // Commands run as the same user. This keeps them from tracing the guest or opening its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop(inherit(PROGRAM_FD)?);
    let socket = inherit(SOCKET_FD);
    let [lease, output, mut outcome] =
        [inherit(LEASE_FD)?, inherit(OUTPUT_FD)?, inherit(OUTCOME_FD)?].map(File::from);
    let listener = match socket {
        Ok(socket) => UnixListener::from(socket),
        Err(_) => UnixListener::bind(format!("{DOOR_FOLDER}/{SOCKET_NAME}"))?,
    };
    umask(Mode::WGRP | Mode::WOTH);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;

    say(BOOTED)?;
    // If the agent dies before it has activated this sandbox, the input is cut short and the sandbox ends here.
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let setup: Setup = serde_json::from_str(&line)?;
    if !setup.has_image {
        furnish::bare_root()?;
    }

    let ended = LocalSet::new().block_on(&runtime, live(setup, listener, lease, TailWriter::new(output)))?;
    outcome.write_all(&to_json(&ended))
}

fn say(line: &[u8]) -> io::Result<()> {
    io::stdout().write_all(line).and_then(|()| io::stdout().flush())
}

#[expect(unsafe_code, reason = "the standard library has no safe way to own an inherited descriptor")]
fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: it is open, as just checked, and each number is taken once, before anything else opens a file.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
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

    if setup.awaits_files {
        spawn_blocking(|| io::stdin().read_exact(&mut [0; BEGIN.len()])).await??;
    }
    furnish::finish(&setup);
    // An agent that has died by now adopts the sandbox when it returns.
    let _ = say(READY);
    let main = (!setup.command.is_empty()).then(|| processes.start_main(&setup.command));
    tokio::select! {
        outcome = follow_main(main, output) => Ok(outcome),
        expired = expiry::until_over(&processes) => expired.map(|()| Outcome::Expired),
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
            let end = process.follow(async |output| drop(tail.append(output.bytes()).await)).await;
            Outcome::Exited { exit_code: end.exit_code, message: (!end.exited).then_some(end.status) }
        }
    }
}
