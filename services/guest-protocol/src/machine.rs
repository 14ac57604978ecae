//! What an agent and the supervisor of a virtual machine tell each other, through files that the machine's file server
//! exports. The supervisor reads its orders each time that the server resets their port.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::mounts::MountPlan;

/// `sandfleet guest machine` is the supervisor. Its standard input gets a byte for each reset, and its standard output is
/// the port of the guest's channel.
pub const MACHINE_WORD: &str = "machine";
/// Where a machine mounts the export.
pub const EXPORT: &str = "/host";

/// In the export: the sandbox's root, if the machine has a sandbox.
pub const ROOT_FOLDER: &str = "root";
/// In the export: the guest's program.
pub const GUEST_FOLDER: &str = "guest";
/// In the export: the kernel's modules, in a folder with the name of its release.
pub const MODULES_FOLDER: &str = "modules";
/// In the export and in the sandbox's root: a folder for each volume.
pub const SLOTS_FOLDER: &str = "dev/.sandfleet-volumes";
/// In the export: the files of the [handover](crate::handover), and the three below.
pub const HANDOVER_FOLDER: &str = "files";
/// A [`MachineSetup`]. A machine that boots for an image has none.
pub const SETUP_FILE: &str = "setup";
/// It starts with a [`MountOrder`], or is empty.
pub const MOUNTS_FILE: &str = "mounts";
/// It starts with a [`Report`].
pub const REPORT_FILE: &str = "report";
pub const MAX_REPORT_BYTES: usize = 4096;

/// Only `network` can change, in a restore.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineSetup {
    pub memory_bytes: u64,
    pub shared_memory_bytes: u64,
    pub max_tasks: u32,
    /// With none, the machine's network device is down.
    pub network: Option<Link>,
    /// What a root with no image shows of its host, read-only.
    pub host_paths: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MountOrder {
    pub id: u64,
    pub plan: MountPlan,
}

/// The figures are those of the sandbox's own processes. Root in the sandbox can forge all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The machine waits for its setup, or has had it.
    pub is_booted: bool,
    pub refused_forks: u64,
    pub kills_for_memory: u64,
    /// Less the cache.
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub tasks: u64,
    pub cpu_micros: u64,
    /// The last [`MountOrder`] that was carried out or has failed.
    pub mount_order: u64,
    pub mount_error: Option<String>,
}
