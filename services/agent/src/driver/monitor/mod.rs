//! Stands in for cgroups on a worker that has none. Each sandbox gets a monitor: a process outside it, which outlives
//! the agent and holds it to its memory and its processes. Another such process holds it still for a snapshot.
//!
//! This file is the agent's side, and `process` is the other.

mod buffers;
mod hold;
mod memory;
mod process;
mod table;

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use tokio::io::AsyncReadExt;
use tokio::process::Child;
use tokio::time::timeout;

use super::child;
use super::enclosure::Pidfd;
use super::folder::Folder;
use super::pipes::STEP_TIMEOUT;
use super::program::OWN_PROGRAM;
use super::runtime::spawn_with_pipes;
pub use process::run_monitor;

/// A pidfd of the guest.
const GUEST_FD: RawFd = 3;
/// The file of [`Readings`]. The monitor also holds a lock on it, which shows that it lives.
const READINGS_FD: RawFd = 4;
/// In place of a limit, it asks that the sandbox be held still until standard input ends.
const HOLD_WORD: &str = "hold";
const READY: u8 = b'\n';
const MAX_COMPLAINT_BYTES: u64 = 4096;

/// Four little-endian numbers, which the monitor rewrites in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Readings {
    pub kills_for_memory: u64,
    /// How often it was found at its limit of processes.
    pub times_at_task_limit: u64,
    pub memory_bytes: u64,
    pub tasks: u64,
}

impl Readings {
    pub fn of(folder: &Folder) -> Self {
        folder.open_readings().map(|file| Self::read(&file)).unwrap_or_default()
    }

    fn read(file: &File) -> Self {
        let mut numbers = [[0; 8]; 4];
        // The file is empty until the monitor has started.
        let _ = file.read_exact_at(numbers.as_flattened_mut(), 0);
        let [kills_for_memory, times_at_task_limit, memory_bytes, tasks] = numbers.map(u64::from_le_bytes);
        Self { kills_for_memory, times_at_task_limit, memory_bytes, tasks }
    }

    fn write(self, file: &File) -> io::Result<()> {
        let numbers = [self.kills_for_memory, self.times_at_task_limit, self.memory_bytes, self.tasks];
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
        let mut holder = spawn(folder, guest, HOLD_WORD, None)?;
        until_ready(&mut holder).await.map(|()| Self(holder))
    }

    /// Fails if any process has run meanwhile.
    pub async fn end(self) -> anyhow::Result<()> {
        let ended = self.0.wait_with_output().await?;
        ensure!(ended.status.success(), "{}", complaint_in(&ended.stderr));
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
    Ok(spawn_with_pipes(command)?)
}

async fn until_ready(child: &mut Child) -> anyhow::Result<()> {
    let stdout = child.stdout.as_mut().context("the monitor has no output")?;
    let answer = timeout(STEP_TIMEOUT, stdout.read_u8()).await.context("the monitor is stuck")?;
    if answer.is_ok_and(|answer| answer == READY) {
        return Ok(());
    }
    let mut said = Vec::new();
    if let Some(stderr) = child.stderr.take() {
        stderr.take(MAX_COMPLAINT_BYTES).read_to_end(&mut said).await?;
    }
    bail!("{}", complaint_in(&said))
}

fn complaint_in(said: &[u8]) -> String {
    match String::from_utf8_lossy(said).trim() {
        "" => "the monitor was killed".to_owned(),
        complaint => complaint.trim_start_matches("sandfleet: ").to_owned(),
    }
}
