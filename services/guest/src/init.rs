//! The life of a guest.

mod expiry;
mod keeper;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use rustix::fs::Mode;
use rustix::process::{DumpableBehavior, set_dumpable_behavior, umask};
use sandfleet_guest_protocol::channel::{Listener, Stream};
use sandfleet_guest_protocol::handover::{
    BEGIN, KEEPER_WORD, LEASE_FD, LEASE_FILE, OPEN_WORD, OUTCOME_FD, OUTCOME_FILE, OUTPUT_FD, OUTPUT_FILE,
    Outcome, PROGRAM_FD, READY, Setup, inherit,
};
use sandfleet_guest_protocol::machine::{EXPORT, HANDOVER_FOLDER, MACHINE_WORD, REPORT_FILE};
use sandfleet_guest_protocol::tail::TailWriter;
use sandfleet_guest_protocol::{RpcError, to_json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::channel::Transport;
use crate::processes::{Process, Processes};
use crate::root;
use crate::service::serve;

/// How long the end of a sandbox waits for answers that are on their way out.
const BACKLOG_TIMEOUT: Duration = Duration::from_millis(250);
const ACTIVATION_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns when the sandbox is to end.
pub fn run() -> io::Result<()> {
    let words: Vec<_> = std::env::args_os().skip(2).collect();
    if let [word, freeze, thaw] = &words[..]
        && word == KEEPER_WORD
    {
        return keeper::run(freeze.as_encoded_bytes(), thaw.as_encoded_bytes());
    }
    if let [word, plan] = &words[..]
        && word == sandfleet_guest_protocol::mounts::MOUNT_WORD
    {
        return crate::mounter::run(plan);
    }
    if let [word] = &words[..]
        && word == MACHINE_WORD
        && std::os::unix::process::parent_id() == 1
        && Path::new(EXPORT).join(HANDOVER_FOLDER).join(REPORT_FILE).exists()
    {
        return crate::machine::run()?.map_or(Ok(()), run_sandbox);
    }
    if std::process::id() != 1 {
        return Err(io::Error::other("only an agent starts the guest, as the first process of a sandbox"));
    }
    run_sandbox(take_files(&words)?)
}

fn run_sandbox([lease, output, mut outcome]: [File; 3]) -> io::Result<()> {
    // Commands run as the same user. This keeps them from tracing the guest or opening its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let transport = Transport::take_stdio()?;
    umask(Mode::WGRP | Mode::WOTH);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let (listener, (accepted, streams)) = (Listener::default(), mpsc::unbounded_channel());
        let backlog = listener.backlog();
        spawn_local(transport.serve(listener, accepted));
        let ended = live(streams, lease, TailWriter::new(output)).await?;
        outcome.write_all(&to_json(&ended))?;
        let _ = timeout(BACKLOG_TIMEOUT, backlog.until_sent()).await;
        Ok(())
    })
}

/// The lease, the output and the outcome.
fn take_files(words: &[OsString]) -> io::Result<[File; 3]> {
    if let [word, folder] = words
        && word == OPEN_WORD
    {
        let open = |name, writes| File::options().read(true).write(writes).open(Path::new(folder).join(name));
        return Ok([open(LEASE_FILE, false)?, open(OUTPUT_FILE, true)?, open(OUTCOME_FILE, true)?]);
    }
    drop(inherit(PROGRAM_FD)?);
    Ok([inherit(LEASE_FD)?, inherit(OUTPUT_FD)?, inherit(OUTCOME_FD)?].map(File::from))
}

async fn live(
    mut streams: mpsc::UnboundedReceiver<Stream>,
    lease: File,
    output: TailWriter,
) -> io::Result<Outcome> {
    // If the agent dies before it has activated this sandbox, the handover breaks, and the sandbox ends here.
    let mut handover = BufReader::new(streams.recv().await.ok_or(ErrorKind::NotConnected)?);
    let mut line = String::new();
    handover.read_line(&mut line).await?;
    let setup: Setup = serde_json::from_str(&line)?;
    if !setup.has_image {
        root::make_bare()?;
    }

    let processes = Rc::new(Processes::new(&setup, lease));
    let mut children = signal(SignalKind::child())?;
    let reaper = Rc::clone(&processes);
    spawn_local(async move {
        while children.recv().await.is_some() {
            reaper.reap();
        }
    });
    spawn_local(serve(streams, Rc::clone(&processes)));

    if setup.awaits_files {
        handover.read_exact(&mut [0; BEGIN.len()]).await?;
    }
    root::finish(&setup);
    processes.trust(setup.trust.as_ref(), setup.startup.is_some());
    // The word must have left before the command can end the sandbox. An agent that has died by now adopts it later.
    if handover.write_all(READY).await.is_ok() {
        let _ = handover.shutdown().await;
    }
    drop((handover, line));
    let main = async {
        processes.until_running().await;
        processes.start_service(setup.startup.as_ref()).await;
        let main = (!setup.command.is_empty()).then(|| processes.start_main(&setup.command));
        let outcome = follow_main(main, output).await;
        // Restored processes can run for a moment before their activation, and an end then would fail the restore.
        while processes.follow_lease().is_ok_and(|lease| lease.is_blank()) {
            sleep(ACTIVATION_POLL_INTERVAL).await;
        }
        outcome
    };
    tokio::select! {
        outcome = main => Ok(outcome),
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
