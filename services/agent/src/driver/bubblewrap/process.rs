//! One bubblewrap sandbox: starting it, finding it again, and removing it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};
use sandfleet_events::SandboxSpec;
use sandfleet_events::agent::Cause;
use sandfleet_guest::handover::{Outcome, READ_LEASE_PATH, READY, Setup};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::cgroups::Cgroup;
use super::command::Launcher;
use super::folder::{Folder, Record};
use crate::driver::{Exit, Lease, Sandbox, Tag};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long bubblewrap gets to explain a failure or to exit after its guest, and the guest to answer.
const PATIENCE: Duration = Duration::from_secs(2);
const SETTLE_PAUSE: Duration = Duration::from_millis(10);
const MAX_SAID_BYTES: u64 = 4096;
const KILLED: i32 = 128 + 9;

pub(crate) struct BubblewrapSandbox {
    folder: Folder,
    record: Record,
    /// A pidfd. It turns readable once the guest, and with it every process in the sandbox, is gone.
    guest: Option<AsyncFd<OwnedFd>>,
    /// None if an earlier run of the agent started it.
    bwrap: Option<Child>,
    may_be_paused: bool,
}

#[expect(unsafe_code, reason = "tokio has no safe way to wait on a pidfd")]
fn watch(pid: i32) -> io::Result<AsyncFd<OwnedFd>> {
    let pid = Pid::from_raw(pid).filter(|_| pid > 1).ok_or(io::ErrorKind::InvalidData)?;
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    // SAFETY: an `OwnedFd` stays open, under one number, for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

/// None if the guest is gone.
fn watch_guest(folder: &Folder) -> io::Result<Option<AsyncFd<OwnedFd>>> {
    // The lock is checked after the pidfd is open, which proves that the pid was still the guest's.
    folder.read_pid().map(watch).filter(|_| folder.has_living_guest()).transpose()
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
        let mut sandbox = Self { folder, record, guest: None, bwrap: None, may_be_paused: false };
        let setup =
            Setup { command: spec.command.clone(), env: spec.env.expose().clone(), ..Setup::default() };
        let launched = timeout(START_TIMEOUT, sandbox.launch(launcher, lease, &setup)).await;
        let Err(error) = launched.unwrap_or_else(|_| Err(anyhow!("it did not start in {START_TIMEOUT:?}")))
        else {
            return Ok(sandbox);
        };
        sandbox.kill().await;
        // A claim too small to hold the guest is no fault of this worker's, so it ends as out of memory.
        if sandbox.ran_out_of_memory() {
            return Ok(sandbox);
        }
        let complaint = sandbox.read_complaint().await.unwrap_or_else(|| format!("{error:#}"));
        sandbox.remove().await;
        Err(anyhow!(complaint))
    }

    async fn launch(&mut self, launcher: &Arc<Launcher>, lease: Lease, setup: &Setup) -> anyhow::Result<()> {
        let (launcher, folder, record) = (Arc::clone(launcher), self.folder.clone(), self.record.clone());
        let spawn = move || {
            let files = folder.create(&record, lease).context("cannot write the sandbox's folder")?;
            let doors = record
                .cgroup
                .as_ref()
                .map(|cgroup| cgroup.create(record.tag.limits()).and_then(|()| cgroup.doors()));
            let command = launcher.command(&record.tag, files, doors.transpose()?.unwrap_or_default())?;
            tokio::process::Command::from(command).spawn().context("cannot run bwrap")
        };
        let bwrap = self.bwrap.insert(tokio::task::spawn_blocking(spawn).await??);
        let (mut stdin, mut stdout) =
            bwrap.stdin.take().zip(bwrap.stdout.take()).context("bwrap has no pipes")?;

        stdin.write_all(&serde_json::to_vec(setup)?).await?;
        drop(stdin);
        let mut answer = [0; READY.len()];
        ensure!(
            stdout.read_exact(&mut answer).await.is_ok() && answer == READY,
            "the guest ended before it was ready"
        );
        bwrap.stderr = None;
        // From here on the command may have run, so the start cannot fail.
        self.guest = watch_guest(&self.folder).unwrap_or_else(|error| {
            tracing::warn!(uid = %self.record.tag.uid, "cannot watch a guest, so its sandbox is ended: {error}");
            None
        });
        Ok(())
    }

    async fn read_complaint(&mut self) -> Option<String> {
        let (mut stderr, mut said) = (self.bwrap.as_mut()?.stderr.take()?.take(MAX_SAID_BYTES), Vec::new());
        timeout(PATIENCE, stderr.read_to_end(&mut said)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty())
    }

    pub(super) async fn find(folder: Folder, record: &Record, lease: Lease) -> io::Result<Self> {
        // The last run may have died so lately that bubblewrap is still starting.
        let settling = async {
            while folder.has_living_guest() && folder.read_pid().is_none() {
                sleep(SETTLE_PAUSE).await;
            }
        };
        let _ = timeout(PATIENCE, settling).await;
        Ok(Self {
            guest: watch_guest(&folder)?,
            folder,
            record: record.clone(),
            bwrap: None,
            may_be_paused: lease.is_paused,
        })
    }

    pub(super) fn is_running(&self) -> bool {
        self.guest.is_some()
    }

    async fn have_guest_read_lease(&self) -> io::Result<()> {
        const AGREED: &[u8] = b"HTTP/1.1 200";
        let (mut socket, mut answer) = (self.folder.connect().await?, [0; AGREED.len()]);
        socket
            .write_all(format!("POST {READ_LEASE_PATH} HTTP/1.1\r\nhost: guest\r\n\r\n").as_bytes())
            .await?;
        socket.read_exact(&mut answer).await?;
        if answer == AGREED { Ok(()) } else { Err(io::Error::other("the guest cannot read its lease")) }
    }

    fn ran_out_of_memory(&self) -> bool {
        self.record.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory)
    }

    async fn kill(&mut self) {
        if self.guest.is_none() {
            self.guest = watch_guest(&self.folder).unwrap_or_default();
        }
        if let Some(guest) = &self.guest {
            // It fails only if the guest is gone already.
            let _ = pidfd_send_signal(guest, Signal::KILL);
        }
        self.ended().await;
        if let Some(bwrap) = &mut self.bwrap
            && timeout(PATIENCE, bwrap.wait()).await.is_err()
            && let Some(group) = bwrap.id().and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            // It is stuck in its set-up, and any child that it has is still in its group.
            let _ = kill_process_group(group, Signal::KILL);
            let _ = bwrap.wait().await;
        }
    }

    fn explain_exit(&self) -> Exit {
        let output = self.folder.read_output().unwrap_or_default();
        let (exit_code, message, cause) = match self.folder.read_outcome() {
            None | Some(Outcome::Exited { exit_code: KILLED, .. }) if self.ran_out_of_memory() => {
                let message = format!(
                    "it needed more than its {} MiB: raise {}",
                    self.record.tag.limits().memory_mib,
                    self.record.tag.memory_max_mib.map_or("memory_mib", |_| "memory_max_mib")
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
    async fn set_lease(&mut self, lease: Lease) -> io::Result<()> {
        self.folder.write_lease(lease)?;
        // The guest finds a new deadline by itself in time, so a renewal does not depend on its answer.
        self.may_be_paused |= lease.is_paused;
        if self.may_be_paused {
            timeout(PATIENCE, self.have_guest_read_lease()).await??;
            self.may_be_paused = lease.is_paused;
        }
        Ok(())
    }

    async fn ended(&mut self) {
        if let Some(guest) = &self.guest {
            let _ = guest.readable().await;
        }
    }

    async fn remove(mut self) -> Exit {
        self.kill().await;
        let exit = self.explain_exit();
        if let Some(cgroup) = &self.record.cgroup
            && let Err(error) = cgroup.remove().await
        {
            // The folder is the only record of the cgroup, and lets the next run try again.
            tracing::warn!(uid = %self.record.tag.uid, "cannot remove a sandbox's cgroup: {error}");
        } else {
            self.folder.remove();
        }
        exit
    }
}
