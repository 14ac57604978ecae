//! Makes a sandbox's bundle, and has an OCI runtime's program run it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use oci_spec::runtime::Spec;
use sandfleet_events::Driver;
use sandfleet_images::FIRST_HOST_ID;

use super::loop_disk::LoopDisks;
use super::{spec, stage};
use crate::host_users::has_every_user_id;
use crate::machine::Machine;
use crate::runtimes::process::{Disk, GuestPrograms, Launch, Launched, Launcher};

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
    disks: LoopDisks,
}

pub(crate) fn find(program: &str, package: &str) -> anyhow::Result<PathBuf> {
    let found = which::which(program).or_else(|_| which::which_in(program, Some("/usr/sbin:/sbin"), "/"));
    Ok(std::path::absolute(
        found.map_err(|_| anyhow!("{program} is not on PATH: install the {package} package"))?,
    )?)
}

impl<F: Flavor> OciLauncher<F> {
    pub fn open(machine: &Machine) -> anyhow::Result<Arc<dyn Launcher>> {
        let name: &str = F::DRIVER.into();
        ensure!(
            rustix::process::geteuid().is_root() && has_every_user_id(),
            "the driver {name} needs an agent that is root on its machine: run it so, or use bubblewrap"
        );
        let (program, mkfs) = (find(name, name)?, find("mkfs.ext4", "e2fsprogs")?);
        ensure!(
            machine.can_freeze(),
            "the driver {name} needs cgroups, with the freezer: `sandfleet doctor` says what is missing"
        );
        Ok(Arc::new(Self { flavor: F::detect(&program)?, program, disks: LoopDisks::new(mkfs) }))
    }

    fn launch_from_own_thread(&self, mut launch: Launch) -> anyhow::Result<Launched> {
        let guest = launch.guest.clone().context("it was given no guest")?;
        let backing = launch.folder.create_disk()?;
        let disk_mib = launch.disk_mib.context("it was given no size for its disk")?;
        let (device, _held) = self.disks.create(&backing, disk_mib).context("cannot make its disk")?;
        launch.folder.write_device(&device)?;
        let disk = Disk::mount(&device, backing).context("cannot mount its disk")?;
        let image = launch.image.as_ref().filter(|_| launch.spec.needs_image());
        stage::enter()?;
        stage::mount_root(&disk, image.map(|image| &image.layers[..]), launch.saved_files.take())?;
        if image.is_some() && launch.memory.is_none() {
            stage::check_root()?;
        }
        stage::show_guest(&guest)?;
        stage::show_slots(&launch.slots).context("cannot mount its volumes")?;
        if launch.opens_files || launch.memory.is_some() {
            launch.folder.give_guest_files_to(FIRST_HOST_ID + spec::guest_user(&launch.spec))?;
        }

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
    Ok(Launched { child, disk: None, restorer: None })
}

impl<F: Flavor> Launcher for OciLauncher<F> {
    fn launch(&self, launch: Launch) -> anyhow::Result<Launched> {
        let tokio = tokio::runtime::Handle::current();
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                let _context = tokio.enter();
                self.launch_from_own_thread(launch)
            });
            thread?.join().map_err(|_| anyhow!("the thread that starts it has panicked"))?
        })
    }
}
