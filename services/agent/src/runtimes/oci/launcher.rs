//! Makes a sandbox's bundle, and has an OCI runtime's program run it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow, ensure};
use oci_spec::runtime::Spec;
use sandfleet_events::Driver;

use super::loop_disk::LoopDisks;
use super::{loader, spec, stage};
use crate::host_users::has_every_user_id;
use crate::machine::Machine;
use crate::runtimes::process::{Disk, Launch, Launched, Launcher};

/// What is particular to one program.
pub(crate) trait Flavor: Send + Sync + Sized + 'static {
    /// The program and its package have the driver's name.
    const DRIVER: Driver;

    fn detect(program: &Path) -> anyhow::Result<Self>;

    /// Adds the program's own options and `run` to `command`, and adapts `spec`. The stage is set by now.
    fn configure(&self, launch: &Launch, command: &mut Command, spec: &mut Spec) -> anyhow::Result<()>;
}

pub(crate) struct OciLauncher<F> {
    flavor: F,
    program: PathBuf,
    libraries: PathBuf,
    /// Set once the libraries are in place. That waits for the first start, since an agent may begin on a full disk.
    guest_command: Mutex<Option<Vec<String>>>,
    disks: LoopDisks,
}

fn find(program: &str, package: &str) -> anyhow::Result<PathBuf> {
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
        Ok(Arc::new(Self {
            flavor: F::detect(&program)?,
            program,
            libraries: machine.data.join(loader::FOLDER),
            guest_command: Mutex::default(),
            disks: LoopDisks::new(mkfs),
        }))
    }

    fn guest_command(&self) -> anyhow::Result<Vec<String>> {
        let mut command = self.guest_command.lock().expect("nothing panics under this lock");
        if command.is_none() {
            *command = Some(loader::install(&self.libraries).context("cannot copy the guest's libraries")?);
        }
        Ok(command.clone().unwrap_or_default())
    }

    fn launch_from_own_thread(&self, launch: Launch) -> anyhow::Result<Launched> {
        let (guest_command, backing) = (self.guest_command()?, launch.folder.create_disk()?);
        let disk_mib = launch.disk_mib.context("it was given no size for its disk")?;
        let (device, _held) = self.disks.create(&backing, disk_mib).context("cannot make its disk")?;
        launch.folder.write_device(&device)?;
        let disk = Disk::mount(&device, backing).context("cannot mount its disk")?;
        let image = launch.image.as_ref().filter(|_| launch.spec.needs_image());
        stage::enter()?;
        stage::mount_root(&disk, image.map(|image| &image.layers[..]))?;
        stage::show(&self.libraries, loader::FOLDER)?;

        let (mut command, mut spec) =
            (Command::new(&self.program), spec::describe(&launch.spec, guest_command)?);
        command.arg("--root").arg(stage::path("state"));
        self.flavor.configure(&launch, &mut command, &mut spec)?;
        spec.save(stage::path("config.json"))?;
        command.args(["--detach", "--pid-file"]).arg(launch.folder.pid_path());
        command.arg("--bundle").arg(stage::path(""));
        command.arg(format!("sandfleet-{:016x}", rand::random::<u64>()));
        let child = launch.spawn(command, []).with_context(|| format!("cannot run {}", F::DRIVER))?;
        Ok(Launched { child, disk: Some(disk) })
    }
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
