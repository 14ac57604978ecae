//! The driver of a real machine. It offers the runtimes that work here, and chooses one for each sandbox.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::future::join_all;
use sandfleet_events::agent::{Report, RestoreOrder, SaveOrder};
use sandfleet_events::{
    CHECKPOINTS_LABEL, Checkpoint, Claim, Driver as Kind, IMAGES_LABEL, OUTBOUND_LABEL, Platform,
    SandboxSpec, Saved, Saves, WorkerId,
};
use tokio::sync::watch;

use super::attempts::Attempts;
use super::{DRIVER_LABEL, Driver, Loaded, SaveError, Survivors, checkpoints};
use crate::cgroups::Cgroups;
use crate::chunks::{Fetched, Precopy};
use crate::data_folder::cannot_use;
use crate::lease::Lease;
use crate::machine::Machine;
use crate::resident::Resident;
use crate::runtime::{Allocation, BootSpec, Capabilities, Prepared, Purpose, Runtime};
use crate::runtimes::{self, Plugin};
use crate::status::Attempt;

/// Says what limits sandboxes on a worker: `cgroup-v2`, `cgroup-v1` or `monitor`.
const LIMITS_LABEL: &str = "sandfleet/limits";
const SELF_TEST_LEASE: Duration = Duration::from_secs(30);

pub(crate) struct Real {
    pub machine: Arc<Machine>,
    /// In the order of preference.
    offered: Vec<Offered>,
    attempts: Mutex<Attempts>,
}

struct Offered {
    kind: Kind,
    runtime: Box<dyn Runtime>,
    /// An error says why the runtime cannot save memory here.
    platform: Result<Platform, String>,
}

impl Real {
    /// The driver has no runtime until `offer`.
    pub fn new(machine: Machine) -> Self {
        let attempts = Mutex::new(Attempts::new(&machine.data));
        Self { machine: Arc::new(machine), offered: Vec::new(), attempts }
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.attempts.lock().expect("nothing panics under this lock")
    }

    /// Takes over the sandboxes that an earlier run left, also those of runtimes that are not offered any more.
    pub async fn adopt(&self) -> anyhow::Result<Survivors> {
        let attempted = self.attempts().read().with_context(|| cannot_use(&self.machine.data))?;
        let exits = self.attempts().read_exits().with_context(|| cannot_use(&self.machine.data))?;
        let mut survivors = Survivors { attempted, exits, ..Survivors::default() };
        for (_, plugin) in runtimes::ALL {
            let found = plugin.adopt(&self.machine).await?;
            survivors.living.extend(found.living);
            survivors.ended.extend(found.ended);
        }
        self.machine.cgroups.iter().for_each(Cgroups::sweep);
        Ok(survivors)
    }

    /// Offers each of the `named` runtimes that works here, or with none named, each default one. An error says why not.
    pub async fn offer(&mut self, named: &[Kind]) -> anyhow::Result<Vec<(Kind, anyhow::Result<()>)>> {
        let all: Vec<_> =
            runtimes::ALL.iter().map(|(kind, _)| *kind).filter(|kind| kind.is_offered_by_default()).collect();
        let mut verdicts = Vec::new();
        let mut working = Vec::new();
        for &kind in if named.is_empty() { &all[..] } else { named } {
            ensure!(
                verdicts.iter().all(|(tried, _)| *tried != kind),
                "--driver has {kind} twice: name it once"
            );
            let opened = self.open(kind, runtimes::find(kind)?).await;
            verdicts.push((kind, opened.map(|runtime| working.push((kind, runtime)))));
        }
        let probe = async |(kind, runtime): (Kind, Box<dyn Runtime>)| {
            let platform = runtime.probe_memory().await.map_err(|error| format!("{error:#}"));
            Offered { kind, runtime, platform }
        };
        self.offered = join_all(working.into_iter().map(probe)).await;
        Ok(verdicts)
    }

    /// For each runtime that is offered: why it cannot save memory, if it cannot.
    pub fn memory_verdicts(&self) -> Vec<(Kind, Result<(), String>)> {
        self.offered.iter().map(|offered| (offered.kind, offered.platform.clone().map(drop))).collect()
    }

    fn restorers(&self) -> impl Iterator<Item = (&Offered, &Platform)> {
        self.offered.iter().filter_map(|offered| Some((offered, offered.platform.as_ref().ok()?)))
    }

    /// Starts a real sandbox, so that a worker never offers what its machine cannot do. On a full disk it goes by the
    /// programs that are there, since the agent must still look after what runs.
    async fn open(&self, kind: Kind, plugin: &'static dyn Plugin) -> anyhow::Result<Box<dyn Runtime>> {
        let runtime = plugin.open(&self.machine)?;
        let capabilities = runtime.capabilities();
        tracing::debug!(?capabilities, "testing the driver {kind}");
        if self.machine.space.room_for(self.machine.space_needed(capabilities, None)) == 0 {
            tracing::warn!("the disk has no room to test the driver {kind}");
            return Ok(runtime);
        }
        let tested = self.self_test(&*runtime).await;
        tested.map_err(crate::apparmor::explain).with_context(|| {
            format!("{kind} cannot make a sandbox here. It needs {}", plugin.requirements())
        })?;
        Ok(runtime)
    }

    async fn self_test(&self, runtime: &dyn Runtime) -> anyhow::Result<()> {
        let spec = Claim::default().validate()?.spec;
        let allocation = Allocation::for_self_test(&spec);
        let prepared = runtime.start(BootSpec::of(&allocation, &spec), Purpose::SelfTest).await?;
        let lease = Lease::until(self.uptime() + SELF_TEST_LEASE);
        let instance = prepared.activate(&allocation, lease, &spec).await?;
        instance.end().await;
        Ok(())
    }

    fn capabilities(&self) -> impl Iterator<Item = Capabilities> {
        self.offered.iter().map(|offered| offered.runtime.capabilities())
    }

    /// From now on the worker offers only as many slots as its disk could give to the most demanding runtime.
    pub fn offer_slots(&self) {
        let most_demanding = self.capabilities().max_by_key(|runtime| runtime.has_disk).unwrap_or_default();
        self.machine.space.offer_slots(self.machine.space_needed(most_demanding, None));
    }

    /// What selectors should know of this worker.
    pub fn labels(&self) -> Vec<(String, String)> {
        let kinds = || self.offered.iter().map(|offered| offered.kind);
        let abilities = [
            (IMAGES_LABEL, self.capabilities().any(|runtime| runtime.runs_images)),
            (OUTBOUND_LABEL, self.machine.outbound.is_ok()),
            (sandfleet_events::EGRESS_LABEL, self.machine.outbound.is_ok()),
            (sandfleet_events::PROCESS_LABEL, true),
            (CHECKPOINTS_LABEL, self.restorers().next().is_some()),
        ];
        let abilities = abilities.into_iter().filter(|(_, has)| *has).map(|(label, _)| label.to_owned());
        let offers = kinds().map(Kind::label).chain(abilities).map(|label| (label, true.to_string()));
        let first = kinds().next().map(|kind| (DRIVER_LABEL.to_owned(), kind.to_string()));
        let offers = offers.chain(self.machine.volumes.iter().flat_map(|store| store.labels()));
        let limits = self.machine.cgroups.as_ref().map_or("monitor", Cgroups::version);
        offers.chain(first).chain([(LIMITS_LABEL.to_owned(), limits.to_owned())]).collect()
    }
}

impl Driver for Real {
    const HAS_GUEST: bool = true;

    type Content = Arc<Fetched>;

    fn runtime_for(&self, spec: &BootSpec) -> anyhow::Result<&dyn Runtime> {
        let named = spec.pin.and_then(|pin| pin.driver);
        let suits = |offered: &&Offered| {
            named.is_none_or(|named| named == offered.kind)
                && (offered.runtime.capabilities().runs_images || !spec.needs_image())
        };
        let offered = self.offered.iter().find(suits).ok_or_else(|| match named {
            Some(kind) => anyhow!(
                "this worker cannot run the template with the driver {kind}: see its agent's --driver"
            ),
            None => anyhow!("this worker runs no images: give its agent the driver runc, runsc or qemu"),
        })?;
        Ok(&*offered.runtime)
    }

    fn slots_on_disk(&self) -> watch::Receiver<u32> {
        self.machine.space.slots()
    }

    async fn fetch(&self, spec: &BootSpec) -> anyhow::Result<()> {
        match spec.pin {
            Some(pin) => self.machine.images.get(pin.image).await.map(drop),
            None => Ok(()),
        }
    }

    async fn archive_for(&self, spec: &BootSpec) -> anyhow::Result<Option<File>> {
        let Some(pin) = spec.pin.filter(|pin| pin.is_on_host) else { return Ok(None) };
        self.machine.images.get(pin.image).await?.open_archive()
    }

    fn platforms(&self) -> Option<Arc<[Platform]>> {
        Some(self.restorers().map(|(_, platform)| platform.clone()).collect())
    }

    fn saves(&self, sandbox: &Resident) -> Option<Saves> {
        let saves = sandbox.instance.saves()?;
        let is_proven = self.restorers().any(|(offered, _)| Some(offered.kind) == saves.driver);
        Some(if is_proven { saves } else { Saves { keeps: Saved::Files, ..saves } })
    }

    async fn precopy(&self, sandbox: &Resident, order: &SaveOrder) -> Result<Option<Precopy>, SaveError> {
        checkpoints::precopy(&self.machine, sandbox, order).await.map(Some)
    }

    async fn forward(&self, precopy: &Precopy) {
        if let Err(error) = self.machine.chunks.forward(precopy).await {
            tracing::warn!("the new worker will fetch a sandbox only once it is frozen: {error:#}");
        }
    }

    async fn save(
        &self,
        sandbox: &Resident,
        order: &SaveOrder,
        precopy: Option<Precopy>,
        worker: &WorkerId,
    ) -> Result<Checkpoint, SaveError> {
        checkpoints::save(&self.machine, sandbox, order, precopy, worker).await
    }

    async fn load(
        &self,
        allocation: &Allocation,
        order: &RestoreOrder,
    ) -> anyhow::Result<Loaded<Self::Content>> {
        checkpoints::load(&self.machine, allocation.uid, order).await.context("cannot get its checkpoint")
    }

    async fn restore(
        &self,
        content: Self::Content,
        order: &RestoreOrder,
        allocation: &Allocation,
        spec: &SandboxSpec,
    ) -> anyhow::Result<Box<dyn Prepared>> {
        let runtime = match checkpoints::memory_of(order) {
            None => self.runtime_for(&BootSpec::of(allocation, spec))?,
            Some(saved) => {
                let found = self.restorers().find(|(_, platform)| platform.can_restore(saved));
                &*found
                    .context("no driver of this worker can restore its memory: see `sandfleet doctor`")?
                    .0
                    .runtime
            }
        };
        runtime.restore(checkpoints::open(&content, order)?, allocation, spec).await
    }

    fn note_attempt(&self, attempt: Attempt) -> anyhow::Result<()> {
        self.attempts()
            .note(attempt)
            .with_context(|| format!("cannot write in {}", self.machine.data.display()))
    }

    fn note_exit(&self, exit: &Report) {
        if let Err(error) = self.attempts().note_exit(exit) {
            tracing::warn!("cannot write in {}: {error}", self.machine.data.display());
        }
    }
}
