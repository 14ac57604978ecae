//! One bubblewrap sandbox: starting it, finding it again, and removing it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sandfleet_events::SandboxSpec;
use sandfleet_events::agent::Cause;
use sandfleet_guest::handover::{Outcome, READY, Setup};
use serde::Deserialize;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::time::timeout;

use super::cgroups::Cgroup;
use super::command::Launcher;
use super::folder::{Folder, Record};
use crate::driver::{Exit, Lease, Sandbox, Tag};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long bubblewrap gets to explain a failure, or to exit after its guest.
const LAST_WORDS: Duration = Duration::from_secs(2);
const MAX_SAID_BYTES: u64 = 4096;
const KILLED: i32 = 128 + 9;

pub(crate) struct BubblewrapSandbox {
    folder: Folder,
    record: Record,
    /// A pidfd. It turns readable once the guest, and with it every process in the sandbox, is gone.
    guest: Option<AsyncFd<OwnedFd>>,
    /// None if an earlier run of the agent started it.
    bwrap: Option<Child>,
}

#[derive(Deserialize)]
struct Info {
    #[serde(rename = "child-pid")]
    child_pid: i32,
}

#[expect(unsafe_code, reason = "tokio has no safe way to wait on a pidfd")]
fn watch(pid: i32) -> io::Result<AsyncFd<OwnedFd>> {
    let pid = Pid::from_raw(pid).filter(|_| pid > 1).ok_or(io::ErrorKind::InvalidData)?;
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    // SAFETY: an `OwnedFd` stays open, under one number, for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

async fn read_all(source: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_SAID_BYTES).read_to_end(&mut bytes).await?;
    Ok(bytes)
}

impl BubblewrapSandbox {
    pub(super) async fn start(
        folder: Folder,
        launcher: &Arc<Launcher>,
        cgroup: Option<Cgroup>,
        tag: &Tag,
        lease: Lease,
        spec: &SandboxSpec,
    ) -> anyhow::Result<Self> {
        let record = Record { tag: tag.clone(), cgroup };
        let mut sandbox = Self { folder, record, guest: None, bwrap: None };
        let setup = Setup { command: spec.command.clone(), env: spec.env.expose().clone() };
        let launched = timeout(START_TIMEOUT, sandbox.launch(launcher, lease, &setup)).await;
        let Err(error) = launched.unwrap_or_else(|_| Err(anyhow!("it did not start in {START_TIMEOUT:?}")))
        else {
            return Ok(sandbox);
        };
        sandbox.kill().await;
        let complaint = sandbox.read_complaint().await.unwrap_or_else(|| format!("{error:#}"));
        // A claim too small to hold the guest is no fault of this worker's, so it ends as out of memory.
        if sandbox.ran_out_of_memory() {
            return Ok(sandbox);
        }
        sandbox.remove().await;
        Err(anyhow!(complaint))
    }

    async fn launch(&mut self, launcher: &Arc<Launcher>, lease: Lease, setup: &Setup) -> anyhow::Result<()> {
        let (info, info_for_bwrap) = io::pipe()?;
        let (launcher, folder, record) = (Arc::clone(launcher), self.folder.clone(), self.record.clone());
        let spawn = move || {
            let files = folder.create(&record, lease).context("cannot write the sandbox's folder")?;
            let doors = record
                .cgroup
                .as_ref()
                .map(|cgroup| cgroup.create(record.tag.size).and_then(|()| cgroup.doors()));
            let command = launcher.command(
                &record.tag,
                files,
                info_for_bwrap.into(),
                doors.transpose()?.unwrap_or_default(),
            )?;
            tokio::process::Command::from(command).spawn().context("cannot run bwrap")
        };
        let bwrap = self.bwrap.insert(tokio::task::spawn_blocking(spawn).await??);
        let (mut stdin, mut stdout) =
            bwrap.stdin.take().zip(bwrap.stdout.take()).context("bwrap has no pipes")?;

        let info = read_all(pipe::Receiver::from_owned_fd(info.into())?).await?;
        let Info { child_pid } = serde_json::from_slice(&info).context("bwrap made no sandbox")?;
        self.guest = Some(watch(child_pid)?);
        // The guest runs nothing before it has its setup, so it never runs unrecorded.
        self.folder.write_pid(child_pid)?;
        stdin.write_all(&serde_json::to_vec(setup)?).await?;
        drop(stdin);
        let mut answer = [0; READY.len()];
        ensure!(
            stdout.read_exact(&mut answer).await.is_ok() && answer == READY,
            "the guest ended before it was ready"
        );
        bwrap.stderr = None;
        Ok(())
    }

    async fn read_complaint(&mut self) -> Option<String> {
        let said = timeout(LAST_WORDS, read_all(self.bwrap.as_mut()?.stderr.take()?)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty())
    }

    pub(super) fn find(folder: Folder, record: &Record) -> io::Result<Self> {
        let guest = match folder.read_pid().map(watch) {
            // The lock is checked after the pidfd is open, which proves that the pid was still the guest's.
            Some(opened) if folder.has_living_guest() => Some(opened?),
            _ => None,
        };
        Ok(Self { folder, record: record.clone(), guest, bwrap: None })
    }

    pub(super) fn is_running(&self) -> bool {
        self.guest.is_some()
    }

    fn ran_out_of_memory(&self) -> bool {
        self.record.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory)
    }

    async fn kill(&mut self) {
        if let Some(guest) = &self.guest {
            // It fails only if the guest is gone already.
            let _ = pidfd_send_signal(guest, Signal::KILL);
        }
        self.ended().await;
        if let Some(bwrap) = &mut self.bwrap
            && timeout(LAST_WORDS, bwrap.wait()).await.is_err()
        {
            let _ = bwrap.kill().await;
        }
    }

    fn explain_exit(&self) -> Exit {
        let output = self.folder.read_output().unwrap_or_default();
        let (exit_code, message, cause) = match self.folder.read_outcome() {
            None | Some(Outcome::Exited { exit_code: KILLED, .. }) if self.ran_out_of_memory() => {
                let message = format!(
                    "it needed more than its {} MiB: raise memory_mib",
                    self.record.tag.size.memory_mib
                );
                (Some(KILLED), Some(message), Some(Cause::OutOfMemory))
            }
            Some(Outcome::Exited { exit_code, message }) => (Some(exit_code), message, None),
            Some(Outcome::Expired) => (None, None, Some(Cause::Expired)),
            None => (None, Some("its guest was killed from outside".to_owned()), Some(Cause::Vanished)),
        };
        Exit { exit_code, message, cause, output }
    }
}

impl Sandbox for BubblewrapSandbox {
    fn set_lease(&mut self, lease: Lease) -> io::Result<()> {
        self.folder.write_lease(lease)
    }

    async fn ended(&mut self) {
        if let Some(guest) = &self.guest {
            let _ = guest.readable().await;
        }
    }

    async fn remove(mut self) -> Exit {
        self.kill().await;
        let exit = self.explain_exit();
        if let Some(cgroup) = &self.record.cgroup {
            cgroup.remove().await;
        }
        self.folder.remove();
        exit
    }
}
