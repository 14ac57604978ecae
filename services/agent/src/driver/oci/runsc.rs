//! What is particular to runsc, which is gVisor.

use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::chown;
use std::process::Command;

use sandfleet_guest::handover::{DOOR_FOLDER, LEASE_FD, PROGRAM_FD};
use sandfleet_images::FIRST_HOST_ID;
use serde_json::{Value, json};

use super::{spec, stage};
use crate::driver::runtime::Launch;

/// gVisor itself would die at the cgroup's limits, so it gets a lower one for each user. A process costs the host
/// up to three threads and 3 MiB.
const TASKS: RangeInclusive<u32> = 16..=256;
const MIB_PER_TASK: u32 = 4;
const DOOR: &str = "door";

pub(super) fn configure(command: &mut Command, launch: &Launch, guest: &[String]) -> io::Result<Value> {
    // gVisor cannot be given a socket that listens, so the guest makes one in a folder that it has only until it
    // has booted.
    let (door, user) = (launch.folder.create_door()?, spec::guest_user(&launch.blank));
    chown(&door, Some(FIRST_HOST_ID + user), Some(FIRST_HOST_ID + user))?;
    stage::show(&door, DOOR)?;
    stage::keep_tmp_on_disk(user)?;

    command.args(["--ignore-cgroups", "--overlay2=none", "--host-uds=create"]);
    // "host" is the kernel's network stack, in the sandbox's own namespace. gVisor's own stack takes no device
    // after its boot, and version 20240729 refuses any at all on recent kernels.
    command.args([if launch.may_get_uplink { "--network=host" } else { "--network=none" }, "run"]);
    command.args((LEASE_FD..=PROGRAM_FD).map(|number| format!("--pass-fd={number}:{number}")));

    let mut config =
        spec::describe(&launch.blank, guest, Some(spec::bind(DOOR_FOLDER, stage::path(DOOR), "rw")));
    let tasks = (launch.blank.limits.memory_mib / MIB_PER_TASK).clamp(*TASKS.start(), *TASKS.end());
    config["process"]["rlimits"] = json!([{"type": "RLIMIT_NPROC", "soft": tasks, "hard": tasks}]);
    Ok(config)
}
