//! What a runtime's folder gives the agent.

use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::machine::Machine;
use crate::runtime::{Adopted, Ended, Runtime};

/// Sandboxes outlive the agent and its `--driver`, so only `open` may need the runtime's programs.
pub(crate) trait Plugin: Sync {
    /// An error says what the machine lacks.
    fn open(&'static self, machine: &Arc<Machine>) -> anyhow::Result<Box<dyn Runtime>>;

    /// What the runtime needs of a machine, for an operator whose machine cannot start a sandbox with it.
    fn requirements(&self) -> &'static str;

    /// Takes over this runtime's sandboxes from an earlier run of the agent, and removes all but the living.
    fn adopt<'a>(&'static self, machine: &'a Machine) -> BoxFuture<'a, anyhow::Result<Found>>;

    /// Ends and removes this runtime's sandboxes in a data folder that no agent uses.
    fn remove<'a>(&'static self, data: &'a Path, scope: Scope) -> BoxFuture<'a, anyhow::Result<()>>;
}

#[derive(Default)]
pub(crate) struct Found {
    pub living: Vec<Adopted>,
    pub ended: Vec<Ended>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// Only the sandboxes that were never activated.
    Prepared,
    All,
}
