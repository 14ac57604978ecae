//! What an agent could offer on this machine.

use std::path::Path;

use sandfleet_events::Driver;

use super::real::Real;
use crate::cgroups::Cgroups;
use crate::machine::{CacheSizes, Machine};
use crate::network::{Options, Outbound};

/// Each error says why not.
pub struct Probed {
    pub drivers: Vec<(Driver, anyhow::Result<()>)>,
    /// For each driver that works: whether it saves memory.
    pub memory: Vec<(Driver, Result<(), String>)>,
    pub limits: Result<(), String>,
    pub freezer: Result<(), String>,
    pub outbound: Result<(), String>,
}

/// Starts and removes one sandbox with each driver, under the empty folder `scratch`.
pub async fn probe(scratch: &Path) -> anyhow::Result<Probed> {
    let cgroups = Cgroups::prepare();
    let machine = Machine::open(
        scratch,
        cgroups,
        Outbound::probe(&Options::default(), scratch).await,
        None,
        CacheSizes::default(),
    )?;
    let limits = Cgroups::check_cpu_limit(&machine.cgroups);
    let freezer = match machine.can_freeze() {
        true => Ok(()),
        false => {
            Err("without the cgroup freezer a pause only sends SIGSTOP, which a process can undo".to_owned())
        }
    };
    let outbound = machine.outbound.as_ref().map(drop).map_err(String::clone);
    let mut real = Real::new(machine);
    // A machine's boot takes a while, and few workers are meant for it.
    let is_tried =
        |driver: &Driver| driver.is_offered_by_default() || crate::runtimes::is_accelerator_chosen();
    let tried: Vec<_> = crate::runtimes::ALL.iter().map(|(driver, _)| *driver).filter(is_tried).collect();
    let drivers = real.offer(&tried).await?;
    Ok(Probed { drivers, memory: real.memory_verdicts(), limits, freezer, outbound })
}
