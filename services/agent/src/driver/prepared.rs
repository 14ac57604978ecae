//! The two steps of a start: booting a guest, and telling it what to run.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::future::OptionFuture;
use sandfleet_events::{Driver as Kind, Network, SandboxSpec};
use sandfleet_guest::handover::{BEGIN, BOOTED, READY, Setup};
use tokio::time::timeout;

use super::cgroups::{Cgroup, MAX_TASKS};
use super::enclosure::Enclosure;
use super::folder::Folder;
use super::freezer::Freezer;
use super::pipes::{Pipes, STEP_TIMEOUT};
use super::runtime::{Launch, Launched, Runtime};
use super::{Blank, Lease, Prepared, Tag};
use crate::network::{Link, Outbound, RESOLV_CONF};

const RESTORE_TIMEOUT: Duration = Duration::from_mins(10);

pub(crate) struct PreparedSandbox {
    enclosure: Enclosure,
    /// None once the guest has been killed.
    pipes: Option<Pipes>,
    /// It passes nothing until it is opened.
    link: Option<Link>,
    /// How `unpack` went, if it had anything to do.
    unpacked: Option<anyhow::Result<()>>,
}

impl PreparedSandbox {
    pub(super) async fn boot(
        enclosure: Enclosure,
        runtime: Arc<dyn Runtime>,
        disk_mib: Option<u32>,
        may_get_uplink: bool,
    ) -> anyhow::Result<Self> {
        let mut prepared = Self { enclosure, pipes: None, link: None, unpacked: None };
        let booted = async {
            prepared.launch(runtime, disk_mib, may_get_uplink).await?;
            let (secured, booted) = tokio::join!(prepared.enclosure.secure_disk(), prepared.await_guest());
            secured.context("cannot set space aside for its disk").and(booted)?;
            prepared.enclosure.ensure_monitor().await
        };
        let booted = booted.await;
        prepared.settle(booted).await
    }

    fn pipes(&mut self) -> anyhow::Result<&mut Pipes> {
        self.pipes.as_mut().context("its guest has ended")
    }

    fn doors(&self) -> Vec<PathBuf> {
        self.enclosure.record.cgroup.as_ref().map(Cgroup::doors).unwrap_or_default()
    }

    async fn launch(
        &mut self,
        runtime: Arc<dyn Runtime>,
        disk_mib: Option<u32>,
        may_get_uplink: bool,
    ) -> anyhow::Result<()> {
        let Enclosure { folder, record, image, .. } = &self.enclosure;
        let (folder, record, image, doors) = (folder.clone(), record.clone(), image.clone(), self.doors());
        let launch = move || {
            let files = folder.create(&record).context("cannot write the sandbox's folder")?;
            if let Some(cgroup) = &record.cgroup {
                // The CPU limit comes later, so that it does not slow the boot.
                cgroup.create(record.blank.limits.memory_mib, MAX_TASKS)?;
            }
            let cgroup_doors =
                doors.iter().map(|door| File::options().write(true).open(door)).collect::<io::Result<_>>()?;
            runtime.launch(Launch {
                blank: record.blank,
                folder,
                files,
                cgroup_doors,
                image,
                disk_mib,
                may_get_uplink,
            })
        };
        let Launched { mut child, layer } = tokio::task::spawn_blocking(launch).await??;
        self.pipes = Pipes::take(&mut child);
        (self.enclosure.launcher, self.enclosure.layer) = (Some(child), layer.map(Arc::new));
        Ok(())
    }

    pub(super) async fn plug(&mut self, outbound: &Outbound) -> anyhow::Result<()> {
        if self.link.is_none() {
            let pid = self
                .enclosure
                .folder
                .read_pid()
                .filter(|_| self.is_alive())
                .context("its guest has ended")?;
            self.link = Some(outbound.plug(pid.cast_unsigned(), self.doors()).await?);
        }
        Ok(())
    }

    async fn await_guest(&mut self) -> anyhow::Result<()> {
        self.pipes()?.expect(BOOTED).await?;
        let Enclosure { folder, record, launcher, .. } = &mut self.enclosure;
        // bubblewrap stays. The others write the pid, and leave.
        if let Some(launcher) = launcher.as_mut().filter(|_| record.runtime != Kind::Bubblewrap) {
            let status = timeout(STEP_TIMEOUT, launcher.wait()).await.context("the runtime is stuck")??;
            ensure!(status.success(), "the runtime ended with {status}");
        }
        if record.runtime == Kind::Runsc {
            folder.close_door()?;
        }
        Ok(self.enclosure.watch_guest()?)
    }

    pub(super) async fn activate(
        mut self,
        home: Folder,
        (tag, lease, spec): (&Tag, Lease, &SandboxSpec),
        outbound: Result<&Outbound, &String>,
    ) -> anyhow::Result<Enclosure> {
        let activated = async {
            self.name(home, tag, lease, spec)?;
            let setup = self.setup(spec);
            self.connect_network(outbound, spec).await?;
            self.begin(&setup, tag).await
        };
        let activated = activated.await;
        Ok(self.settle(activated).await?.enclosure)
    }

    /// From here on, a later run of the agent would adopt it.
    fn name(&mut self, home: Folder, tag: &Tag, lease: Lease, spec: &SandboxSpec) -> anyhow::Result<()> {
        let Enclosure { folder, record, .. } = &mut self.enclosure;
        ensure!(record.blank.fits(&Blank::of(tag, spec)), "it was prepared for another template or size");
        record.tag = Some(tag.clone());
        folder.write_lease(lease)?;
        folder.write_record(record)?;
        folder.move_to(home)?;
        self.enclosure.freezer = Freezer::of(&self.enclosure);
        Ok(self.enclosure.freezer.as_ref().map_or(Ok(()), |freezer| freezer.guard())?)
    }

    fn setup(&self, spec: &SandboxSpec) -> Setup {
        let image = self.enclosure.image.as_ref().map(|unpacked| &unpacked.image);
        let mut env = image.map(|image| image.env.clone()).unwrap_or_default();
        env.extend(spec.env.expose().clone());
        Setup {
            command: spec.command.clone(),
            env,
            user: image.and_then(|image| image.user.clone()),
            workdir: image.and_then(|image| image.workdir.clone()),
            has_image: self.enclosure.record.blank.needs_image(),
            has_keeper: self.enclosure.record.runtime == Kind::Runsc,
            awaits_files: image.is_some_and(|image| image.is_on_host),
            resolv_conf: (spec.network == Network::Outbound).then(|| RESOLV_CONF.to_owned()),
        }
    }

    async fn connect_network(
        &mut self,
        outbound: Result<&Outbound, &String>,
        spec: &SandboxSpec,
    ) -> anyhow::Result<()> {
        let egress =
            (spec.network == Network::Outbound).then(|| spec.egress.as_deref().cloned().unwrap_or_default());
        // Plugging also brings up the loopback, which runsc leaves down.
        if egress.is_some() || (outbound.is_ok() && self.enclosure.record.runtime == Kind::Runsc) {
            self.plug(
                outbound.map_err(|why| anyhow!("this worker cannot give the network outbound: {why}"))?,
            )
            .await?;
        }
        // A link that is dropped takes its device with it.
        match self.link.take().zip(egress) {
            Some((link, egress)) => link.open(&egress).await,
            None => Ok(()),
        }
    }

    async fn say_setup(&mut self, setup: &Setup, tag: &Tag) -> anyhow::Result<()> {
        if let Some(cgroup) = &self.enclosure.record.cgroup {
            cgroup.limit_cpu(Some(tag.limits().cpu_millis))?;
        }
        self.pipes()?.say(&[serde_json::to_vec(setup)?, b"\n".into()].concat()).await
    }

    /// The guest runs nothing meanwhile, and still dies with the agent.
    pub(super) async fn unpack(&mut self, tag: &Tag, spec: &SandboxSpec) {
        let Some(image) = self.enclosure.image.clone().filter(|unpacked| unpacked.image.is_on_host) else {
            return;
        };
        let unpacking = async {
            self.say_setup(&self.setup(spec), tag).await?;
            let restoring = image.restore_into(self.enclosure.folder.connect().await?);
            timeout(RESTORE_TIMEOUT, restoring)
                .await
                .with_context(|| format!("its files took over {RESTORE_TIMEOUT:?}"))?
        };
        self.unpacked = Some(unpacking.await);
    }

    async fn begin(&mut self, setup: &Setup, tag: &Tag) -> anyhow::Result<()> {
        if setup.awaits_files {
            self.unpacked.take().context("its files were not unpacked")??;
            self.pipes()?.say(BEGIN).await?;
        } else {
            self.say_setup(setup, tag).await?;
        }
        // Once this is heard the command may have run, so the start cannot fail.
        self.pipes()?.expect(READY).await
    }

    /// Clears up after a step that failed.
    async fn settle(mut self, step: anyhow::Result<()>) -> anyhow::Result<Self> {
        let Err(error) = step else { return Ok(self) };
        let pipes = self.pipes.take();
        self.enclosure.kill().await;
        // A claim too small to hold the guest is no fault of this worker's, so it ends as out of memory.
        if self.enclosure.ran_out_of_memory() {
            return Ok(self);
        }
        let complaint = OptionFuture::from(pipes.map(Pipes::read_complaint)).await.flatten();
        self.enclosure.clear().await;
        Err(complaint.map(|complaint| anyhow!("{error:#}: {complaint}")).unwrap_or(error))
    }
}

impl Prepared for PreparedSandbox {
    fn is_alive(&self) -> bool {
        self.enclosure.is_alive()
    }

    async fn discard(self) {
        self.enclosure.remove().await;
    }
}
