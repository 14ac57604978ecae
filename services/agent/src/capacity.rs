//! How much of this machine sandboxes may have.

use std::path::Path;

use anyhow::{Context, ensure};
use sandfleet_events::Resources;
use sandfleet_events::agent::MAX_ROSTER;

use crate::cgroups::Cgroups;

/// A tenth of the memory, up to this, is kept for the system and the agent.
const MOST_RESERVED_MIB: u64 = 1024;
const MIB_PER_SLOT: u32 = 32;
const MOST_DETECTED_SLOTS: u32 = 1024;

/// Amounts that the operator gave, in place of those detected.
#[derive(Clone, Copy, Debug, Default)]
pub struct CapacityOverrides {
    pub cpu_millis: Option<u32>,
    pub memory_mib: Option<u32>,
    pub slots: Option<u32>,
    /// The free space that each sandbox's disk is promised.
    pub min_disk_mib: Option<u32>,
}

impl CapacityOverrides {
    pub(crate) fn apply_to(self, detected: Resources) -> anyhow::Result<Resources> {
        let capacity = Resources::new(
            self.cpu_millis.unwrap_or(detected.cpu_millis),
            self.memory_mib.unwrap_or(detected.memory_mib),
            self.slots.unwrap_or(detected.slots),
        );
        ensure!(
            capacity.slots as usize <= MAX_ROSTER,
            "--slots is {}: use at most {MAX_ROSTER}",
            capacity.slots
        );
        Ok(capacity.check()?)
    }
}

/// The result honours the agent's own CPU limit, and the memory limit of the cgroup that holds the sandboxes.
pub(crate) fn detect(cgroup: Option<&Path>) -> anyhow::Result<Resources> {
    let cpus = std::thread::available_parallelism().context("cannot count the CPUs")?.get();
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let total_mib = installed.min(Cgroups::memory_limit(cgroup).unwrap_or(u64::MAX)) >> 20;
    let memory_mib = u32::try_from(total_mib - (total_mib / 10).min(MOST_RESERVED_MIB))?;
    let slots = (memory_mib / MIB_PER_SLOT).clamp(1, MOST_DETECTED_SLOTS);
    Ok(Resources::new(u32::try_from(cpus * 1000)?, memory_mib, slots))
}
