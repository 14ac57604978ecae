//! How an agent changes the mounts of a sandbox that has booted. `sandfleet guest mount PLAN` carries a plan out.

use std::os::fd::RawFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const MOUNT_WORD: &str = "mount";
/// For a plan that `enters`: the mount namespace to change, and the folder from which its targets start.
pub const NAMESPACE_FD: RawFd = 3;
pub const ROOT_FD: RawFd = 4;
/// `POST` with a [`FileQuery`](crate::FileQuery): the guest kills whatever has a file under that path open for writing.
pub const STOP_WRITERS_PATH: &str = "/stop-writers";

#[derive(Debug, Serialize, Deserialize)]
pub struct MountPlan {
    /// The program runs on the host. Otherwise it runs on a sandbox's own kernel.
    pub enters: bool,
    pub steps: Vec<MountStep>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountStep {
    /// Shows a folder of the host's, in which no setuid program or device works.
    Attach { source: PathBuf, target: PathBuf, read_only: bool },
    /// Shows a folder of the sandbox's in a second place.
    Bind { source: PathBuf, target: PathBuf },
    /// Sets what the sandbox's own kernel allows of such a mount. The host's has the last word.
    Remount { target: PathBuf, read_only: bool },
    /// Fails if a process uses the mount.
    Detach { target: PathBuf },
    /// Fails if `target` is by now another mount, or if a file in it stays open for writing.
    SetReadOnly { target: PathBuf, mount_id: u64, read_only: bool },
}
