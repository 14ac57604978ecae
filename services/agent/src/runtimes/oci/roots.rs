//! Gives a sandbox its disk, and sets the stage with its root, its guest's program and its volumes.

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::Driver;
use sandfleet_images::FIRST_HOST_ID;

use super::loop_disk::LoopDisks;
use super::program::find;
use super::{spec, stage};
use crate::host_users::has_every_user_id;
use crate::machine::Machine;
use crate::runtimes::process::{Disk, Launch};

pub(crate) struct Roots(LoopDisks);

impl Roots {
    /// An error says what the machine lacks.
    pub fn open(driver: Driver, machine: &Machine) -> anyhow::Result<Self> {
        ensure!(
            rustix::process::geteuid().is_root() && has_every_user_id(),
            "the driver {driver} needs an agent that is root on its machine: run it so, or use bubblewrap"
        );
        ensure!(
            machine.can_freeze(),
            "the driver {driver} needs cgroups, with the freezer: `sandfleet doctor` says what is missing"
        );
        Ok(Self(LoopDisks::new(find("mkfs.ext4", "e2fsprogs")?)))
    }

    /// Only [`on_own_thread`].
    pub fn stage(&self, launch: &mut Launch) -> anyhow::Result<Disk> {
        let backing = launch.folder.create_disk()?;
        let disk_mib = launch.disk_mib.context("it was given no size for its disk")?;
        let (device, _held) = self.0.create(&backing, disk_mib).context("cannot make its disk")?;
        launch.folder.write_device(&device)?;
        let disk = Disk::mount(&device, backing).context("cannot mount its disk")?;
        let image = launch.image.as_ref().filter(|_| launch.spec.needs_image());
        stage::enter()?;
        stage::mount_root(&disk, image.map(|image| &image.layers[..]), launch.saved_files.take())?;
        if image.is_some() && launch.memory.is_none() {
            stage::check_root()?;
        }
        stage::show_guest(launch.guest.as_deref().context("it was given no guest")?)?;
        stage::show_slots(&launch.slots).context("cannot mount its volumes")?;
        if launch.opens_files || launch.memory.is_some() {
            launch.folder.give_guest_files_to(FIRST_HOST_ID + spec::guest_user(&launch.spec))?;
        }
        Ok(disk)
    }
}

/// For work that changes the namespaces of its thread. It blocks.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    let tokio = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            let _context = tokio.enter();
            work()
        });
        thread?.join().map_err(|_| anyhow!("the thread that starts it has panicked"))?
    })
}
