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
/// A virtual machine's kernel and QEMU take about this much beside its claim's memory, and more for a large claim.
const MIB_PER_MACHINE: u32 = 160;
const MACHINES_DIVISOR: u32 = 4;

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

/// What is left of `detected` if every sandbox may be a virtual machine.
pub(crate) fn less_room_for_machines(detected: Resources) -> Resources {
    let kept_mib = detected.memory_mib / MACHINES_DIVISOR;
    let slots = detected.slots.min(kept_mib / MIB_PER_MACHINE).max(1);
    Resources::new(detected.cpu_millis, detected.memory_mib - kept_mib, slots)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_of_machines_offers_only_what_fits_beside_their_kernels() {
        let offered = |memory_mib, slots| less_room_for_machines(Resources::new(1000, memory_mib, slots));
        assert_eq!(offered(64_000, 1024), Resources::new(1000, 48_000, 100));
        assert_eq!(offered(400, 12), Resources::new(1000, 300, 1));
    }
}
