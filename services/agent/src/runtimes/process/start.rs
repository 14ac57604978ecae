//! The runtime itself: it finds a new sandbox its place on the worker, and has it booted or restored.

use std::io::Seek;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use sandfleet_events::{Digest, Platform, SandboxSpec, Uid};
use tokio::sync::SemaphorePermit;
use tokio::task::spawn_blocking;

use super::folder::{Folder, PREPARED_FOLDER, Record};
use super::guests::GuestPrograms;
use super::launcher::{Launcher, Profile};
use super::prepared::PreparedProcess;
use super::probe;
use super::resources::HostResources;
use crate::guest::Archive;
use crate::machine::Machine;
use crate::runtime::{Allocation, BootSpec, Capabilities, Prepared, Purpose, Restore, Runtime, SavedMemory};

pub(super) struct ProcessRuntime {
    pub profile: &'static Profile,
    pub launcher: Arc<dyn Launcher>,
    pub machine: Arc<Machine>,
}

/// A sandbox that has its space, and nothing on the host yet.
struct Admitted<'a> {
    prepared: Box<PreparedProcess>,
    _turn: SemaphorePermit<'a>,
}

impl Runtime for ProcessRuntime {
    fn capabilities(&self) -> Capabilities {
        self.profile.capabilities(&self.machine)
    }

    fn start(&self, spec: BootSpec, purpose: Purpose) -> BoxFuture<'_, anyhow::Result<Box<dyn Prepared>>> {
        Box::pin(async move {
            let Admitted { mut prepared, _turn } = self.admit(spec, purpose, None, 0).await?;
            let booted = prepared.boot(None).await;
            Ok(prepared.clean_up_if_failed(booted).await? as Box<dyn Prepared>)
        })
    }

    fn restore<'a>(
        &'a self,
        Restore { mut files, memory, is_copy }: Restore,
        allocation: &'a Allocation,
        spec: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Box<dyn Prepared>>> {
        Box::pin(async move {
            let boot = BootSpec::of(allocation, spec);
            let purpose =
                if allocation.log == Allocation::NO_LOG { Purpose::SelfTest } else { Purpose::Claim };
            let guest = memory.as_ref().map(|memory| self.saved_guest(memory)).transpose()?;
            // A guest unpacks a root that has no image, since another driver may have saved it, for other users.
            let fills_disk = memory.is_some() || boot.needs_image();
            let filled_bytes = if fills_disk { files.metadata()?.len() } else { 0 };
            files.rewind()?;
            let Admitted { mut prepared, _turn } = self.admit(boot, purpose, guest, filled_bytes).await?;
            let restoring = async {
                match memory {
                    Some(memory) => {
                        prepared.restore(files, memory.folder, spec).await?;
                        if is_copy { prepared.make_copy(spec).await } else { Ok(()) }
                    }
                    None if fills_disk => prepared.boot(Some(files)).await,
                    None => {
                        prepared.boot(None).await?;
                        prepared.have_guest_unpack(Archive::Plain(files), allocation, spec).await
                    }
                }
            };
            let restored = restoring.await;
            Ok(prepared.clean_up_if_failed(restored).await? as Box<dyn Prepared>)
        })
    }

    fn may_start_slowly(&self) -> bool {
        self.profile.virtual_machine.is_some()
    }

    fn probe_memory(&self) -> BoxFuture<'_, anyhow::Result<Platform>> {
        Box::pin(probe::run(self, self.profile, &self.machine.data))
    }
}

impl ProcessRuntime {
    fn saved_guest(&self, memory: &SavedMemory) -> anyhow::Result<Digest> {
        ensure!(self.profile.checkpointer.is_some(), "the driver {} restores no memory", self.profile.driver);
        let guest = memory.guest.filter(|&guest| GuestPrograms::new(&self.machine.data).has(guest));
        guest.context("this worker lacks the program of its guest")
    }

    /// With `saved_guest` the sandbox's memory is to be restored. Its disk is to start with `filled_bytes`.
    async fn admit(
        &self,
        spec: BootSpec,
        purpose: Purpose,
        saved_guest: Option<Digest>,
        filled_bytes: u64,
    ) -> anyhow::Result<Admitted<'_>> {
        let (machine, name) = (&self.machine, Uid(rand::random()));
        let cgroup = machine.cgroups.as_ref().ok().map(|cgroups| cgroups.for_sandbox(name));
        let mut record = Record::new(spec, self.profile.driver, cgroup);
        record.is_restored = saved_guest.is_some();
        record.guest = saved_guest;
        if saved_guest.is_none() && self.profile.runs_images {
            // This waits for the first start, since an agent may begin on a full disk.
            let guests = GuestPrograms::new(&machine.data);
            let guest = spawn_blocking(move || guests.install_own()).await??;
            record.guest = Some(guest);
            self.launcher.get_ready(spec, GuestPrograms::new(&machine.data).folder(guest)).await?;
        }
        let mut resources =
            HostResources::new(self.profile, Folder::new(&machine.data.join(PREPARED_FOLDER), name), record);
        if let Some(pin) = spec.pin {
            resources.image = Some(machine.images.get(pin.image).await?);
        }
        let turn = machine.boots.acquire().await?;
        let need = machine.space_needed(self.capabilities(), spec.pin).with_files(filled_bytes);
        resources.account = Some(Arc::new(machine.space.admit(need, purpose == Purpose::Claim).await?));
        let launcher = Arc::clone(&self.launcher);
        let prepared =
            PreparedProcess::new(self.profile, Arc::clone(machine), launcher, resources, need.disk_mib);
        Ok(Admitted { prepared, _turn: turn })
    }
}
