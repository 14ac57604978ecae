//! What is particular to runc.

use std::process::Command;

use sandfleet_guest::handover::{PROGRAM_FD, SOCKET_FD};
use serde_json::{Value, json};

use super::spec;
use crate::driver::{Blank, seccomp};

/// They tell of the host, or of other sandboxes.
const HIDDEN: [&str; 7] = [
    "/proc/acpi",
    "/proc/fs",
    "/proc/keys",
    "/sys/devices/virtual/block",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
    "/sys/fs",
];

pub(super) fn configure(command: &mut Command, blank: &Blank, guest: &[String]) -> Value {
    // As "rootless" it goes on when it cannot make cgroups. A keyring each would use up their owner's quota.
    command.args(["--rootless=true", "run", "--no-new-keyring", "--preserve-fds"]);
    command.arg((PROGRAM_FD - SOCKET_FD + 1).to_string());

    let mut config = spec::describe(blank, guest, None);
    config["linux"]["seccomp"] = seccomp::profile();
    config["linux"]["maskedPaths"] = json!(HIDDEN);
    config["linux"]["readonlyPaths"] = json!(["/proc/sys"]);
    config
}
