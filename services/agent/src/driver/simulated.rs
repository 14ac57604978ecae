//! The simulated driver, for scale and simulation. Its sandboxes run nothing, and die with the agent.

use std::io;
use std::sync::Arc;

use anyhow::bail;
use sandfleet_events::{Ability, Resources, SandboxSpec, SandboxUsage, Uid};
use sandfleet_guest::tail::Tail;
use tokio::net::UnixStream;

use super::{Blank, Driver, Exit, Files, Guests, Hold, Lease, Prepared, Sandbox, Tag};
use crate::images::Images;
use crate::{DRIVER_LABEL, DriverKind};

pub(crate) const SIMULATED_CAPACITY: Resources = Resources::new(32_000, 65_536, 128);

pub(crate) struct Simulated;

pub(crate) struct SimulatedSandbox;

impl Driver for Simulated {
    type Prepared = SimulatedSandbox;
    type Sandbox = SimulatedSandbox;

    const HAS_GUEST: bool = false;

    async fn prepare(&self, _: &Blank) -> anyhow::Result<SimulatedSandbox> {
        Ok(SimulatedSandbox)
    }

    async fn activate(
        &self,
        prepared: SimulatedSandbox,
        _: &Tag,
        _: Lease,
        _: Arc<SandboxSpec>,
    ) -> anyhow::Result<SimulatedSandbox> {
        Ok(prepared)
    }
}

impl Guests for Simulated {
    /// It offers everything, so that any claim can be simulated.
    fn labels(&self) -> Vec<(String, String)> {
        let offers = Ability::ALL.into_iter().map(|ability| ability.label().into_owned());
        let name = (DRIVER_LABEL.to_owned(), DriverKind::Simulated.to_string());
        offers.map(|label| (label, true.to_string())).chain([name]).collect()
    }

    fn images(&self) -> Option<&Arc<Images>> {
        None
    }

    async fn wake_guest(&self, _: Uid) -> anyhow::Result<Option<Hold>> {
        bail!("a simulated sandbox has no guest")
    }

    async fn usage(&self, _: Uid) -> anyhow::Result<SandboxUsage> {
        bail!("a simulated sandbox uses nothing")
    }

    async fn with_files<T: Send + 'static>(
        &self,
        _: Uid,
        _: impl FnOnce(Files<'_>) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        bail!("a simulated sandbox has no files")
    }

    async fn connect(&self, _: Uid) -> io::Result<UnixStream> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn output(&self, _: Uid) -> io::Result<Tail> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Prepared for SimulatedSandbox {
    fn is_alive(&self) -> bool {
        true
    }

    async fn discard(self) {}
}

impl Sandbox for SimulatedSandbox {
    async fn set_lease(&mut self, _: Lease) -> io::Result<()> {
        Ok(())
    }

    async fn ended(&mut self) {
        std::future::pending().await
    }

    fn strain(&mut self) -> Option<String> {
        None
    }

    async fn remove(self) -> Exit {
        Exit::default()
    }
}
