//! The two steps of a start: booting a guest, and telling it what to run.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::{Network, SandboxSpec};
use sandfleet_guest::handover::{BEGIN, BOOTED, READY, Setup};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::cgroups::{Cgroup, MAX_TASKS};
use super::enclosure::{Enclosure, PATIENCE};
use super::folder::Folder;
use super::runtime::{Launch, Runtime};
use super::{Blank, Lease, Prepared, Tag};
use crate::network::{Outbound, RESOLV_CONF};

const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const RESTORE_TIMEOUT: Duration = Duration::from_mins(10);
const MAX_SAID_BYTES: u64 = 4096;

pub(crate) struct PreparedSandbox {
    enclosure: Enclosure,
}

impl PreparedSandbox {
    pub(super) async fn boot(enclosure: Enclosure, runtime: Arc<dyn Runtime>) -> anyhow::Result<Self> {
        let mut prepared = Self { enclosure };
        let booted = async {
            prepared.launch(runtime).await?;
            prepared.expect(BOOTED).await?;
            Ok(prepared.enclosure.watch_guest()?)
        };
        let booted = booted.await;
        prepared.settle(booted).await
    }

    async fn launch(&mut self, runtime: Arc<dyn Runtime>) -> anyhow::Result<()> {
        let (folder, record) = (self.enclosure.folder.clone(), self.enclosure.record.clone());
        let launch = move || {
            let files = folder.create(&record).context("cannot write the sandbox's folder")?;
            let mut cgroup_doors = Vec::new();
            if let Some(cgroup) = &record.cgroup {
                // The CPU limit comes later, so that it does not slow the boot.
                cgroup.create(record.blank.limits.memory_mib, MAX_TASKS)?;
                let doors = cgroup.doors().into_iter().map(|door| File::options().write(true).open(door));
                cgroup_doors = doors.collect::<io::Result<_>>()?;
            }
            runtime.launch(Launch { blank: record.blank, folder, files, cgroup_doors })
        };
        self.enclosure.launcher = Some(tokio::task::spawn_blocking(launch).await??);
        Ok(())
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
            if spec.network == Network::Outbound {
                let outbound = outbound.map_err(|why| anyhow!("this worker cannot give the network outbound: {why}"))?;
                self.attach(outbound, spec).await?;
            }
            self.begin(&setup, tag).await
        };
        let activated = activated.await;
        let Self { mut enclosure } = self.settle(activated).await?;
        if let Some(launcher) = &mut enclosure.launcher {
            (launcher.stdin, launcher.stdout, launcher.stderr) = (None, None, None);
        }
        Ok(enclosure)
    }

    /// From here on, a later run of the agent would adopt it.
    fn name(&mut self, home: Folder, tag: &Tag, lease: Lease, spec: &SandboxSpec) -> anyhow::Result<()> {
        let Enclosure { folder, record, .. } = &mut self.enclosure;
        ensure!(record.blank.fits(&Blank::of(tag, spec)), "it was prepared for another template or size");
        record.tag = Some(tag.clone());
        folder.write_lease(lease)?;
        folder.write_record(record)?;
        Ok(folder.move_to(home)?)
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
            awaits_files: image.is_some_and(|image| image.is_on_host),
            resolv_conf: (spec.network == Network::Outbound).then(|| RESOLV_CONF.to_owned()),
        }
    }

    async fn attach(&mut self, outbound: &Outbound, spec: &SandboxSpec) -> anyhow::Result<()> {
        let Enclosure { folder, record, .. } = &self.enclosure;
        let pid = folder.read_pid().filter(|_| self.is_alive()).context("its guest has ended")?;
        let doors = record.cgroup.as_ref().map(Cgroup::doors).unwrap_or_default();
        outbound.attach(pid.cast_unsigned(), doors, &spec.egress.as_deref().cloned().unwrap_or_default()).await
    }

    async fn begin(&mut self, setup: &Setup, tag: &Tag) -> anyhow::Result<()> {
        if let Some(cgroup) = &self.enclosure.record.cgroup {
            cgroup.limit_cpu(Some(tag.limits().cpu_millis))?;
        }
        self.say(&[serde_json::to_vec(setup)?, b"\n".into()].concat()).await?;
        if let Some(image) = self.enclosure.image.as_ref().filter(|_| setup.awaits_files) {
            let restoring = image.restore_into(self.enclosure.folder.connect().await?);
            timeout(RESTORE_TIMEOUT, restoring).await.with_context(|| format!("its files took over {RESTORE_TIMEOUT:?}"))??;
            self.say(BEGIN).await?;
        }
        // Once this is heard the command may have run, so the start cannot fail.
        self.expect(READY).await
    }

    async fn say(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let stdin = self.enclosure.launcher.as_mut().and_then(|launcher| launcher.stdin.as_mut());
        let saying = timeout(STEP_TIMEOUT, stdin.context("the guest has no input")?.write_all(line));
        saying.await.context("the guest does not listen")?.context("the guest ended before it was ready")
    }

    async fn expect(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let stdout = self.enclosure.launcher.as_mut().and_then(|launcher| launcher.stdout.as_mut());
        let mut answer = vec![0; line.len()];
        let hearing = timeout(STEP_TIMEOUT, stdout.context("the guest has no output")?.read_exact(&mut answer));
        let heard = hearing.await.map_err(|_| anyhow!("it did not start in {STEP_TIMEOUT:?}"))?;
        ensure!(heard.is_ok() && answer == line, "the guest ended before it was ready");
        Ok(())
    }

    /// Clears up after a step that failed.
    async fn settle(mut self, step: anyhow::Result<()>) -> anyhow::Result<Self> {
        let Err(error) = step else { return Ok(self) };
        self.enclosure.kill().await;
        // A claim too small to hold the guest is no fault of this worker's, so it ends as out of memory.
        if self.enclosure.ran_out_of_memory() {
            return Ok(self);
        }
        let complaint = self.read_complaint().await;
        self.enclosure.clear().await;
        Err(complaint.map_or(error, |complaint| anyhow!(complaint)))
    }

    async fn read_complaint(&mut self) -> Option<String> {
        let (stderr, mut said) = (self.enclosure.launcher.as_mut()?.stderr.take()?, Vec::new());
        timeout(PATIENCE, stderr.take(MAX_SAID_BYTES).read_to_end(&mut said)).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty())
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
