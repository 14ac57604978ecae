//! A sandbox before its activation: booting or restoring its guest, and telling it what to run.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::future::{BoxFuture, OptionFuture};
use sandfleet_events::agent::EgressOrder;
use sandfleet_events::{Network, SandboxSpec};
use sandfleet_guest_protocol::handover::Setup;
use tokio::process::ChildStderr;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::binder::Slot;
use super::boot_id;
use super::checkpointer::{DUMP_TIMEOUT, Restorer};
use super::connection::Connection;
use super::folder::{ACTIVE_FOLDER, Folder};
use super::guests::GuestPrograms;
use super::instance::ProcessInstance;
use super::launcher::{Launch, Launched, Launcher, Profile};
use super::memory::{EXTRA_MEMORY_MIB, HAD_UPLINK};
use super::resources::HostResources;
use super::virtual_machine::{LaunchedMachine, Tether, log_console};
use super::volumes::{Mounting, spawn_guards};
use crate::cgroups::{Cgroup, MAX_TASKS};
use crate::child::read_complaint;
use crate::guest::{self, Archive, ENDED_EARLY, Handover, STEP_TIMEOUT};
use crate::lease::Lease;
use crate::machine::Machine;
use crate::network::{EgressFiles, OpenConnections, Uplink, has_headers};
use crate::runtime::{Allocation, BootSpec, Instance, Prepared};

const GUEST_GONE: &str = "its guest has ended";
const NO_SPACE: &str = "cannot set space aside for its disk";

/// What a sandbox starts with besides its image.
struct Contents {
    files: Option<File>,
    memory: Option<PathBuf>,
    slots: Vec<Slot>,
}

pub(super) struct PreparedProcess {
    profile: &'static Profile,
    machine: Arc<Machine>,
    launcher: Arc<dyn Launcher>,
    disk_mib: Option<u32>,
    resources: HostResources,
    connection: Option<Connection>,
    /// Set once the guest has booted.
    handover: Option<Handover>,
    /// Where the launcher and the guest explain a failure.
    stderr: Option<ChildStderr>,
    /// The uplink passes nothing until it is opened.
    uplink: Option<Uplink>,
    /// Whether the sandbox has a network device from its launch on. It then keeps an uplink, whatever its network.
    has_device: bool,
    /// A virtual machine has this in place of a device on the host.
    link: Option<OwnedFd>,
    tether: Option<Tether>,
    /// With none, the spec's lists hold.
    egress: Option<Arc<EgressOrder>>,
    /// Whether the guest has been told to expect headers.
    expects_headers: bool,
    /// Whether the guest has had its setup already, in order to unpack files.
    awaits_begin: bool,
}

impl Prepared for PreparedProcess {
    fn is_alive(&self) -> bool {
        self.resources.is_alive()
    }

    fn has_cpus_for(&self, wanted: &BootSpec) -> bool {
        let own = &self.resources.record.spec;
        self.resources.virtual_machine.is_none_or(|machine| (machine.cpus)(own) >= (machine.cpus)(wanted))
    }

    fn warm_up(&mut self) -> BoxFuture<'_, ()> {
        // If this fails, a claim that needs the network tries again, and is told why.
        Box::pin(async { drop(self.plug_uplink().await) })
    }

    fn unpack<'a>(
        &'a mut self,
        archive: File,
        allocation: &'a Allocation,
        spec: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(self.have_guest_unpack(Archive::Gzip(archive), allocation, spec))
    }

    fn set_egress(&mut self, order: Arc<EgressOrder>) {
        self.egress = Some(order);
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
                if self.resources.record.is_restored {
                    self.cgroup()?.promise_cpu(allocation.size.cpu_millis)?;
                    return Ok(self.cgroup()?.limit_cpu(Some(allocation.limits().cpu_millis))?);
                }
                let mounting = Mounting::prepare(self.profile, &self.machine, spec, None).await?;
                mounting.apply(&self.machine, &self.resources).await?;
                match self.awaits_begin {
                    true => self.handover()?.send_begin().await?,
                    false => self.send_setup(allocation, spec).await?,
                }
                self.handover()?.until_ready().await
            };
            let activated = activating.await;
            let env = self.setup(spec).env;
            let Self { profile, machine, resources, connection, stderr, .. } =
                *self.clean_up_if_failed(activated).await?;
            if let Some(console) = stderr.filter(|_| profile.virtual_machine.is_some()) {
                tokio::spawn(log_console(allocation.uid, console));
            }
            let is_restored = resources.record.is_restored;
            let instance = ProcessInstance::new(profile, resources, connection, Some(env));
            if (is_restored || lease.is_frozen())
                && let Err(error) = instance.set_first_lease(lease)
            {
                instance.end().await;
                return Err(anyhow!(error).context("cannot give it its lease"));
            }
            if is_restored && !lease.is_frozen() {
                // A guest that is slow to answer finds its lease by itself.
                let _ = instance.have_guest_read_lease().await;
            }
            spawn_guards(profile, &machine, allocation.uid, &instance.handles);
            Ok(Arc::new(instance) as Arc<dyn Instance>)
        })
    }

    fn discard(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.resources.remove())
    }
}

impl PreparedProcess {
    pub fn new(
        profile: &'static Profile,
        machine: Arc<Machine>,
        launcher: Arc<dyn Launcher>,
        resources: HostResources,
        disk_mib: Option<u32>,
    ) -> Box<Self> {
        Box::new(Self {
            profile,
            machine,
            launcher,
            disk_mib,
            resources,
            connection: None,
            handover: None,
            stderr: None,
            uplink: None,
            has_device: false,
            link: None,
            tether: None,
            egress: None,
            expects_headers: false,
            awaits_begin: false,
        })
    }

    fn handover(&mut self) -> anyhow::Result<&mut Handover> {
        self.handover.as_mut().context(GUEST_GONE)
    }

    fn cgroup(&self) -> anyhow::Result<&Cgroup> {
        self.resources.record.cgroup.as_ref().context("this worker has no cgroups")
    }

    pub async fn boot(&mut self, files: Option<File>) -> anyhow::Result<()> {
        self.launch(Contents { files, memory: None, slots: Vec::new() }).await?;
        let (secured, booted) = tokio::join!(self.resources.secure_disk(), self.await_guest());
        secured.context(NO_SPACE).and(booted)?;
        if self.profile.runs_images && !self.profile.has_own_kernel {
            let pid = self.resources.folder.read_pid().context(GUEST_GONE)?;
            spawn_blocking(move || boot_id::give_to(pid)).await?.context("cannot give it a boot id")?;
        }
        self.resources.ensure_monitor().await
    }

    /// The guest runs nothing meanwhile, and still dies with the agent.
    pub async fn have_guest_unpack(
        &mut self,
        archive: Archive,
        allocation: &Allocation,
        spec: &SandboxSpec,
    ) -> anyhow::Result<()> {
        self.awaits_begin = true;
        let unpacking = async {
            self.send_setup(allocation, spec).await?;
            let stream = self.connection.as_ref().context(GUEST_GONE)?.open_stream().await?;
            guest::unpack(stream, archive).await
        };
        match unpacking.await {
            // The activation then finds the guest gone, and the claim ends as out of memory.
            Err(_) if self.resources.ran_out_of_memory() => {
                self.handover = None;
                Ok(())
            }
            unpacked => unpacked,
        }
    }

    /// Leaves the sandbox frozen.
    pub async fn restore(&mut self, files: File, memory: PathBuf, spec: &SandboxSpec) -> anyhow::Result<()> {
        let mounting = Mounting::prepare(self.profile, &self.machine, spec, Some(&memory)).await?;
        let contents = Contents { files: Some(files), memory: Some(memory), slots: mounting.slots() };
        let restorer = self.launch(contents).await?;
        let (secured, restored) = tokio::join!(self.resources.secure_disk(), self.await_restore(restorer));
        secured.context(NO_SPACE).and(restored.map_err(|error| mounting.explain(error)))?;
        self.resources.watch_guest()?;
        ensure!(self.is_alive(), GUEST_GONE);
        // The ends that the agent had may have seen the guest's closed.
        self.connection = Some(Connection::resume(self.resources.folder.path(), &self.machine.data_threads)?);
        mounting.apply(&self.machine, &self.resources).await?;
        let limited = self.cgroup()?.limit_memory(self.resources.host_memory_mib());
        limited.context("its memory does not fit its limit")
    }

    async fn await_restore(&mut self, restorer: Option<Box<dyn Restorer>>) -> anyhow::Result<()> {
        if let Some(mut restorer) = restorer {
            let (pid, restorer) = spawn_blocking(move || (restorer.until_network(), restorer)).await?;
            let pid = pid?;
            fs::write(self.resources.folder.pid_path(), pid.to_string())?;
            if self.has_device {
                self.plug_uplink_into(pid).await?;
            }
            spawn_blocking(move || restorer.finish()).await??;
        }
        self.await_launcher(DUMP_TIMEOUT).await?;
        Ok(self.cgroup()?.set_frozen(true)?)
    }

    /// The restored processes run for a moment, with no way out.
    pub async fn make_copy(&mut self, spec: &SandboxSpec) -> anyhow::Result<()> {
        EgressFiles(self.resources.folder.path()).become_copy()?;
        let setup = self.setup_with_trust(spec)?;
        self.cgroup()?.set_frozen(false)?;
        let telling = async {
            let stream = self.connection.as_ref().context(GUEST_GONE)?.open_stream().await?;
            guest::make_copy(stream, setup).await
        };
        timeout(STEP_TIMEOUT, telling).await.context("the copy's guest does not answer")??;
        Ok(self.cgroup()?.set_frozen(true)?)
    }

    async fn launch(&mut self, contents: Contents) -> anyhow::Result<Option<Box<dyn Restorer>>> {
        let (machine, join_files) = (Arc::clone(&self.machine), self.resources.cgroup_join_files());
        let (profile, launcher, disk_mib) = (self.profile, Arc::clone(&self.launcher), self.disk_mib);
        let folder = self.resources.folder.clone();
        let record = self.resources.record.clone();
        let (image, memory_mib) = (self.resources.image.clone(), self.resources.host_memory_mib());
        let had_uplink = contents.memory.as_ref().is_some_and(|memory| memory.join(HAD_UPLINK).exists());
        let may_get_uplink = machine.outbound.is_ok() && (had_uplink || !record.spec.is_offline);
        self.has_device = may_get_uplink && (profile.takes_device_at_boot || record.is_restored);
        let launching = spawn_blocking(move || {
            let files = folder.create(&record).context("cannot write the sandbox's folder")?;
            if let Some(memory) = &contents.memory {
                folder.prepare_restore(memory)?;
                OpenConnections::restore(memory, folder.path())?;
                EgressFiles(memory).carry_to(folder.path())?;
            }
            let (connection, pipes) = Connection::create(folder.path(), &machine.data_threads)
                .context("cannot make the pipes of the guest's channel")?;
            if let Some(cgroup) = &record.cgroup {
                // The CPU limit comes later, so that it does not slow the boot.
                let extra_mib = if record.is_restored { EXTRA_MEMORY_MIB } else { 0 };
                cgroup.create(memory_mib.saturating_add(extra_mib), MAX_TASKS)?;
            }
            let join_files = join_files.iter().map(|path| File::options().write(true).open(path));
            let launched = launcher.launch(Launch {
                spec: record.spec,
                folder,
                image,
                disk_mib,
                may_get_uplink,
                guest: record.guest.map(|digest| GuestPrograms::new(&machine.data).folder(digest)),
                saved_files: contents.files,
                memory: contents.memory,
                slots: contents.slots,
                cgroup: record.cgroup,
                opens_files: profile.has_own_kernel,
                program: machine.guest_program.try_clone()?,
                pipes,
                files,
                cgroup_join_files: join_files.collect::<io::Result<_>>()?,
            })?;
            anyhow::Ok((connection, launched))
        });
        let (connection, Launched { mut child, disk, restorer, machine }) = launching.await??;
        self.connection = Some(connection);
        self.stderr = child.stderr.take();
        self.resources.launcher = Some(child);
        self.resources.disk = disk.map(Arc::new);
        if let Some(LaunchedMachine { link, load }) = machine {
            self.link = Some(link);
            self.resources.watch_guest()?;
            self.tether = Some(Tether::tie(self.resources.guest.as_ref().context(ENDED_EARLY)?)?);
            spawn_blocking(load).await??;
        }
        Ok(restorer)
    }

    /// A guest has booted once it answers on its channel.
    async fn await_guest(&mut self) -> anyhow::Result<()> {
        let opening = self.connection.as_ref().context(GUEST_GONE)?.open_stream();
        let opened = timeout(STEP_TIMEOUT, opening).await;
        let opened = opened.map_err(|_| anyhow!("it did not start in {STEP_TIMEOUT:?}"))?;
        self.handover = Some(Handover(opened.ok().context(ENDED_EARLY)?));
        self.await_launcher(STEP_TIMEOUT).await?;
        Ok(self.resources.watch_guest()?)
    }

    /// A launcher that detaches has written the guest's pid only once it has exited.
    async fn await_launcher(&mut self, limit: Duration) -> anyhow::Result<()> {
        if let Some(launcher) = self.resources.launcher.as_mut().filter(|_| self.profile.detaches) {
            let status = timeout(limit, launcher.wait()).await.context("the runtime is stuck")??;
            ensure!(status.success(), "the runtime ended with {status}");
        }
        Ok(())
    }

    /// From here on, a later run of the agent would adopt the sandbox.
    fn record(&mut self, allocation: &Allocation, lease: Lease, spec: &SandboxSpec) -> anyhow::Result<()> {
        let HostResources { folder, record, .. } = &mut self.resources;
        let wanted = BootSpec::of(allocation, spec);
        ensure!(record.spec.fits(&wanted), "it was prepared for another template or size");
        record.allocation = Some(allocation.clone());
        record.has_uplink = self.has_device || spec.network == Network::Outbound;
        if lease.is_frozen() {
            folder.mark_never_ran()?;
        }
        folder.write_lease(lease)?;
        folder.write_record(record)?;
        folder.move_to(Folder::new(&self.machine.data.join(ACTIVE_FOLDER), allocation.uid.plain()))?;
        self.resources.find_freezer(self.profile);
        match &self.resources.freezer {
            Some(freezer) if self.resources.record.is_restored => freezer.set_paused(true)?,
            Some(freezer) => freezer.ensure_keeper()?,
            None => {}
        }
        if let Some(tether) = self.tether.take() {
            tether.release();
        }
        Ok(())
    }

    async fn plug_uplink(&mut self) -> anyhow::Result<()> {
        let pid = self.resources.folder.read_pid().filter(|_| self.is_alive()).context(GUEST_GONE)?;
        self.plug_uplink_into(pid).await
    }

    async fn plug_uplink_into(&mut self, pid: i32) -> anyhow::Result<()> {
        let outbound = self.machine.outbound.as_ref();
        let outbound =
            outbound.map_err(|why| anyhow!("this worker cannot give the network outbound: {why}"))?;
        if self.uplink.is_none() {
            let (join_files, folder) = (self.resources.cgroup_join_files(), self.resources.folder.path());
            let link = self.link.as_ref().map(OwnedFd::try_clone).transpose()?;
            self.uplink = Some(outbound.plug(pid.cast_unsigned(), link, join_files, folder).await?);
        }
        Ok(())
    }

    async fn connect_network(&mut self, spec: &SandboxSpec) -> anyhow::Result<()> {
        if !self.resources.record.has_uplink {
            // An uplink that is dropped takes its device with it.
            self.uplink = None;
            return Ok(());
        }
        self.plug_uplink().await?;
        if spec.network == Network::Outbound {
            let (files, order) = (EgressFiles(self.resources.folder.path()), self.egress_for(spec));
            files.put_in_force(&order)?;
            let has_had_setup = self.awaits_begin || self.resources.record.is_restored;
            if has_had_setup && has_headers(&order.policy) && !self.expects_headers {
                files.set_trust_due(true)?;
            }
        }
        self.uplink.take().context("it has no uplink")?.open().await
    }

    fn egress_for(&self, spec: &SandboxSpec) -> Arc<EgressOrder> {
        let of_spec = || EgressOrder::of_lists(spec.egress.as_deref().cloned().unwrap_or_default()).into();
        self.egress.clone().unwrap_or_else(of_spec)
    }

    /// A template's service gets an authority whatever its network, since it may go on in a copy that has headers.
    fn setup_with_trust(&mut self, spec: &SandboxSpec) -> anyhow::Result<Setup> {
        let mut setup = self.setup(spec);
        if spec.network == Network::Outbound || setup.startup.is_some() {
            self.expects_headers = has_headers(&self.egress_for(spec).policy);
            setup.trust = Some(EgressFiles(self.resources.folder.path()).trust(self.expects_headers)?);
        }
        Ok(setup)
    }

    async fn send_setup(&mut self, allocation: &Allocation, spec: &SandboxSpec) -> anyhow::Result<()> {
        if let Some(cgroup) = &self.resources.record.cgroup {
            cgroup.promise_cpu(allocation.size.cpu_millis)?;
            cgroup.limit_cpu(Some(allocation.limits().cpu_millis))?;
        }
        let setup = self.setup_with_trust(spec)?;
        self.handover()?.send_setup(&setup).await
    }

    fn setup(&self, spec: &SandboxSpec) -> Setup {
        Setup {
            has_keeper: self.profile.has_own_kernel,
            awaits_files: self.awaits_begin,
            ..guest::setup_for(spec, self.resources.image.as_ref().map(|unpacked| &unpacked.image))
        }
    }

    pub async fn clean_up_if_failed(
        mut self: Box<Self>,
        step: anyhow::Result<()>,
    ) -> anyhow::Result<Box<Self>> {
        let Err(error) = step else { return Ok(self) };
        // Without these, a guest that cannot be found exits by itself.
        self.handover = None;
        self.connection = None;
        self.resources.kill().await;
        // A claim too small to hold the guest is no fault of this worker's, so it ends as out of memory.
        if self.resources.ran_out_of_memory() && !self.resources.record.is_restored {
            return Ok(self);
        }
        let complaint = OptionFuture::from(self.stderr.take().map(read_complaint)).await.flatten();
        self.resources.clear().await;
        Err(complaint.map(|complaint| anyhow!("{error:#}: {complaint}")).unwrap_or(error))
    }
}
