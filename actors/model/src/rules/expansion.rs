//! The ways to grow a pool, which expanders choose among.

use sandfleet_events::{Group, GroupId, Labels, Platform, Resources, WorkerId};

use super::load::Load;

/// Claims of one shape, which need room.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Want {
    pub size: Resources,
    pub selector: Labels,
    pub count: u32,
    /// The workers that they have failed to start on.
    pub failed_on: Vec<WorkerId>,
    /// They start from a checkpoint, which an older agent cannot read.
    pub has_checkpoint: bool,
    /// What their saved memory needs.
    pub memory: Option<Platform>,
}

/// One way to grow a pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Expansion {
    pub group: GroupId,
    pub settings: Group,
    /// What each machine would give out.
    pub usable: Resources,
    pub machines: u32,
    /// The claims that the machines would hold: waiting ones, or typical ones for headroom.
    pub claims: Vec<Want>,
}

impl Expansion {
    pub fn sandboxes(&self) -> u32 {
        self.claims.iter().map(|want| want.count).sum()
    }

    pub(crate) fn total(&self) -> Load {
        Load::from(self.usable).times(self.machines.into())
    }

    /// The shares of CPU and of memory that the claims would leave unused, added up.
    pub(crate) fn waste(&self) -> f64 {
        let used = self
            .claims
            .iter()
            .fold(Load::default(), |sum, want| sum + Load::from(want.size).times(want.count.into()));
        let Load([cpu, memory, _]) = used.zip(self.total(), |used, total| 1.0 - used / total.max(1.0));
        cpu + memory
    }

    /// For each sandbox, or with no claims for each machine.
    pub(crate) fn price(&self) -> f64 {
        let sandboxes = if self.claims.is_empty() { self.machines } else { self.sandboxes() };
        self.settings
            .price_per_hour
            .map_or(f64::MAX, |price| price * f64::from(self.machines) / f64::from(sandboxes))
    }
}
