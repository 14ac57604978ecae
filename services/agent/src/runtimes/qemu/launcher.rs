//! Makes a sandbox's root, and starts its file server and its QEMU.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use sandfleet_events::Driver;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::accelerator::Accelerator;
use super::booted::{BootedImage, BootedImages, Recipe};
use super::dump::{self, Migration, Ram};
use super::kernel::Kernel;
use super::machine::{self, Description, Machine, Memory, Shape, Sockets};
use super::monitor::Monitor;
use super::program::Program;
use super::{files, jail};
use crate::runtime::BootSpec;
use crate::runtimes::oci::{Roots, on_own_thread};
use crate::runtimes::process::{Checkpointer, Launch, Launched, LaunchedMachine, Launcher, freeze};

pub(super) struct QemuLauncher {
    accelerator: Accelerator,
    roots: Roots,
    images: Arc<BootedImages>,
    /// Starts wait here for a boot, where they hold up no start that needs none.
    booting: tokio::sync::Mutex<()>,
}

/// What a machine starts from.
enum Origin {
    Booted(BootedImage),
    /// The memory of a checkpoint.
    Dump(PathBuf),
}

impl QemuLauncher {
    pub fn open(host: &crate::machine::Machine) -> anyhow::Result<Arc<dyn Launcher>> {
        ensure!(cfg!(target_arch = "x86_64"), "the driver qemu runs only on x86-64: use runsc");
        let accelerator = Accelerator::chosen()?;
        accelerator.device()?;
        let roots = Roots::open(Driver::Qemu, host)?;
        Program::installed()?;
        Kernel::find()?;
        if accelerator == Accelerator::Tcg {
            tracing::warn!(
                "the driver qemu emulates its machines, which is no security boundary: use it only for tests"
            );
        }
        let images = Arc::new(BootedImages::open(&host.data, Arc::clone(&host.space))?);
        Ok(Arc::new(Self { accelerator, roots, images, booting: Default::default() }))
    }

    fn launch_from_own_thread(
        &self,
        mut launch: Launch,
        recipe: &Recipe,
        origin: Origin,
    ) -> anyhow::Result<Launched> {
        let (folder, cgroup) = (launch.folder.clone(), launch.cgroup.clone().context("it has no cgroup")?);
        let description = describe(&launch.spec, recipe.shape, &origin)?;
        description.write(folder.path())?;
        let disk = self.roots.stage(&mut launch)?;
        jail::leave_host_network()?;
        let export = files::Export {
            folder: &folder,
            kernel: &recipe.kernel,
            guest: &recipe.guest,
            sandbox: Some(files::Sandbox { spec: launch.spec, has_network: launch.may_get_uplink }),
            saved: Some(origin.folder()),
            cgroup_join_files: launch.copy_cgroup_join_files()?,
        };
        let ram = origin.ram();
        let machine = Machine {
            program: &recipe.program,
            accelerator: self.accelerator,
            shape: description.shape,
            memory: ram.as_deref().map_or(Memory::Empty, |ram| Memory::Booted { ram }),
            folder: &folder,
            files: files::spawn(export)?,
        };
        let (command, Sockets { link, incoming }) =
            machine.prepare(|command, own_files| launch.prepare(command, own_files))?;
        let mut monitor = Monitor::open(&machine::folder_in(&folder))?;
        let child = tokio::process::Command::from(command).spawn().context("cannot run QEMU")?;
        let pid = child.id().context("QEMU has ended")?;
        std::fs::write(folder.pid_path(), pid.to_string())?;

        let load = move || {
            match &origin {
                Origin::Booted(image) => dump::load(&mut monitor, incoming, Ram::InItsFile, image.folder())
                    // The next start boots again, in case the image is the cause.
                    .inspect_err(|_| image.remove())
                    .context("cannot start its machine")?,
                Origin::Dump(memory) => {
                    dump::load(&mut monitor, incoming, Ram::InTheStream, memory)
                        .context("cannot restore its machine")?;
                    freeze(&cgroup)?;
                }
            }
            monitor.send("cont", json!({})).map(drop)
        };
        let machine = Some(LaunchedMachine { link: link.into(), load: Box::new(load) });
        Ok(Launched { child, disk: Some(disk), restorer: None, machine })
    }
}

impl Origin {
    fn folder(&self) -> &Path {
        match self {
            Self::Booted(image) => image.folder(),
            Self::Dump(memory) => memory,
        }
    }

    fn ram(&self) -> Option<PathBuf> {
        match self {
            Self::Booted(image) => Some(image.ram()),
            Self::Dump(_) => None,
        }
    }
}

fn recipe_for(accelerator: Accelerator, spec: &BootSpec, guest: PathBuf) -> anyhow::Result<Recipe> {
    Ok(Recipe {
        program: Program::installed()?,
        accelerator,
        kernel: Kernel::find()?,
        guest,
        shape: Shape::of(spec),
    })
}

/// A machine that is restored keeps the shape that it had.
fn describe(spec: &BootSpec, shape: Shape, origin: &Origin) -> anyhow::Result<Description> {
    let Origin::Dump(memory) = origin else {
        return Ok(Description {
            shape,
            format: Migration.format()?.name,
            refused_forks: 0,
            kills_for_memory: 0,
        });
    };
    let saved = Description::read(memory)?;
    ensure!(
        saved.shape.ram_mib < machine::host_memory_mib(spec.limits.memory_mib),
        "its memory does not fit its limit"
    );
    Ok(saved)
}

impl Launcher for QemuLauncher {
    fn get_ready(&self, spec: BootSpec, guest: PathBuf) -> BoxFuture<'_, anyhow::Result<()>> {
        let (images, accelerator) = (Arc::clone(&self.images), self.accelerator);
        Box::pin(async move {
            let looking = spawn_blocking(move || {
                let recipe = recipe_for(accelerator, &spec, guest)?;
                anyhow::Ok(images.find(&recipe)?.is_none().then_some((images, recipe)))
            });
            let Some((images, recipe)) = looking.await?? else { return Ok(()) };
            let _turn = self.booting.lock().await;
            spawn_blocking(move || images.get(&recipe).map(drop)).await?
        })
    }

    fn launch(&self, launch: Launch) -> anyhow::Result<Launched> {
        let guest = launch.guest.clone().context("it was given no guest")?;
        let recipe = recipe_for(self.accelerator, &launch.spec, guest)?;
        let origin = match launch.memory.clone() {
            Some(memory) => Origin::Dump(memory),
            None => Origin::Booted(self.images.get(&recipe)?),
        };
        on_own_thread(|| self.launch_from_own_thread(launch, &recipe, origin))
    }
}
