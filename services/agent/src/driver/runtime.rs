//! What differs between bubblewrap, runc and runsc: how a guest comes to run in isolation.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use sandfleet_events::Driver as Kind;
use tokio::process::Child;

use super::Blank;
use super::bubblewrap::Bubblewrap;
use super::folder::{Folder, GuestFiles};
use super::layer::Layer;
use super::oci::Oci;
use crate::images::Unpacked;

/// In the order of an agent that is given no `--driver`.
pub(super) const ALL: [Kind; 3] = [Kind::Bubblewrap, Kind::Runc, Kind::Runsc];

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

pub(super) trait Runtime: Send + Sync {
    fn kind(&self) -> Kind;

    /// It may block. The guest gets the standard input, output and error of the child.
    fn launch(&self, launch: Launch) -> anyhow::Result<Launched>;

    /// What it needs of a machine, for an operator whose machine cannot run it.
    fn needs(&self) -> &'static str;
}

pub(super) struct Launch {
    pub blank: Blank,
    pub folder: Folder,
    pub files: GuestFiles,
    pub cgroup_doors: Vec<File>,
    pub image: Option<Arc<Unpacked>>,
    /// The size of its disk, if its runtime gives it one.
    pub disk_mib: Option<u32>,
    /// Whether it may be given the network `outbound`, once it has booted.
    pub may_get_uplink: bool,
}

pub(super) struct Launched {
    pub child: Child,
    pub layer: Option<Layer>,
}

pub(super) fn open(kind: Kind, program: &Arc<File>, data: &Path) -> anyhow::Result<Arc<dyn Runtime>> {
    match kind {
        Kind::Bubblewrap => Ok(Arc::new(Bubblewrap::new(Arc::clone(program))?)),
        _ => Ok(Arc::new(Oci::new(kind, Arc::clone(program), data)?)),
    }
}

pub(super) fn spawn_with_pipes(mut command: Command) -> io::Result<Child> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    tokio::process::Command::from(command).spawn()
}

/// Each comes with its target if it is only a link into `/usr`.
pub(super) fn system_paths() -> impl Iterator<Item = (&'static Path, Option<PathBuf>)> {
    SYSTEM_PATHS.into_iter().map(Path::new).filter(|path| path.exists()).map(|path| {
        let is_in_usr = path.canonicalize().is_ok_and(|real| real.starts_with("/usr"));
        (path, fs::read_link(path).ok().filter(|_| is_in_usr))
    })
}
