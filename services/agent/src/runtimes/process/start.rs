//! The two steps of a start: booting a guest, and telling it what to run.

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use futures::future::{BoxFuture, OptionFuture};
use sandfleet_events::{Network, SandboxSpec, Uid};
use sandfleet_guest_protocol::handover::Setup;
use tokio::process::ChildStderr;
use tokio::time::timeout;

use super::connection::Connection;
use super::folder::{ACTIVE_FOLDER, Folder, PREPARED_FOLDER, Record};
use super::instance::ProcessInstance;
use super::launcher::{Launch, Launched, Launcher, Profile};
use super::resources::HostResources;
use crate::cgroups::MAX_TASKS;
use crate::child::read_complaint;
use crate::guest::{self, ENDED_EARLY, Handover, STEP_TIMEOUT};
use crate::lease::Lease;
use crate::machine::Machine;
use crate::network::Uplink;
use crate::runtime::{Allocation, BootSpec, Capabilities, Checkpoint, Instance, Prepared, Purpose, Runtime};

const GUEST_GONE: &str = "its guest has ended";

pub(super) struct ProcessRuntime {
    pub profile: &'static Profile,
    pub launcher: Arc<dyn Launcher>,
    pub machine: Arc<Machine>,
}

struct PreparedProcess {
    profile: &'static Profile,
    machine: Arc<Machine>,
    resources: HostResources,
    connection: Option<Connection>,
    /// Set once the guest has booted.
    handover: Option<Handover>,
    /// Where the launcher and the guest explain a failure.
    stderr: Option<ChildStderr>,
    /// The uplink passes nothing until it is opened.
    uplink: Option<Uplink>,
    /// Whether the guest has had its setup already, in order to take a checkpoint's files.
    awaits_begin: bool,
}

impl Runtime for ProcessRuntime {
    fn capabilities(&self) -> Capabilities {
        self.profile.capabilities(&self.machine)
    }

    fn start(&self, spec: BootSpec, purpose: Purpose) -> BoxFuture<'_, anyhow::Result<Box<dyn Prepared>>> {
        Box::pin(async move {
            let (machine, name) = (&self.machine, Uid(rand::random()));
            let cgroup = machine.cgroups.as_ref().ok().map(|cgroups| cgroups.for_sandbox(name));
            let record = Record { allocation: None, spec, runtime: self.profile.driver, cgroup };
            let mut resources =
                HostResources::new(Folder::new(&machine.data.join(PREPARED_FOLDER), name), record);
            if let Some(pin) = spec.pin {
                resources.image = Some(machine.images.get(pin.image).await?);
            }
            let _turn = machine.boots.acquire().await?;
            let need = machine.space_needed(self.capabilities(), spec.pin);
            resources.account = Some(Arc::new(machine.space.admit(need, purpose == Purpose::Claim).await?));

            let mut prepared = Box::new(PreparedProcess {
                profile: self.profile,
                machine: Arc::clone(machine),
                resources,
                connection: None,
                handover: None,
                stderr: None,
                uplink: None,
                awaits_begin: false,
            });
            let booted = prepared.boot(Arc::clone(&self.launcher), need.disk_mib).await;
            Ok(prepared.clean_up_if_failed(booted).await? as Box<dyn Prepared>)
        })
    }
}

impl Prepared for PreparedProcess {
    fn is_alive(&self) -> bool {
        self.resources.is_alive()
    }

    fn warm_up(&mut self) -> BoxFuture<'_, ()> {
        // If this fails, a claim that needs the network tries again, and is told why.
        Box::pin(async { drop(self.plug_uplink().await) })
    }

    /// The guest runs nothing meanwhile, and still dies with the agent.
    fn restore<'a>(
        &'a mut self,
        checkpoint: Checkpoint,
        allocation: &'a Allocation,
        spec: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move {
            self.profile.capabilities(&self.machine).check(&checkpoint)?;
            self.awaits_begin = true;
            let unpacking = async {
                self.send_setup(allocation, spec).await?;
                let stream = self.connection.as_ref().context(GUEST_GONE)?.open_stream().await?;
                guest::unpack(stream, checkpoint.files).await
            };
            match unpacking.await {
                // The activation then finds the guest gone, and the claim ends as out of memory.
                Err(_) if self.resources.ran_out_of_memory() => {
                    self.handover = None;
                    Ok(())
                }
                unpacked => unpacked,
            }
        })
    }

    fn activate<'a>(
        mut self: Box<Self>,
        allocation: &'a Allocation,
        lease: Lease,
        spec: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Arc<dyn Instance>>> {
        Box::pin(async move {
            let activating = async {
                self.record(allocation, lease, spec)?;
                self.connect_network(spec).await?;
                match self.awaits_begin {
                    true => self.handover()?.send_begin().await?,
                    false => self.send_setup(allocation, spec).await?,
                }
                self.handover()?.until_ready().await
            };
            let activated = activating.await;
            let Self { profile, machine, resources, connection, .. } =
                *self.clean_up_if_failed(activated).await?;
            let instance = ProcessInstance::new(profile.capabilities(&machine), resources, connection);
            Ok(Arc::new(instance) as Arc<dyn Instance>)
        })
    }

    fn discard(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.resources.remove())
    }
}

impl PreparedProcess {
    fn handover(&mut self) -> anyhow::Result<&mut Handover> {
        self.handover.as_mut().context(GUEST_GONE)
    }

    async fn boot(&mut self, launcher: Arc<dyn Launcher>, disk_mib: Option<u32>) -> anyhow::Result<()> {
        self.launch(launcher, disk_mib).await?;
        let (secured, booted) = tokio::join!(self.resources.secure_disk(), self.await_guest());
        secured.context("cannot set space aside for its disk").and(booted)?;
        self.resources.ensure_monitor().await
    }

    async fn launch(&mut self, launcher: Arc<dyn Launcher>, disk_mib: Option<u32>) -> anyhow::Result<()> {
        let (machine, join_files) = (Arc::clone(&self.machine), self.resources.cgroup_join_files());
        let folder = self.resources.folder.clone();
        let record = self.resources.record.clone();
        let image = self.resources.image.clone();
        let launching = tokio::task::spawn_blocking(move || {
            let files = folder.create(&record).context("cannot write the sandbox's folder")?;
            let (connection, pipes) = Connection::create(folder.path(), &machine.data_threads)
                .context("cannot make the pipes of the guest's channel")?;
            if let Some(cgroup) = &record.cgroup {
                // The CPU limit comes later, so that it does not slow the boot.
                cgroup.create(record.spec.limits.memory_mib, MAX_TASKS)?;
            }
            let join_files = join_files.iter().map(|path| File::options().write(true).open(path));
            let launched = launcher.launch(Launch {
                spec: record.spec,
                folder,
                image,
                disk_mib,
                may_get_uplink: machine.outbound.is_ok(),
                program: machine.guest_program.try_clone()?,
                pipes,
                files,
                cgroup_join_files: join_files.collect::<io::Result<_>>()?,
            })?;
            anyhow::Ok((connection, launched))
        });
        let (connection, Launched { mut child, disk }) = launching.await??;
        self.connection = Some(connection);
        self.stderr = child.stderr.take();
        self.resources.launcher = Some(child);
        self.resources.disk = disk.map(Arc::new);
        Ok(())
    }

    /// A guest has booted once it answers on its channel.
    async fn await_guest(&mut self) -> anyhow::Result<()> {
        let opening = self.connection.as_ref().context(GUEST_GONE)?.open_stream();
        let opened = timeout(STEP_TIMEOUT, opening).await;
        let opened = opened.map_err(|_| anyhow!("it did not start in {STEP_TIMEOUT:?}"))?;
        self.handover = Some(Handover(opened.ok().context(ENDED_EARLY)?));
        // A launcher that detaches has written the guest's pid only once it has exited.
        if let Some(launcher) = self.resources.launcher.as_mut().filter(|_| self.profile.detaches) {
            let status = timeout(STEP_TIMEOUT, launcher.wait()).await.context("the runtime is stuck")??;
            ensure!(status.success(), "the runtime ended with {status}");
        }
        Ok(self.resources.watch_guest()?)
    }

    /// From here on, a later run of the agent would adopt the sandbox.
    fn record(&mut self, allocation: &Allocation, lease: Lease, spec: &SandboxSpec) -> anyhow::Result<()> {
        let HostResources { folder, record, .. } = &mut self.resources;
        let wanted = BootSpec::of(allocation, spec);
        ensure!(record.spec.fits(&wanted), "it was prepared for another template or size");
        record.allocation = Some(allocation.clone());
        folder.write_lease(lease)?;
        folder.write_record(record)?;
        folder.move_to(Folder::new(&self.machine.data.join(ACTIVE_FOLDER), allocation.uid.plain()))?;
        self.resources.find_freezer(self.profile);
        Ok(self.resources.freezer.as_ref().map_or(Ok(()), |freezer| freezer.ensure_keeper())?)
    }

    async fn plug_uplink(&mut self) -> anyhow::Result<()> {
        let outbound = self.machine.outbound.as_ref();
        let outbound =
            outbound.map_err(|why| anyhow!("this worker cannot give the network outbound: {why}"))?;
        if self.uplink.is_none() {
            let pid = self.resources.folder.read_pid().filter(|_| self.is_alive()).context(GUEST_GONE)?;
            self.uplink = Some(outbound.plug(pid.cast_unsigned(), self.resources.cgroup_join_files()).await?);
        }
        Ok(())
    }

    async fn connect_network(&mut self, spec: &SandboxSpec) -> anyhow::Result<()> {
        let egress =
            (spec.network == Network::Outbound).then(|| spec.egress.as_deref().cloned().unwrap_or_default());
        if egress.is_some() || (self.profile.leaves_loopback_down && self.machine.outbound.is_ok()) {
            self.plug_uplink().await?;
        }
        // An uplink that is dropped takes its device with it.
        match self.uplink.take().zip(egress) {
            Some((uplink, egress)) => uplink.open(&egress).await,
            None => Ok(()),
        }
    }

    async fn send_setup(&mut self, allocation: &Allocation, spec: &SandboxSpec) -> anyhow::Result<()> {
        if let Some(cgroup) = &self.resources.record.cgroup {
            cgroup.limit_cpu(Some(allocation.limits().cpu_millis))?;
        }
        let setup = Setup {
            has_keeper: self.profile.has_own_kernel,
            awaits_files: self.awaits_begin,
            ..guest::setup_for(spec, self.resources.image.as_ref().map(|unpacked| &unpacked.image))
        };
        self.handover()?.send_setup(&setup).await
    }

    async fn clean_up_if_failed(mut self: Box<Self>, step: anyhow::Result<()>) -> anyhow::Result<Box<Self>> {
        let Err(error) = step else { return Ok(self) };
        // Without these, a guest that cannot be found exits by itself.
        self.handover = None;
        self.connection = None;
        self.resources.kill().await;
        // A claim too small to hold the guest is no fault of this worker's, so it ends as out of memory.
        if self.resources.ran_out_of_memory() {
            return Ok(self);
        }
        let complaint = OptionFuture::from(self.stderr.take().map(read_complaint)).await.flatten();
        self.resources.clear().await;
        Err(complaint.map(|complaint| anyhow!("{error:#}: {complaint}")).unwrap_or(error))
    }
}
