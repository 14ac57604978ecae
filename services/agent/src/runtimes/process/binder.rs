//! What differs between the runtimes in how a sandbox comes by its volumes.

use std::path::{Path, PathBuf};

use sandfleet_guest_protocol::mounts::MountPlan;

use super::folder::Folder;
use crate::cgroups::Cgroup;

/// A sandbox with a kernel of its own always has this mount, since none can be added once it has booted or been saved.
/// The host mounts each volume on a folder in it, which the sandbox's kernel then binds to the volume's path.
pub(crate) const SLOTS_MOUNT_POINT: &str = "/dev/.sandfleet-volumes";

/// For a runtime whose sandboxes have a kernel of their own. Its calls block.
pub(crate) trait Binder: Sync {
    /// The process on the host that has the sandbox's files mounted.
    fn file_server(&self, cgroup: &Cgroup) -> Option<i32>;

    /// Has the program in the folder `guest` carry out the plan on the sandbox's kernel, with the right to mount.
    fn run(&self, folder: &Folder, guest: &Path, plan: &MountPlan) -> anyhow::Result<()>;
}

/// A folder that a restore of memory needs, where its checkpoint had a volume.
pub(crate) struct Slot {
    pub name: String,
    /// With none it is empty.
    pub source: Option<PathBuf>,
    pub is_read_only: bool,
}
