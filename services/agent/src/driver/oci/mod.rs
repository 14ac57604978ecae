//! The runtimes runc and runsc. Each sandbox has a disk of its own, as a layer over an image or with the host's
//! `/usr`, and its users are not the host's.
//!
//! The runtime only starts it. From then on it is a process and a cgroup, as with bubblewrap.

mod disk;
mod loader;
mod runc;
mod runsc;
mod spec;
mod stage;
mod users;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::Driver as Kind;
use sandfleet_guest::handover::PROGRAM_FD;

use super::child;
use super::layer::Layer;
use super::runtime::{Launch, Launched, Runtime, spawn_with_pipes};
use crate::host_users::has_every_user_id;
use disk::Disks;

/// The folder of the guest's loader and libraries, in the data folder and on the stage.
const GUEST: &str = "guest";

pub(super) struct Oci {
    kind: Kind,
    runtime: PathBuf,
    reads_id_maps: bool,
    program: Arc<File>,
    libraries: PathBuf,
    /// Set once the libraries are in place. That waits for the first start, since an agent may begin on a full disk.
    guest_command: Mutex<Option<Vec<String>>>,
    disks: Disks,
}

fn find(program: &str, package: &str) -> anyhow::Result<PathBuf> {
    let found = which::which(program).or_else(|_| which::which_in(program, Some("/usr/sbin:/sbin"), "/"));
    Ok(std::path::absolute(
        found.map_err(|_| anyhow!("{program} is not on PATH: install the {package} package"))?,
    )?)
}

impl Oci {
    pub fn new(kind: Kind, program: Arc<File>, data: &Path) -> anyhow::Result<Self> {
        ensure!(
            rustix::process::geteuid().is_root() && has_every_user_id(),
            "the driver {kind} needs an agent that is root on its machine: run it so, or use bubblewrap"
        );
        let (runtime, mkfs) = (find(kind.into(), kind.into())?, find("mkfs.ext4", "e2fsprogs")?);
        let (libraries, guest_command) = (data.join(GUEST), Mutex::default());
        let reads_id_maps = kind == Kind::Runc && runc::reads_id_maps(&runtime)?;
        Ok(Self { kind, runtime, reads_id_maps, program, libraries, guest_command, disks: Disks::new(mkfs) })
    }

    fn guest_command(&self) -> anyhow::Result<Vec<String>> {
        let mut command = self.guest_command.lock().expect("nothing panics under this lock");
        if command.is_none() {
            *command = Some(loader::install(&self.libraries).context("cannot copy the guest's libraries")?);
        }
        Ok(command.clone().unwrap_or_default())
    }

    fn launch_from_own_thread(&self, launch: Launch) -> anyhow::Result<Launched> {
        let Launch { blank, folder, image, .. } = &launch;
        let (guest_command, backing) = (self.guest_command()?, folder.create_disk()?);
        let disk_mib = launch.disk_mib.context("it was given no size for its disk")?;
        let (device, _held) = self.disks.create(&backing, disk_mib).context("cannot make its disk")?;
        folder.write_device(&device)?;
        let layer = Layer::mount(&device, backing).context("cannot mount its disk")?;
        stage::enter()?;
        stage::mount_root(
            &layer,
            image.as_ref().filter(|_| blank.needs_image()).map(|image| &image.layers[..]),
        )?;
        stage::show(&self.libraries, GUEST)?;

        let mut command = Command::new(&self.runtime);
        command.arg("--root").arg(stage::path("state"));
        let config = match self.kind {
            Kind::Runsc => runsc::configure(&mut command, &launch, &guest_command)?,
            _ => runc::configure(&mut command, blank, &guest_command, self.reads_id_maps)?,
        };
        fs::write(stage::path("config.json"), config.to_string())?;
        command.args(["--detach", "--pid-file"]).arg(folder.pid_path()).arg("--bundle").arg(stage::path(""));
        command.arg(format!("sandfleet-{:016x}", rand::random::<u64>()));

        let inherited =
            launch.files.numbered().into_iter().chain([(PROGRAM_FD, self.program.try_clone()?.into())]);
        child::detach(&mut command, launch.cgroup_doors, inherited)?;
        let child = spawn_with_pipes(command).with_context(|| format!("cannot run {}", self.kind))?;
        Ok(Launched { child, layer: Some(layer) })
    }
}

impl Runtime for Oci {
    fn kind(&self) -> Kind {
        self.kind
    }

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

    fn needs(&self) -> &'static str {
        match self.kind {
            Kind::Runsc => "version 20240729 or later, Linux 5.13, loop devices, ext4 and overlayfs",
            _ => "version 1.1 or later, Linux 5.13, loop devices, ext4 and overlayfs",
        }
    }
}
