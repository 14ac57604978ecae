//! A real sandbox that has been activated: its lease, its pauses and its end.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Context;
use bytes::Bytes;
use hyper::Method;
use sandfleet_events::Uid;
use sandfleet_events::agent::Cause;
use sandfleet_guest::handover::{Outcome, READ_LEASE_PATH};
use tokio::time::timeout;

use super::cgroups::Cgroup;
use super::enclosure::{Enclosure, PATIENCE, Pidfd};
use super::folder::Folder;
use super::freezer::{Freezer, Hold, Purpose};
use super::gauges::Strain;
use super::layer::Layer;
use super::{Blank, Exit, Lease, Sandbox, Tag};
use crate::guest;

const KILLED: i32 = 128 + 9;

pub(crate) struct RealSandbox {
    enclosure: Enclosure,
    tag: Tag,
    shared: Arc<Shared>,
    directory: Directory,
    strain: Strain,
    /// The lease on disk, once it has been changed or taken over.
    written: Option<Lease>,
    /// Whether the guest may have stopped its processes.
    may_be_stopped: bool,
}

/// What requests from outside need of a sandbox, while its own task tends it.
pub(super) struct Shared {
    pub folder: Folder,
    pub blank: Blank,
    pub cgroup: Option<Cgroup>,
    pub layer: Option<Arc<Layer>>,
    pub freezer: Option<Arc<Freezer>>,
    pub guest: Option<Pidfd>,
    /// Held while its processes are stopped for a snapshot, where there is no freezer.
    pub stopping: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
pub(super) struct Directory(Arc<Mutex<HashMap<Uid, Arc<Shared>>>>);

impl Directory {
    fn entries(&self) -> MutexGuard<'_, HashMap<Uid, Arc<Shared>>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub fn find(&self, sandbox: Uid) -> anyhow::Result<Arc<Shared>> {
        self.entries().get(&sandbox).cloned().context("it no longer runs")
    }
}

impl Shared {
    pub async fn ask_guest(&self, method: Method, path: &str) -> anyhow::Result<Bytes> {
        timeout(PATIENCE, async { guest::ask(self.folder.connect().await?, method, path).await }).await?
    }

    async fn have_guest_read_lease(&self) -> io::Result<()> {
        self.ask_guest(Method::POST, READ_LEASE_PATH).await.map(drop).map_err(io::Error::other)
    }

    pub async fn wake_guest(&self) -> anyhow::Result<Option<Hold>> {
        let Some(freezer) = self.freezer.as_ref().filter(|freezer| freezer.is_paused()) else {
            return Ok(None);
        };
        let hold = freezer.hold(Purpose::AskGuest)?;
        self.have_guest_read_lease()
            .await
            .context("the guest of the paused sandbox does not answer: try again")?;
        Ok(Some(hold))
    }
}

impl RealSandbox {
    pub(super) fn new(enclosure: Enclosure, tag: Tag, directory: &Directory) -> Self {
        let shared = Arc::new(Shared {
            folder: enclosure.folder.clone(),
            blank: enclosure.record.blank,
            cgroup: enclosure.record.cgroup.clone(),
            layer: enclosure.layer.clone(),
            freezer: enclosure.freezer.clone(),
            guest: enclosure.guest.clone(),
            stopping: Default::default(),
        });
        directory.entries().insert(tag.uid, Arc::clone(&shared));
        let (directory, strain) = (directory.clone(), Strain::default());
        Self { enclosure, tag, shared, directory, strain, written: None, may_be_stopped: false }
    }

    /// An earlier run of the agent may have died while it held the sandbox frozen, or awake.
    pub(super) fn take_over(&mut self, lease: Lease) {
        // An earlier release wrote less than a keeper reads.
        let written = self.write_lease(lease);
        let set =
            self.shared.freezer.as_ref().map_or(Ok(()), |freezer| freezer.set_paused(lease.is_frozen()));
        if let Err(error) = written.and(set) {
            tracing::warn!(uid = %self.tag.uid, "cannot set a sandbox's lease or freezer: {error}");
        }
    }

    fn write_lease(&mut self, lease: Lease) -> io::Result<()> {
        self.may_be_stopped |= lease.is_frozen();
        self.enclosure.folder.write_lease(lease)?;
        self.written = Some(lease);
        Ok(())
    }

    /// The guest is frozen before its lease says so. It would stop its processes, which their parents can notice.
    async fn freeze(&mut self, freezer: &Freezer, lease: Lease) -> io::Result<()> {
        let (is_paused, is_lapsed) =
            self.written.map_or((false, false), |was| (was.is_paused, was.is_lapsed));
        self.write_lease(Lease { is_paused, is_lapsed, ..lease })?;
        let frozen = async {
            freezer.set_paused(true)?;
            freezer.until_still().await?;
            self.write_lease(lease)
        };
        frozen.await.inspect_err(|_| drop(freezer.set_paused(is_paused || lease.is_lapsed)))
    }

    fn explain_exit(&self) -> Exit {
        let output = self.enclosure.folder.read_output().unwrap_or_default();
        let (exit_code, message, cause) = match self.enclosure.folder.read_outcome() {
            None | Some(Outcome::Exited { exit_code: KILLED, .. }) if self.enclosure.ran_out_of_memory() => {
                let message = format!(
                    "it needed more than its {} MiB: raise {}",
                    self.tag.limits().memory_mib,
                    self.tag.memory_max_mib.map_or("memory_mib", |_| "memory_max_mib")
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

impl Sandbox for RealSandbox {
    async fn set_lease(&mut self, lease: Lease) -> io::Result<()> {
        let freezer = self.shared.freezer.clone();
        if let Some(freezer) = freezer.as_ref().filter(|_| lease.is_frozen()) {
            return self.freeze(freezer, lease).await;
        }
        self.write_lease(lease)?;
        // The guest finds a new deadline by itself in time, so a renewal does not depend on its answer.
        if self.may_be_stopped {
            freezer.map_or(Ok(()), |freezer| freezer.set_paused(false))?;
            self.shared.have_guest_read_lease().await?;
            self.may_be_stopped = lease.is_frozen();
        }
        Ok(())
    }

    async fn ended(&mut self) {
        self.enclosure.ended().await;
    }

    fn strain(&mut self) -> Option<String> {
        self.enclosure.revive_monitor();
        self.strain.read(&self.shared)
    }

    async fn remove(mut self) -> Exit {
        self.directory.entries().remove(&self.tag.uid);
        self.enclosure.kill().await;
        let exit = self.explain_exit();
        drop(self.shared);
        self.enclosure.clear().await;
        exit
    }
}
