//! Makes a sandbox's bundle, and has an OCI runtime's program run it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::Context;
use oci_spec::runtime::Spec;
use sandfleet_events::Driver;

use super::program::find;
use super::roots::{Roots, on_own_thread};
use super::{spec, stage};
use crate::machine::Machine;
use crate::runtimes::process::{GuestPrograms, Launch, Launched, Launcher};

/// What is particular to one program.
pub(crate) trait Flavor: Send + Sync + Sized + 'static {
    /// The program and its package have the driver's name.
    const DRIVER: Driver;

    fn detect(program: &Path) -> anyhow::Result<Self>;

    /// Adds the program's own options and `run` or `restore` to `command`, and adapts `spec`. The stage is set by now.
    fn configure(&self, launch: &Launch, command: &mut Command, spec: &mut Spec) -> anyhow::Result<()>;

    /// For a runtime whose memory another program restores.
    fn restore(&self, launch: Launch, command: Command, spec: Spec) -> anyhow::Result<Launched> {
        run_bundle(self, launch, command, spec)
    }
}

pub(crate) struct OciLauncher<F> {
    flavor: F,
    program: PathBuf,
    roots: Roots,
}

impl<F: Flavor> OciLauncher<F> {
    pub fn open(machine: &Machine) -> anyhow::Result<Arc<dyn Launcher>> {
        let name: &str = F::DRIVER.into();
        let (roots, program) = (Roots::open(F::DRIVER, machine)?, find(name, name)?);
        Ok(Arc::new(Self { flavor: F::detect(&program)?, program, roots }))
    }

    fn launch_from_own_thread(&self, mut launch: Launch) -> anyhow::Result<Launched> {
        let guest = launch.guest.clone().context("it was given no guest")?;
        let disk = self.roots.stage(&mut launch)?;
        let mut spec = spec::describe(&launch.spec, GuestPrograms::command(&guest, spec::GUEST_MOUNT_POINT))?;
        if launch.opens_files {
            spec::show_guest_files(&mut spec, launch.folder.path())?;
        }
        let command = Command::new(&self.program);
        let launched = match launch.memory {
            Some(_) => self.flavor.restore(launch, command, spec),
            None => run_bundle(&self.flavor, launch, command, spec),
        };
        Ok(Launched { disk: Some(disk), ..launched? })
    }
}

fn run_bundle<F: Flavor>(
    flavor: &F,
    launch: Launch,
    mut command: Command,
    mut spec: Spec,
) -> anyhow::Result<Launched> {
    flavor.configure(&launch, &mut command, &mut spec)?;
    spec.save(stage::path("config.json"))?;
    command.args(["--detach", "--pid-file"]).arg(launch.folder.pid_path());
    command.arg("--bundle").arg(stage::path(""));
    command.arg(format!("sandfleet-{:016x}", rand::random::<u64>()));
    let child = launch.spawn(command, []).with_context(|| format!("cannot run {}", F::DRIVER))?;
    Ok(Launched { child, disk: None, restorer: None, machine: None })
}

impl<F: Flavor> Launcher for OciLauncher<F> {
    fn launch(&self, launch: Launch) -> anyhow::Result<Launched> {
        on_own_thread(|| self.launch_from_own_thread(launch))
    }
}
