//! What a sandbox of runc sees of the host's files, and what is hidden from it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::{MountFlags, mount};

use crate::runtime::BootSpec;
use crate::runtimes::oci::{spec, stage};
use crate::runtimes::process::system_paths;

/// These paths tell of the host, or of other sandboxes.
pub(super) const HIDDEN: [&str; 9] = [
    "/proc/acpi",
    "/proc/cmdline",
    "/proc/fs",
    "/proc/keys",
    "/sys/devices/virtual/block",
    "/sys/devices/virtual/dmi",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
    "/sys/fs",
];
/// In a user namespace runc binds the host's.
const DEVICES: [&str; 6] = ["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];
/// On the stage of a restore: what hides a folder.
const EMPTY: &str = "empty";

/// A mount whose contents are not the sandbox's, and so are in no dump.
pub(super) struct External {
    pub mount_point: &'static Path,
    pub source: PathBuf,
}

/// A sandbox need not have them all.
pub(super) fn external(boot: &BootSpec) -> Vec<External> {
    let guest =
        External { mount_point: Path::new(spec::GUEST_MOUNT_POINT), source: stage::path(stage::GUEST) };
    let system = system_paths().filter(|(_, target)| target.is_none() && !boot.needs_image());
    let shown = system.map(|(path, _)| path).chain(DEVICES.map(Path::new));
    let shown = shown.map(|path| External { mount_point: path, source: path.to_owned() });
    let hidden = HIDDEN.map(Path::new).map(|path| {
        let source = if path.is_dir() { stage::path(EMPTY) } else { "/dev/null".into() };
        External { mount_point: path, source }
    });
    shown.chain(hidden).chain([guest]).collect()
}

/// It has the flags that runc gives such a mount, since a user namespace can take none away.
pub(super) fn mount_empty() -> io::Result<()> {
    fs::create_dir(stage::path(EMPTY))?;
    Ok(mount("tmpfs", stage::path(EMPTY), "tmpfs", MountFlags::RDONLY, None)?)
}

/// One bit for each hidden path that this machine has. A restore hides the paths that were hidden, and needs them.
pub(super) fn hidden_here() -> u32 {
    HIDDEN.iter().fold(0, |bits, path| bits << 1 | u32::from(Path::new(path).exists()))
}
