//! What an agent could offer on this machine.

use std::path::Path;
use std::sync::Arc;

use sandfleet_events::Driver;

use super::Cgroups;
use super::real::Real;
use crate::images::Images;
use crate::network::{Options, Outbound};
use crate::space::Space;

/// Each error says why not.
pub struct Probed {
    pub drivers: Vec<(Driver, anyhow::Result<()>)>,
    pub limits: Result<(), String>,
    pub freezer: Result<(), String>,
    pub outbound: Result<(), String>,
}

/// Starts and removes one sandbox with each driver, under the empty folder `scratch`.
pub async fn probe(scratch: &Path) -> anyhow::Result<Probed> {
    let cgroups = Cgroups::prepare();
    let limits = Cgroups::check_cpu_limit(&cgroups);
    let freezer = match cgroups.as_ref().is_ok_and(Cgroups::can_freeze) {
        true => Ok(()),
        false => {
            Err("without the cgroup freezer a pause only sends SIGSTOP, which a process can undo".to_owned())
        }
    };
    let outbound = Outbound::probe(&Options::default(), scratch).await;
    let has_outbound = outbound.as_ref().map(drop).map_err(String::clone);
    let space = Space::open(scratch, None)?;
    let images = Images::open(&scratch.join(crate::IMAGES_FOLDER), 0, Arc::clone(&space))?;
    let mut driver = Real::new(scratch, cgroups, space, images, outbound)?;
    Ok(Probed { drivers: driver.offer(&[]).await?, limits, freezer, outbound: has_outbound })
}
