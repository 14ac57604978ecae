//! The runtimes. Each is a folder that has a [`Plugin`] called `PLUGIN`, and is named in `for_each_driver!`, in
//! `sandfleet-events`. Only that list, and the exports below, name it outside its folder.
//!
//! The modules that are declared here are what runtimes share: `process` for any whose sandbox is a process of the
//! host's, and `oci` for those among them that follow the OCI runtime specification.

mod oci;
mod plugin;
mod process;
mod seccomp;

use std::path::Path;

use anyhow::Context;
use sandfleet_events::{Driver, for_each_driver};

pub(crate) use plugin::Plugin;
use plugin::Scope;
pub(crate) use process::GuestPrograms;
pub use process::{run_monitor, run_tether};
pub(crate) use qemu::is_accelerator_chosen;
pub use qemu::{names_in_file_request, run_file_server, stream as machine_stream};

macro_rules! plugins {
    ($($driver:ident $folder:ident),*) => {
        $(mod $folder;)*

        /// In the order of an agent that is given no `--driver`.
        pub(crate) static ALL: &[(Driver, &dyn Plugin)] = &[$((Driver::$driver, &$folder::PLUGIN)),*];
    };
}

for_each_driver!(plugins);

pub(crate) fn find(driver: Driver) -> anyhow::Result<&'static dyn Plugin> {
    let found = ALL.iter().find(|(name, _)| *name == driver).map(|(_, plugin)| *plugin);
    found.context("the driver is from a later release: upgrade this worker's agent")
}

/// Ends and removes whatever sandboxes are in the data folder of an agent that has stopped for good.
pub async fn remove_sandboxes(data: &Path) -> anyhow::Result<()> {
    remove(data, Scope::All).await
}

/// Removes the sandboxes that no claim has taken, which are of no use to a later run of the agent.
pub async fn remove_prepared(data: &Path) -> anyhow::Result<()> {
    remove(data, Scope::Prepared).await
}

async fn remove(data: &Path, scope: Scope) -> anyhow::Result<()> {
    for (_, plugin) in ALL {
        plugin.remove(data, scope).await?;
    }
    Ok(())
}
