//! Holds a sandbox still with `SIGSTOP`, where there is no freezer. A process can undo that with a timer, so
//! at the end this checks that none has run.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rustix::process::Signal;

use super::table;

const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_RETRY_DELAY: Duration = Duration::from_millis(5);
const WILL_NOT_STOP: &str =
    "a process in it will not stay stopped: end that process, or use a worker with cgroups";

#[derive(PartialEq)]
struct Thread {
    folder: PathBuf,
    state: String,
    /// How often the thread has left a CPU.
    switches: u64,
}

/// The processes that were stopped here, oldest first.
struct Stopped(Vec<u32>);

/// Calls `say_still`, and returns once standard input has ended.
pub(super) fn run(say_still: impl FnOnce() -> io::Result<()>) -> anyhow::Result<()> {
    let (mut stopped, give_up_at) = (Stopped(Vec::new()), Instant::now() + STOP_TIMEOUT);
    let still = loop {
        stopped.stop_the_rest();
        let before = threads();
        std::thread::sleep(STOP_RETRY_DELAY);
        // The parent of a `vfork` waits in state D for a child that is stopped.
        if before.iter().all(|thread| !matches!(&*thread.state, "R" | "S")) && before == threads() {
            break before;
        }
        ensure!(Instant::now() < give_up_at, WILL_NOT_STOP);
    };
    say_still()?;
    io::stdin().read_to_end(&mut Vec::new())?;
    ensure!(threads() == still, WILL_NOT_STOP);
    Ok(())
}

fn threads_of(pid: u32) -> impl Iterator<Item = Thread> {
    table::threads_of(pid).map(|folder| {
        let status = table::read(folder.join("status"));
        let switches = table::number(&status, "voluntary_ctxt_switches:")
            + table::number(&status, "nonvoluntary_ctxt_switches:");
        Thread { folder, state: table::word(&status, "State:").unwrap_or_default().to_owned(), switches }
    })
}

fn threads() -> Vec<Thread> {
    table::pids().into_iter().flat_map(threads_of).collect()
}

impl Stopped {
    /// A process that was stopped before is left alone, and so stays stopped afterwards.
    fn stop_the_rest(&mut self) {
        for pid in table::pids() {
            if threads_of(pid).any(|thread| matches!(&*thread.state, "R" | "S" | "D")) {
                table::signal(pid, Signal::STOP);
                self.0.push(pid);
            }
        }
        self.0.sort_unstable();
        self.0.dedup();
    }
}

impl Drop for Stopped {
    /// Children first: a shell that saw its job stopped would take the terminal back.
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|pid| table::signal(*pid, Signal::CONT));
    }
}
