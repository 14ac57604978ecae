//! The real driver. It chooses a runtime for each sandbox, and finds them all again after a restart.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::agent::Report;
use sandfleet_events::{
    Claim, Driver as Kind, Epoch, IMAGES_LABEL, OUTBOUND_LABEL, Pin, SandboxSpec, SandboxUsage,
    TemplateSettings, Uid,
};
use sandfleet_guest::tail::Tail;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, watch};

use super::attempts::Attempts;
use super::cgroups::Cgroups;
use super::enclosure::Enclosure;
use super::folder::{Folder, Record};
use super::prepared::PreparedSandbox;
use super::remains::{BLANKS_FOLDER, SANDBOXES_FOLDER, find_all, remove_all};
use super::runtime::{self, Runtime};
use super::sandbox::{Directory, RealSandbox};
use super::{Blank, Driver, Files, Guests, Hold, Lease, Sandbox, Survivors, Tag, files, gauges, program};
use crate::DRIVER_LABEL;
use crate::images::Images;
use crate::network::Outbound;
use crate::space::{Need, Space};

/// Says what limits sandboxes on a worker: `cgroup-v2`, `cgroup-v1` or `monitor`.
const LIMITS_LABEL: &str = "sandfleet/limits";
const BOOTS_AT_ONCE: usize = 8;

pub(crate) struct Real {
    data: PathBuf,
    sandboxes: PathBuf,
    blanks: PathBuf,
    /// In the order of preference.
    runtimes: Vec<Arc<dyn Runtime>>,
    cgroups: Result<Cgroups, String>,
    space: Arc<Space>,
    images: Arc<Images>,
    outbound: Result<Outbound, String>,
    directory: Directory,
    boots: Semaphore,
    attempts: Mutex<Attempts>,
}

fn runs_images(kind: Kind) -> bool {
    kind != Kind::Bubblewrap
}

impl Real {
    /// It has no runtime until `offer`.
    pub fn new(
        data: &Path,
        cgroups: Result<Cgroups, String>,
        space: Arc<Space>,
        images: Arc<Images>,
        outbound: Result<Outbound, String>,
    ) -> anyhow::Result<Self> {
        // A runtime starts in another folder.
        let data = std::path::absolute(data)?;
        let [sandboxes, blanks] = [SANDBOXES_FOLDER, BLANKS_FOLDER].map(|name| data.join(name));
        for root in [&sandboxes, &blanks] {
            crate::create_private(root).with_context(|| format!("cannot create {}", root.display()))?;
        }
        let (directory, boots) = (Directory::default(), Semaphore::new(BOOTS_AT_ONCE));
        Ok(Self {
            attempts: Mutex::new(Attempts::new(&data)),
            data,
            sandboxes,
            blanks,
            runtimes: Vec::new(),
            cgroups,
            space,
            images,
            outbound,
            directory,
            boots,
        })
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.attempts.lock().expect("nothing panics under this lock")
    }

    /// Takes over the sandboxes that an earlier run left, and clears away those that have ended.
    pub async fn adopt(&self) -> anyhow::Result<Survivors<RealSandbox>> {
        let attempted = self.attempts().read().with_context(|| crate::cannot_use(&self.data))?;
        let exits = self.attempts().read_exits().with_context(|| crate::cannot_use(&self.data))?;
        let mut survivors = Survivors { attempted, exits, ..Survivors::default() };
        remove_all(&self.blanks).await?;
        let mut living = Vec::new();
        for enclosure in find_all(&self.sandboxes).await? {
            // A self-test that was cut short belongs to no log.
            let tag = enclosure.record.tag.clone().filter(|tag| tag.log != Uid(0));
            let Some((tag, lease)) = tag.zip(enclosure.folder.read_lease().ok()) else {
                enclosure.remove().await;
                continue;
            };
            if !enclosure.is_alive() {
                let exit = RealSandbox::new(enclosure, tag.clone(), &self.directory).remove().await;
                survivors.ended.push((tag, lease, exit));
                continue;
            }
            living.push((tag, lease, enclosure));
        }
        // By now those that have ended have made room.
        for (tag, lease, mut enclosure) in living {
            enclosure.take_over(&self.space).await;
            if let Some(pin) = enclosure.record.blank.pin.filter(|pin| !pin.is_on_host) {
                enclosure.image = self.images.pin(pin.image);
            }
            let mut sandbox = RealSandbox::new(enclosure, tag.clone(), &self.directory);
            sandbox.take_over(lease);
            survivors.living.push((tag, lease, sandbox));
        }
        self.cgroups.iter().for_each(Cgroups::sweep);
        Ok(survivors)
    }

    /// Starts a real sandbox on each, so that a worker never offers what its machine cannot do. With none named,
    /// it tries all. On a full disk it goes by the programs that are there, since it must still tend what runs.
    pub async fn offer(&mut self, named: &[Kind]) -> anyhow::Result<Vec<(Kind, anyhow::Result<()>)>> {
        let program = Arc::new(program::sealed_copy().context("cannot copy the guest's program")?);
        let mut verdicts = Vec::new();
        for &kind in if named.is_empty() { &runtime::ALL } else { named } {
            ensure!(
                verdicts.iter().all(|(tried, _)| *tried != kind),
                "--driver has {kind} twice: name it once"
            );
            let tried = async {
                let runtime = runtime::open(kind, &program, &self.data)?;
                ensure!(
                    !runs_images(kind) || self.cgroups.as_ref().is_ok_and(Cgroups::can_freeze),
                    "the driver {kind} needs cgroups, with the freezer: `sandfleet doctor` says what is missing"
                );
                if self.space.room_for(self.need(kind, None)) == 0 {
                    tracing::warn!("the disk has no room to test the driver {kind}");
                    return Ok(runtime);
                }
                let tested = self.self_test(Arc::clone(&runtime)).await;
                tested.with_context(|| {
                    format!("{kind} cannot make a sandbox here. It needs {}", runtime.needs())
                })?;
                Ok(runtime)
            };
            verdicts.push((kind, tried.await.map(|runtime| self.runtimes.push(runtime))));
        }
        Ok(verdicts)
    }

    /// From now on the worker offers only as many slots as it could give to the hungriest of its runtimes.
    pub fn offer_slots(&self) {
        let kinds = self.runtimes.iter().map(|runtime| runtime.kind());
        let hungriest = kinds.max_by_key(|kind| runs_images(*kind)).unwrap_or(Kind::Bubblewrap);
        self.space.offer_slots(self.need(hungriest, None));
    }

    fn need(&self, kind: Kind, pin: Option<Pin>) -> Need {
        let disk_mib = pin.map_or(TemplateSettings::default().disk_mib, |pin| pin.disk_mib);
        self.space.need(runs_images(kind).then_some(disk_mib))
    }

    async fn self_test(&self, runtime: Arc<dyn Runtime>) -> anyhow::Result<()> {
        let (uid, spec) = (Uid(rand::random()), Claim::default().validate()?.spec);
        let tag = Tag {
            memory_max_mib: None,
            id: uid.into(),
            uid,
            epoch: Epoch::default(),
            log: Uid(0),
            origin: None,
            size: spec.size(),
            on_deadline: spec.on_deadline,
        };
        let lease = Lease::until(self.uptime() + Duration::from_secs(10));
        let prepared = self.boot(&Blank::of(&tag, &spec), runtime, false).await?;
        self.activate(prepared, &tag, lease, Arc::new(spec)).await?.remove().await;
        Ok(())
    }

    fn choose(&self, blank: &Blank) -> anyhow::Result<Arc<dyn Runtime>> {
        let named = blank.pin.and_then(|pin| pin.driver);
        let suits =
            |kind| named.is_none_or(|named| named == kind) && (runs_images(kind) || !blank.needs_image());
        let runtime =
            self.runtimes.iter().find(|runtime| suits(runtime.kind())).ok_or_else(|| match named {
                Some(kind) => anyhow!(
                    "this worker cannot run the template with the driver {kind}: see its agent's --driver"
                ),
                None => anyhow!("this worker runs no images: give its agent the driver runc or runsc"),
            })?;
        Ok(Arc::clone(runtime))
    }

    /// One that `may_borrow` gets more free space on its disk than it is promised.
    async fn boot(
        &self,
        blank: &Blank,
        runtime: Arc<dyn Runtime>,
        may_borrow: bool,
    ) -> anyhow::Result<PreparedSandbox> {
        let name = Uid(rand::random());
        let cgroup = self.cgroups.as_ref().ok().map(|cgroups| cgroups.for_sandbox(name));
        let mut enclosure = Enclosure::new(
            Folder::new(&self.blanks, name),
            Record { tag: None, blank: *blank, runtime: runtime.kind(), cgroup },
        );
        if let Some(Pin { image, .. }) = blank.pin {
            enclosure.image = Some(self.images.get(image).await?);
        }
        let _turn = self.boots.acquire().await?;
        let need = self.need(runtime.kind(), blank.pin);
        enclosure.account = Some(Arc::new(self.space.admit(need, may_borrow).await?));
        PreparedSandbox::boot(enclosure, runtime, need.disk_mib, self.outbound.is_ok()).await
    }
}

impl Driver for Real {
    type Prepared = PreparedSandbox;
    type Sandbox = RealSandbox;

    const HAS_GUEST: bool = true;

    fn slots_on_disk(&self) -> watch::Receiver<u32> {
        self.space.slots()
    }

    async fn fetch(&self, blank: &Blank) -> anyhow::Result<()> {
        match blank.pin {
            Some(pin) => self.images.get(pin.image).await.map(drop),
            None => Ok(()),
        }
    }

    async fn prepare(&self, blank: &Blank) -> anyhow::Result<PreparedSandbox> {
        self.boot(blank, self.choose(blank)?, true).await
    }

    async fn warm_up(&self, prepared: &mut PreparedSandbox) {
        if let Ok(outbound) = &self.outbound {
            // If it fails, a claim that needs the network tries again, and is told why.
            let _ = prepared.plug(outbound).await;
        }
    }

    async fn unpack(&self, prepared: &mut PreparedSandbox, tag: &Tag, spec: &SandboxSpec) {
        prepared.unpack(tag, spec).await;
    }

    fn note_attempt(&self, uid: Uid) -> anyhow::Result<()> {
        self.attempts().note(uid).with_context(|| format!("cannot write in {}", self.data.display()))
    }

    fn note_exit(&self, exit: &Report) {
        if let Err(error) = self.attempts().note_exit(exit) {
            tracing::warn!("cannot write in {}: {error}", self.data.display());
        }
    }

    async fn activate(
        &self,
        prepared: PreparedSandbox,
        tag: &Tag,
        lease: Lease,
        spec: Arc<SandboxSpec>,
    ) -> anyhow::Result<RealSandbox> {
        let home = Folder::new(&self.sandboxes, tag.uid);
        let enclosure = prepared.activate(home, (tag, lease, &spec), self.outbound.as_ref()).await?;
        Ok(RealSandbox::new(enclosure, tag.clone(), &self.directory))
    }
}

impl Guests for Real {
    fn labels(&self) -> Vec<(String, String)> {
        let kinds = || self.runtimes.iter().map(|runtime| runtime.kind());
        let abilities = [(IMAGES_LABEL, kinds().any(runs_images)), (OUTBOUND_LABEL, self.outbound.is_ok())];
        let abilities = abilities.into_iter().filter(|(_, has)| *has).map(|(label, _)| label.to_owned());
        let offers = kinds().map(Kind::label).chain(abilities).map(|label| (label, true.to_string()));
        let first = kinds().next().map(|kind| (DRIVER_LABEL.to_owned(), kind.to_string()));
        let limits = self.cgroups.as_ref().map_or("monitor", Cgroups::version);
        offers.chain(first).chain([(LIMITS_LABEL.to_owned(), limits.to_owned())]).collect()
    }

    fn images(&self) -> Option<&Arc<Images>> {
        Some(&self.images)
    }

    async fn wake_guest(&self, sandbox: Uid) -> anyhow::Result<Option<Hold>> {
        self.directory.find(sandbox)?.wake_guest().await
    }

    async fn usage(&self, sandbox: Uid) -> anyhow::Result<SandboxUsage> {
        Ok(gauges::usage(&*self.directory.find(sandbox)?).await)
    }

    async fn with_files<T: Send + 'static>(
        &self,
        sandbox: Uid,
        read: impl FnOnce(Files<'_>) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        files::read_still(&*self.directory.find(sandbox)?, read).await
    }

    async fn connect(&self, sandbox: Uid) -> io::Result<UnixStream> {
        Folder::new(&self.sandboxes, sandbox).connect().await
    }

    fn output(&self, sandbox: Uid) -> io::Result<Tail> {
        Folder::new(&self.sandboxes, sandbox).read_output()
    }

    fn keep_output_from(&self, sandbox: Uid, offset: Option<u64>) -> io::Result<()> {
        Folder::new(&self.sandboxes, sandbox).keep_output_from(offset)
    }
}
