//! What differs between the runtimes whose sandboxes are processes: how a guest comes to run in isolation.

use std::fs::{self, File};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use futures::future::BoxFuture;
use sandfleet_events::Driver;
use sandfleet_guest_protocol::handover::{LEASE_FD, OUTCOME_FD, OUTPUT_FD, PROGRAM_FD};
use tokio::process::Child;

use super::binder::{Binder, Slot};
use super::checkpointer::{Checkpointer, Restorer};
use super::connection::GuestPipes;
use super::disk::Disk;
use super::folder::{Folder, GuestFiles};
use super::virtual_machine::{LaunchedMachine, VirtualMachine};
use crate::cgroups::Cgroup;
use crate::child;
use crate::images::Unpacked;
use crate::machine::Machine;
use crate::runtime::{BootSpec, Capabilities};

/// Shown read-only to a sandbox without an image, where the host has them. Nothing else of the host is visible.
const SYSTEM_PATHS: [&str; 10] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/os-release",
];

/// All that the shared code must know of such a runtime.
pub(crate) struct Profile {
    pub driver: Driver,
    /// An error says what the machine lacks.
    pub new_launcher: fn(&Machine) -> anyhow::Result<Arc<dyn Launcher>>,
    /// Follows the words "It needs".
    pub requirements: &'static str,
    /// The launcher gives each sandbox a disk, and can lay that over an image.
    pub runs_images: bool,
    /// The launcher's process exits once the guest runs. Otherwise it stays for as long as the guest.
    pub detaches: bool,
    /// The guest has a clock of its own, and its sandbox can stop or trace it. So a keeper always holds its lease.
    pub has_own_kernel: bool,
    /// A sandbox that may get an uplink boots with its network device, and keeps it.
    pub takes_device_at_boot: bool,
    /// None if the runtime keeps only files. One that has it `runs_images`, and its launcher restores what it dumps.
    pub checkpointer: Option<&'static dyn Checkpointer>,
    /// None if the host's kernel has the sandbox's mounts.
    pub binder: Option<&'static dyn Binder>,
    pub virtual_machine: Option<VirtualMachine>,
}

impl Profile {
    pub(super) fn capabilities(&self, machine: &Machine) -> Capabilities {
        Capabilities {
            runs_images: self.runs_images,
            has_disk: self.runs_images,
            enforces_freeze: machine.can_freeze(),
            measures_usage: true,
        }
    }
}

pub(crate) trait Launcher: Send + Sync {
    /// Does whatever slow work a boot needs first, before the boot takes its turn. `guest` is as in [`Launch`].
    fn get_ready(&self, _: BootSpec, _guest: PathBuf) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// Starts `sandfleet guest` as the sandbox's first process, by [`Launch::spawn`], and has its pid written where
    /// [`Folder::read_pid`] looks. This may block.
    fn launch(&self, launch: Launch) -> anyhow::Result<Launched>;
}

pub(crate) struct Launch {
    pub spec: BootSpec,
    pub folder: Folder,
    pub image: Option<Arc<Unpacked>>,
    /// The size of the sandbox's disk, if the runtime gives it one.
    pub disk_mib: Option<u32>,
    /// Whether the sandbox may be given an uplink, once it has booted.
    pub may_get_uplink: bool,
    /// A folder of the `GuestPrograms`, if the runtime `runs_images`.
    pub guest: Option<PathBuf>,
    /// A tar that the sandbox's disk is to start with.
    pub saved_files: Option<File>,
    /// What the runtime's checkpointer has dumped, to be restored in place of a boot.
    pub memory: Option<PathBuf>,
    pub slots: Vec<Slot>,
    pub cgroup: Option<Cgroup>,
    /// The guest opens its files itself, and gets no descriptors but its standard three.
    pub opens_files: bool,
    pub(super) program: File,
    pub(super) pipes: GuestPipes,
    pub(super) files: GuestFiles,
    pub(super) cgroup_join_files: Vec<File>,
}

pub(crate) struct Launched {
    pub child: Child,
    pub disk: Option<Disk>,
    /// Set if the child does not finish a restore by itself.
    pub restorer: Option<Box<dyn Restorer>>,
    pub machine: Option<LaunchedMachine>,
}

impl Launch {
    /// Runs the launcher's command in the sandbox's cgroups. The command must pass its standard input and output and
    /// the descriptors of the handover on to the guest. It also gets `own_files`, under their numbers.
    pub fn spawn(
        self,
        mut command: Command,
        own_files: impl IntoIterator<Item = (RawFd, File)>,
    ) -> io::Result<Child> {
        self.prepare(&mut command, own_files)?;
        tokio::process::Command::from(command).spawn()
    }

    /// All of [`Self::spawn`] but its last step.
    pub fn prepare(
        self,
        command: &mut Command,
        own_files: impl IntoIterator<Item = (RawFd, File)>,
    ) -> io::Result<()> {
        let GuestFiles { lease, output, outcome } = self.files;
        let handed_over =
            [(PROGRAM_FD, self.program), (LEASE_FD, lease), (OUTPUT_FD, output), (OUTCOME_FD, outcome)];
        if self.opens_files {
            // This lock then shows that the guest lives.
            self.pipes.input.try_lock()?;
        }
        let inherited = handed_over.into_iter().filter(|_| !self.opens_files).chain(own_files);
        let inherited = inherited.map(|(number, file)| (number, OwnedFd::from(file)));
        child::detach(command, self.cgroup_join_files, inherited)?;
        command.stdin(self.pipes.input).stdout(self.pipes.output).stderr(Stdio::piped());
        Ok(())
    }

    /// For a helper that is to run in the sandbox's cgroups.
    pub fn copy_cgroup_join_files(&self) -> io::Result<Vec<File>> {
        self.cgroup_join_files.iter().map(File::try_clone).collect()
    }

    /// Prepares a command that opens the guest's files anew, and so gets only `own_files`, to run in the sandbox's cgroups.
    pub fn prepare_restorer(
        self,
        command: &mut Command,
        own_files: impl IntoIterator<Item = (RawFd, OwnedFd)>,
    ) -> io::Result<()> {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        child::detach(command, self.cgroup_join_files, own_files)
    }
}

/// Each path comes with its target if it is only a link into `/usr`.
pub(crate) fn system_paths() -> impl Iterator<Item = (&'static Path, Option<PathBuf>)> {
    SYSTEM_PATHS.into_iter().map(Path::new).filter(|path| path.exists()).map(|path| {
        let is_in_usr = path.canonicalize().is_ok_and(|real| real.starts_with("/usr"));
        (path, fs::read_link(path).ok().filter(|_| is_in_usr))
    })
}
