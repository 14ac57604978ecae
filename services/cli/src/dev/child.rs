//! A child process that cannot outlive `dev`.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal};
use sandfleet_bus::internal::Backoff;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{Instant, sleep_until, timeout};

const FIRST_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(5);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Child {
    pub name: String,
    process: tokio::process::Child,
    /// Differs from the first command where that picked a free port.
    restart_command: Command,
    started: Instant,
    backoff: Backoff,
}

impl Child {
    /// Must run on the main thread: the kernel ties the child to the thread that starts it.
    pub fn spawn(name: impl Into<String>, command: Command) -> anyhow::Result<Self> {
        let name = name.into();
        let mut command = tied_to_this_process(command);
        let process = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self {
            name,
            process,
            restart_command: command,
            started: Instant::now(),
            backoff: Backoff::new(FIRST_RESTART_DELAY, MAX_RESTART_DELAY),
        })
    }

    pub fn restart_with(&mut self, command: Command) {
        self.restart_command = tied_to_this_process(command);
    }

    /// None while the child is down.
    pub fn pid(&self) -> Option<u32> {
        self.process.id()
    }

    /// The line that the child prints when it is up.
    pub async fn announcement<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let stdout = self.process.stdout.take().context("its output has been read")?;
        let line = BufReader::new(stdout).lines().next_line().await?;
        Ok(serde_json::from_str(
            &line.with_context(|| format!("{} did not start, for the reason above", self.name))?,
        )?)
    }

    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.process.wait().await
    }

    /// Returns once the child has exited and been started again. Quick exits lengthen the delay. Safe to cancel.
    pub async fn restart_after_exit(&mut self) -> anyhow::Result<()> {
        let was_running = self.pid().is_some();
        let status = self.exited().await?;
        if was_running {
            tracing::warn!("{} has stopped ({status}), and is started again", self.name);
            if self.started.elapsed() > MAX_RESTART_DELAY {
                self.backoff.reset();
            }
            self.started = Instant::now() + self.backoff.next_delay();
        }
        sleep_until(self.started).await;
        self.process =
            self.restart_command.spawn().with_context(|| format!("cannot start {} again", self.name))?;
        Ok(())
    }

    pub async fn stop(&mut self) {
        if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = kill_process(pid, Signal::TERM);
        }
        if timeout(STOP_TIMEOUT, self.exited()).await.is_err() {
            let _ = self.process.kill().await;
        }
    }
}

#[expect(unsafe_code, reason = "only code between fork and exec can ask for a signal at the parent's death")]
fn tied_to_this_process(mut command: Command) -> Command {
    let parent = getpid();
    let tie = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: `tie` makes only system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(tie) };
    // A group of its own, so that Ctrl-C reaches `dev` alone, which stops its children in order.
    command.process_group(0).kill_on_drop(true).stdin(Stdio::null()).stdout(Stdio::piped());
    command
}
