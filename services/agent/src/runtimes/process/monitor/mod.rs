//! Stands in for cgroups on a worker that has none. Each sandbox gets a monitor: a process outside it, which outlives
//! the agent and holds it to its memory and its processes. Another such process holds it still for a snapshot.
//!
//! This file is the agent's side, and `process` is the other.

mod buffers;
mod memory;
mod process;
mod stop;
mod table;

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use tokio::process::Child;
use tokio::time::timeout;

use super::folder::Folder;
use super::pidfd::Pidfd;
use crate::child::{self, OWN_PROGRAM};
use crate::guest::STEP_TIMEOUT;
pub use process::run_monitor;

/// A pidfd of the guest.
const GUEST_FD: RawFd = 3;
/// The file of [`Readings`]. The monitor also holds a lock on it, which shows that it lives.
const READINGS_FD: RawFd = 4;
/// In place of a limit, this word asks that the sandbox be held still until standard input ends.
const HOLD_WORD: &str = "hold";

/// Five little-endian numbers, which the monitor rewrites in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Readings {
    pub kills_for_memory: u64,
    /// How often the sandbox was found at its limit of processes.
    pub times_at_task_limit: u64,
    pub memory_bytes: u64,
    pub tasks: u64,
    /// What the sandbox's processes have used so far.
    pub cpu_millis: u64,
}

impl Readings {
    pub fn of(folder: &Folder) -> Self {
        folder.open_readings().map(|file| Self::read(&file)).unwrap_or_default()
    }

    fn read(file: &File) -> Self {
        let mut numbers = [[0; 8]; 5];
        // The file is empty until the monitor has started, and that of an earlier release writes four numbers.
        let _ = file.read_exact_at(numbers.as_flattened_mut(), 0);
        let [kills_for_memory, times_at_task_limit, memory_bytes, tasks, cpu_millis] =
            numbers.map(u64::from_le_bytes);
        Self { kills_for_memory, times_at_task_limit, memory_bytes, tasks, cpu_millis }
    }

    fn write(self, file: &File) -> io::Result<()> {
        let numbers =
            [self.kills_for_memory, self.times_at_task_limit, self.memory_bytes, self.tasks, self.cpu_millis];
        file.write_all_at(numbers.map(u64::to_le_bytes).as_flattened(), 0)
    }
}

/// Starts the sandbox's monitor, unless it has one. The future returns once the limits hold.
pub(super) fn ensure_running(
    folder: &Folder,
    guest: &Pidfd,
    memory_mib: u32,
) -> impl Future<Output = anyhow::Result<()>> + use<> {
    let started = folder.create_readings().map_err(anyhow::Error::from).and_then(|readings| {
        if readings.try_lock().is_err() {
            return Ok(None);
        }
        spawn(folder, guest, &memory_mib.to_string(), Some(readings)).map(Some)
    });
    async {
        let ready = async {
            match started? {
                Some(mut monitor) => until_ready(&mut monitor).await,
                None => Ok(()),
            }
        };
        ready.await.context("cannot limit its memory and processes")
    }
}

/// Every process of the sandbox is stopped until this is dropped, or the agent dies.
pub(super) struct Stopped(Child);

impl Stopped {
    pub async fn begin(folder: &Folder, guest: &Pidfd) -> anyhow::Result<Self> {
        let mut stopper = spawn(folder, guest, HOLD_WORD, None)?;
        until_ready(&mut stopper).await.map(|()| Self(stopper))
    }

    /// Fails if any process has run meanwhile.
    pub async fn end(self) -> anyhow::Result<()> {
        let ended = self.0.wait_with_output().await?;
        ensure!(
            ended.status.success(),
            "{}",
            child::complaint_in(&ended.stderr).as_deref().unwrap_or("the monitor was killed")
        );
        Ok(())
    }
}

fn spawn(folder: &Folder, guest: &Pidfd, task: &str, readings: Option<File>) -> anyhow::Result<Child> {
    let pid = folder.read_pid().context("its guest has ended")?;
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0("sandfleet").args(["monitor", &pid.to_string(), task]);
    let readings = readings.map(|file| (READINGS_FD, OwnedFd::from(file)));
    let inherited = [(GUEST_FD, guest.get_ref().try_clone()?)].into_iter().chain(readings);
    child::detach(&mut command, Vec::new(), inherited)?;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(tokio::process::Command::from(command).spawn()?)
}

async fn until_ready(monitor: &mut Child) -> anyhow::Result<()> {
    timeout(STEP_TIMEOUT, child::until_ready(monitor, "the monitor")).await.context("the monitor is stuck")?
}
