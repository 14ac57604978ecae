//! The simulated driver, for tests at scale. Its sandboxes run nothing, and die with the agent.

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use sandfleet_events::{Ability, Resources, SandboxSpec};

use super::{DRIVER_LABEL, Driver};
use crate::lease::Lease;
use crate::options::DriverKind;
use crate::runtime::{Allocation, BootSpec, Capabilities, Exit, Instance, Prepared, Purpose, Runtime};

pub(crate) const SIMULATED_CAPACITY: Resources = Resources::new(32_000, 65_536, 128);

/// The driver, its one runtime, and each of its sandboxes.
pub(crate) struct Simulated;

impl Simulated {
    /// A simulated worker offers everything, so that any claim can be simulated.
    pub fn labels() -> Vec<(String, String)> {
        let offers = Ability::ALL.into_iter().map(|ability| ability.label().into_owned());
        let name = (DRIVER_LABEL.to_owned(), DriverKind::Simulated.to_string());
        offers.map(|label| (label, true.to_string())).chain([name]).collect()
    }
}

impl Driver for Simulated {
    const HAS_GUEST: bool = false;

    fn runtime_for(&self, _: &BootSpec) -> anyhow::Result<&dyn Runtime> {
        Ok(self)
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
        _: Lease,
        _: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Arc<dyn Instance>>> {
        Box::pin(async { Ok(Arc::new(Self) as Arc<dyn Instance>) })
    }

    fn discard(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

impl Instance for Simulated {
    fn run(&self, _: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn freeze(&self, _: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }

    fn end(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async { Exit::default() })
    }
}
