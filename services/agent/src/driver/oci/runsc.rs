//! What is particular to runsc, which is gVisor.

use std::io;
use std::os::unix::fs::chown;
use std::process::Command;

use sandfleet_guest::handover::{DOOR_FOLDER, LEASE_FD, PROGRAM_FD};
use sandfleet_images::FIRST_HOST_ID;
use serde_json::{Value, json};

use super::{spec, stage};
use crate::driver::runtime::Launch;

/// Processes and threads for each user, as gVisor counts them. Each costs the host several threads, and gVisor
/// itself would die at the cgroup's limit.
const MAX_TASKS: u32 = 256;
const DOOR: &str = "door";
/// gVisor takes over the network devices that are there when it starts. This hook runs just before: it tells
/// the agent the sandbox's pid, on runsc's own output, and waits for a line in answer.
const AWAIT_UPLINK: &str =
    r#"read -r state; printf '%s\n' "$state" >/proc/$PPID/fd/1 && read -r _ </proc/$PPID/fd/0"#;

pub(super) fn configure(command: &mut Command, launch: &Launch, guest: &[String]) -> io::Result<Value> {
    // gVisor cannot be given a socket that listens, so the guest makes one in a folder that it has only until it
    // has booted.
    let (door, user) = (launch.folder.create_door()?, spec::guest_user(&launch.blank));
    chown(&door, Some(FIRST_HOST_ID + user), Some(FIRST_HOST_ID + user))?;
    stage::show(&door, DOOR)?;
    stage::keep_tmp_on_disk(user)?;

    command.args(["--ignore-cgroups", "--overlay2=none", "--host-uds=create"]);
    command.args([if launch.awaits_uplink { "--network=sandbox" } else { "--network=none" }, "run"]);
    command.args((LEASE_FD..=PROGRAM_FD).map(|number| format!("--pass-fd={number}:{number}")));

    let mut config =
        spec::describe(&launch.blank, guest, Some(spec::bind(DOOR_FOLDER, stage::path(DOOR), "rw")));
    config["process"]["rlimits"] = json!([{"type": "RLIMIT_NPROC", "soft": MAX_TASKS, "hard": MAX_TASKS}]);
    if launch.awaits_uplink {
        config["hooks"] = json!({"createRuntime": [{"path": "/bin/sh", "args": ["sh", "-c", AWAIT_UPLINK]}]});
    }
    Ok(config)
}
