//! The parts of an active sandbox that any task may use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use hyper::Method;
use sandfleet_events::{Digest, MountedVolume, VolumeName};
use tokio::time::timeout;

use super::connection::Connection;
use super::disk::Disk;
use super::folder::Folder;
use super::freezer::Freezer;
use super::pidfd::Pidfd;
use super::resources::HostResources;
use super::virtual_machine::{Inside, VirtualMachine};
use super::write_gate::ClosedGate;
use crate::cgroups::Cgroup;
use crate::guest;
use crate::network::EgressFiles;
use crate::runtime::{BootSpec, Io};

pub(super) const GONE: &str = "it no longer runs";
/// For the agent's own small requests.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A machine that has just been restored must first fault its memory in, and may be emulated.
const MACHINE_ANSWER_TIMEOUT: Duration = Duration::from_secs(8);
/// Only the first stream after a break waits for the guest. A tunnel that is silent for longer breaks anyway.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(12);

pub(super) struct Handles {
    pub folder: Folder,
    pub spec: BootSpec,
    pub cpu_millis: Option<u32>,
    /// The limit of its cgroup.
    pub host_memory_mib: u32,
    virtual_machine: Option<&'static VirtualMachine>,
    /// Among the `GuestPrograms`.
    pub program: Option<Digest>,
    pub has_uplink: bool,
    pub volumes: Vec<MountedVolume>,
    /// About those that are over their size.
    volume_messages: Mutex<BTreeMap<VolumeName, String>>,
    pub cgroup: Option<Cgroup>,
    pub freezer: Option<Arc<Freezer>>,
    pub guest: Option<Pidfd>,
    /// Held for as long as a save holds the sandbox still.
    pub saving: Arc<tokio::sync::Mutex<()>>,
    /// A caller that outlasts the sandbox must not keep its disk mounted.
    disk: Weak<Disk>,
    /// None if the guest has ended.
    connection: Option<Connection>,
}

impl Handles {
    pub fn new(resources: &HostResources, connection: Option<Connection>) -> Self {
        let origin = resources.record.allocation.as_ref().and_then(|allocation| allocation.origin.as_ref());
        Self {
            folder: resources.folder.clone(),
            spec: resources.record.spec,
            cpu_millis: resources.record.allocation.as_ref().map(|allocation| allocation.limits().cpu_millis),
            host_memory_mib: resources.host_memory_mib(),
            virtual_machine: resources.virtual_machine,
            program: resources.record.guest,
            has_uplink: resources.record.has_uplink,
            volumes: origin.map(|origin| origin.spec.volumes.clone()).unwrap_or_default(),
            volume_messages: Mutex::default(),
            cgroup: resources.record.cgroup.clone(),
            freezer: resources.freezer.clone(),
            guest: resources.guest.clone(),
            saving: Default::default(),
            disk: resources.disk.as_ref().map(Arc::downgrade).unwrap_or_default(),
            connection,
        }
    }

    pub fn disk(&self) -> Option<Arc<Disk>> {
        self.disk.upgrade()
    }

    /// None unless the sandbox is a virtual machine.
    pub fn look_inside(&self) -> Option<Inside> {
        self.virtual_machine.map(|machine| (machine.look_inside)(&self.folder))
    }

    fn answer_timeout(&self) -> Duration {
        if self.virtual_machine.is_some() { MACHINE_ANSWER_TIMEOUT } else { ANSWER_TIMEOUT }
    }

    pub fn volume_messages(&self) -> MutexGuard<'_, BTreeMap<VolumeName, String>> {
        self.volume_messages.lock().expect("nothing panics under this lock")
    }

    pub fn set_volume_message(&self, volume: &VolumeName, message: Option<String>) {
        match message {
            Some(message) => self.volume_messages().insert(volume.clone(), message),
            None => self.volume_messages().remove(volume),
        };
    }

    pub fn hold_writes(&self) -> Option<ClosedGate> {
        self.connection.as_ref()?.hold_writes()
    }

    pub async fn connect(&self) -> anyhow::Result<Box<dyn Io>> {
        let opening = self.connection.as_ref().context(GONE)?.open_stream();
        match timeout(CONNECT_TIMEOUT, opening).await.context("its guest does not answer")? {
            Err(error) if error.kind() == std::io::ErrorKind::QuotaExceeded => Err(error.into()),
            opened => opened.ok().context(GONE),
        }
    }

    /// Tells the guest that its sandbox has headers now, if it is yet to hear that. It must not be frozen.
    pub async fn send_trust_if_due(&self) -> anyhow::Result<()> {
        let files = EgressFiles(self.folder.path());
        if !self.has_uplink || !files.is_trust_due() {
            return Ok(());
        }
        let trust = files.trust(true)?;
        let sending = async { guest::send_trust(self.connect().await?, &trust).await };
        timeout(self.answer_timeout(), sending).await.context("its guest does not answer")??;
        Ok(files.set_trust_due(false)?)
    }

    pub async fn ask_guest(&self, method: Method, path: &str) -> anyhow::Result<Bytes> {
        timeout(self.answer_timeout(), async { guest::ask(self.connect().await?, method, path).await })
            .await?
    }
}
