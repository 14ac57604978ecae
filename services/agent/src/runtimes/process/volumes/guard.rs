//! Holds a sandbox to the size of a volume that it can write: the mount is read-only while the volume is over it.
//!
//! The kernel refuses that while a file is open for writing, so the guest is asked to stop the writers. Nothing is taken
//! on its word. If the mount stays writable and the volume goes on growing, the sandbox is ended.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use hyper::Method;
use rustix::process::{Signal, pidfd_send_signal};
use sandfleet_events::{MountedVolume, SandboxUid};
use sandfleet_guest_protocol::FileQuery;
use sandfleet_guest_protocol::handover::{KILLED, Outcome};
use sandfleet_guest_protocol::mounts::{MountStep, STOP_WRITERS_PATH};
use tokio::time::{Instant, sleep};

use super::namespace::MountNamespace;
use crate::machine::Machine;
use crate::runtimes::process::handles::Handles;
use crate::runtimes::process::launcher::Profile;
use crate::runtimes::process::pidfd::is_alive;
use crate::volumes::{Level, Volume, cost_of};

/// A volume is looked at again before a writer of this speed could have filled it.
const FASTEST_BYTES_PER_SECOND: f64 = (2_u64 << 30) as f64;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(25);
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
const FROZEN_INTERVAL: Duration = Duration::from_millis(100);
const STOP_INTERVAL: Duration = Duration::from_millis(5);
const WRITERS_TIMEOUT: Duration = Duration::from_secs(5);

struct Guard {
    profile: &'static Profile,
    uid: SandboxUid,
    mount: MountedVolume,
    volume: Arc<Volume>,
    /// None until the mount has been looked at.
    is_read_only: Option<bool>,
    mount_id: Option<u64>,
    /// The first failure to make it read-only, and the level then.
    overrun: Option<(Instant, Level)>,
    last_walk: Option<Instant>,
}

/// They end with the sandbox.
pub(in crate::runtimes::process) fn spawn_guards(
    profile: &'static Profile,
    machine: &Machine,
    uid: SandboxUid,
    sandbox: &Arc<Handles>,
) {
    for mount in sandbox.volumes.iter().filter(|mount| !mount.read_only) {
        let Some((store, pin)) = machine.volumes.as_ref().zip(mount.pin) else {
            tracing::warn!(%uid, "a sandbox has volume {}, whose size this agent cannot enforce without --volumes", mount.name);
            continue;
        };
        let guard = Guard {
            profile,
            uid,
            mount: mount.clone(),
            volume: store.volume(pin),
            is_read_only: None,
            mount_id: None,
            overrun: None,
            last_walk: None,
        };
        tokio::spawn(guard.watch(Arc::downgrade(sandbox)));
    }
}

impl Guard {
    async fn watch(mut self, sandbox: Weak<Handles>) {
        let (mut interval, mut has_failed) = (SHORTEST_INTERVAL, false);
        while let Some(sandbox) =
            sandbox.upgrade().filter(|sandbox| sandbox.guest.as_ref().is_some_and(is_alive))
        {
            if sandbox.folder.read_lease().is_ok_and(|lease| lease.is_frozen()) {
                self.overrun = None;
                interval = interval.max(FROZEN_INTERVAL);
            } else {
                let outcome = self.check(&sandbox).await;
                if !has_failed && let Err(error) = &outcome {
                    tracing::warn!(uid = %self.uid, "cannot hold a sandbox to the size of volume {}: {error:#}", self.mount.name);
                }
                has_failed = outcome.is_err();
                interval = outcome.unwrap_or(if self.overrun.is_some() {
                    SHORTEST_INTERVAL
                } else {
                    LONGEST_INTERVAL
                });
            }
            drop(sandbox);
            sleep(interval).await;
        }
        self.volume.set_unlinked(self.uid, 0);
    }

    /// Gives the time until the next check.
    async fn check(&mut self, sandbox: &Handles) -> anyhow::Result<Duration> {
        let level = self.volume.level().await?;
        sandbox.set_volume_message(&self.mount.name, level.is_over().then(|| self.describe(level)));
        if self.is_read_only != Some(level.is_over()) {
            self.is_read_only = None;
            let switched = self.set_read_only(sandbox, level.is_over()).await;
            match switched.is_err() && level.is_over() {
                true => self.note_overrun(sandbox, level),
                false => self.overrun = None,
            }
            switched?;
            self.is_read_only = Some(level.is_over());
        }
        if let Some(mount_id) = self.mount_id
            && self.last_walk.replace(level.walked_at) != Some(level.walked_at)
        {
            let processes = processes_of(sandbox);
            let bytes = self.volume.inspect(move |_| Ok(unlinked_bytes(&processes, mount_id))).await?;
            self.volume.set_unlinked(self.uid, bytes);
        }
        let Some(room) = level.limit_bytes.checked_sub(level.used_bytes) else { return Ok(LONGEST_INTERVAL) };
        Ok(Duration::from_secs_f64(room as f64 / FASTEST_BYTES_PER_SECOND)
            .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
    }

    fn describe(&self, level: Level) -> String {
        let name = &self.mount.name;
        match level.is_unknown() {
            true => format!(
                "volume {name} is read-only, since a folder in it is closed to the worker or over 256 deep"
            ),
            false => format!(
                "volume {name} is over its {} MiB, and read-only until files are deleted with `sandfleet volume rm`",
                self.volume.pin.size_mib
            ),
        }
    }

    async fn set_read_only(&mut self, sandbox: &Handles, read_only: bool) -> anyhow::Result<()> {
        // No dump may see the mount change.
        let _still = sandbox.saving.lock().await;
        let namespace = MountNamespace::open(self.profile, &sandbox.folder, sandbox.cgroup.as_ref())?;
        let found = namespace.find(self.volume.pin.uid)?.context("its mount is gone")?;
        self.mount_id = Some(found.id);
        if found.is_read_only == read_only {
            return Ok(());
        }
        let step = MountStep::SetReadOnly { target: found.point, mount_id: found.id, read_only };
        tokio::select! {
            changed = namespace.change(vec![step]) => changed,
            never = stop_writers(sandbox, &self.mount.path), if read_only => match never {},
        }
    }

    fn note_overrun(&mut self, sandbox: &Handles, level: Level) {
        let (since, first) = *self.overrun.get_or_insert((Instant::now(), level));
        if since.elapsed() < WRITERS_TIMEOUT || (level.used_bytes <= first.used_bytes && !level.is_unknown())
        {
            return;
        }
        let message =
            format!("volume {} is over its size, and the sandbox went on writing to it", self.mount.name);
        let _ = sandbox.folder.write_outcome(&Outcome::Exited { exit_code: KILLED, message: Some(message) });
        if let Some(guest) = &sandbox.guest {
            let _ = pidfd_send_signal(guest, Signal::KILL);
        }
    }
}

async fn stop_writers(sandbox: &Handles, path: &str) -> Infallible {
    let route = FileQuery { path: Some(path.to_owned()), ..FileQuery::default() }.at(STOP_WRITERS_PATH);
    loop {
        // A write that is about to end can do so.
        sleep(STOP_INTERVAL).await;
        let _ = sandbox.ask_guest(Method::POST, &route).await;
    }
}

/// Their folders in a `/proc`.
fn processes_of(sandbox: &Handles) -> Vec<PathBuf> {
    if let Some(cgroup) = &sandbox.cgroup {
        return cgroup.members().into_iter().map(|pid| format!("/proc/{pid}").into()).collect();
    }
    let own = sandbox.folder.read_pid().and_then(|pid| fs::read_dir(format!("/proc/{pid}/root/proc")).ok());
    own.into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// What the deleted files take that these processes have open on this mount.
fn unlinked_bytes(processes: &[PathBuf], mount_id: u64) -> u64 {
    let mut counted = HashSet::new();
    let mut size_of = |process: &Path, descriptor: fs::DirEntry| {
        let name = fs::read_link(descriptor.path()).ok()?;
        name.as_os_str().as_encoded_bytes().strip_suffix(b" (deleted)")?;
        let info = fs::read_to_string(process.join("fdinfo").join(descriptor.file_name())).ok()?;
        info.lines()
            .find(|line| line.strip_prefix("mnt_id:").is_some_and(|id| id.trim().parse() == Ok(mount_id)))?;
        let file = fs::metadata(descriptor.path()).ok()?;
        (file.nlink() == 0 && counted.insert(file.ino())).then(|| cost_of(file.blocks().saturating_mul(512)))
    };
    let mut bytes = 0_u64;
    for process in processes {
        for descriptor in fs::read_dir(process.join("fd")).into_iter().flatten().flatten() {
            bytes = bytes.saturating_add(size_of(process, descriptor).unwrap_or(0));
        }
    }
    bytes
}
