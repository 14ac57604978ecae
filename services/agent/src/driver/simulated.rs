//! The simulated driver, for tests at scale. Its sandboxes run nothing, and die with the agent.
//! Their checkpoints are stored at once, and have no bytes.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use futures::future::BoxFuture;
use sandfleet_events::agent::{RestoreOrder, SaveOrder};
use sandfleet_events::{
    Ability, CHECKPOINTS_LABEL, Checkpoint, Digest, Env, Platform, Resources, SandboxSpec, Saved, Saves,
    WorkerId,
};

use super::{DRIVER_LABEL, Driver, Loaded, SaveError};
use crate::chunks::Precopy;
use crate::lease::Lease;
use crate::options::DriverKind;
use crate::resident::Resident;
use crate::runtime::{Allocation, BootSpec, Capabilities, Exit, Instance, Prepared, Purpose, Runtime};

pub(crate) const SIMULATED_CAPACITY: Resources = Resources::new(32_000, 65_536, 128);

static PLATFORM: LazyLock<Arc<Platform>> = LazyLock::new(|| {
    let format = DriverKind::Simulated.to_string();
    Arc::new(Platform { driver: None, format, version: 1, cpu_features: Vec::new(), host: None, guest: None })
});

/// The driver, its one runtime, and each of its guests.
pub(crate) struct Simulated;

struct Sandbox {
    never_ran: AtomicBool,
}

impl Simulated {
    /// A simulated worker offers everything, so that any claim can be simulated.
    pub fn labels() -> Vec<(String, String)> {
        let offers = Ability::ALL.into_iter().map(|ability| ability.label().into_owned());
        let offers = offers.chain([CHECKPOINTS_LABEL.to_owned()]);
        let name = (DRIVER_LABEL.to_owned(), DriverKind::Simulated.to_string());
        offers.map(|label| (label, true.to_string())).chain([name]).collect()
    }
}

impl Driver for Simulated {
    const HAS_GUEST: bool = false;

    type Content = ();

    fn runtime_for(&self, _: &BootSpec) -> anyhow::Result<&dyn Runtime> {
        Ok(self)
    }

    fn platforms(&self) -> Option<Arc<[Platform]>> {
        Some(Arc::new([Platform::clone(&PLATFORM)]))
    }

    async fn save(
        &self,
        _: &Resident,
        order: &SaveOrder,
        _: Option<Precopy>,
        worker: &WorkerId,
    ) -> Result<Checkpoint, SaveError> {
        Ok(Checkpoint {
            id: order.id,
            manifest: Digest::default(),
            key: order.key.source,
            parts: Vec::new(),
            worker: worker.clone(),
            memory: (order.keeps == Saved::Memory).then(|| Arc::clone(&PLATFORM)),
        })
    }

    async fn load(&self, _: &Allocation, _: &RestoreOrder) -> anyhow::Result<Loaded<()>> {
        Ok(Loaded { content: (), history: Default::default(), env: Env::default() })
    }

    async fn restore(
        &self,
        (): (),
        _: &RestoreOrder,
        _: &Allocation,
        _: &SandboxSpec,
    ) -> anyhow::Result<Box<dyn Prepared>> {
        Ok(Box::new(Self))
    }
}

impl Runtime for Simulated {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn start(&self, _: BootSpec, _: Purpose) -> BoxFuture<'_, anyhow::Result<Box<dyn Prepared>>> {
        Box::pin(async { Ok(Box::new(Self) as Box<dyn Prepared>) })
    }
}

impl Prepared for Simulated {
    fn is_alive(&self) -> bool {
        true
    }

    fn activate<'a>(
        self: Box<Self>,
        _: &'a Allocation,
        lease: Lease,
        _: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Arc<dyn Instance>>> {
        Box::pin(
            async move { Ok(Arc::new(Sandbox { never_ran: lease.is_frozen().into() }) as Arc<dyn Instance>) },
        )
    }

    fn discard(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

impl Instance for Sandbox {
    fn run(&self, _: Lease) -> BoxFuture<'_, io::Result<()>> {
        self.never_ran.store(false, Relaxed);
        Box::pin(async { Ok(()) })
    }

    fn freeze(&self, _: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn saves(&self) -> Option<Saves> {
        Some(Saves { keeps: Saved::Memory, driver: None })
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }

    fn end(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async { Exit { never_ran: self.never_ran.load(Relaxed), ..Exit::default() } })
    }
}
