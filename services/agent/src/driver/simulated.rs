//! The simulated driver, for scale and simulation. Its sandboxes run nothing, and die with the agent.

use std::io;
use std::sync::Arc;

use sandfleet_events::{Resources, SandboxSpec, Uid};
use sandfleet_guest::tail::Tail;
use tokio::net::UnixStream;

use super::{Driver, Exit, Lease, Sandbox, Tag};

pub(crate) const SIMULATED_CAPACITY: Resources =
    Resources { cpu_millis: 32_000, memory_mib: 65_536, slots: 128 };

pub(crate) struct Simulated;

pub(crate) struct SimulatedSandbox;

impl Driver for Simulated {
    type Sandbox = SimulatedSandbox;

    const HAS_GUEST: bool = false;

    fn labels(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    async fn start(&self, _: &Tag, _: Lease, _: Arc<SandboxSpec>) -> anyhow::Result<SimulatedSandbox> {
        Ok(SimulatedSandbox)
    }

    async fn connect(&self, _: Uid) -> io::Result<UnixStream> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn output(&self, _: Uid) -> io::Result<Tail> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Sandbox for SimulatedSandbox {
    async fn set_lease(&mut self, _: Lease) -> io::Result<()> {
        Ok(())
    }

    async fn ended(&mut self) {
        std::future::pending().await
    }

    async fn remove(self) -> Exit {
        Exit::default()
    }
}
