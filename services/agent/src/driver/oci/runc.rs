//! What is particular to runc.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use sandfleet_guest::handover::{PROGRAM_FD, SOCKET_FD};
use serde_json::{Value, json};

use super::{spec, stage, users};
use crate::driver::{Blank, seccomp};

/// They tell of the host, or of other sandboxes.
const HIDDEN: [&str; 9] = [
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

/// Whether it finds out a user namespace's ids by itself. Then it objects to being told them, and before, it must be.
pub(super) fn reads_id_maps(runc: &Path) -> anyhow::Result<bool> {
    let said = Command::new(runc).arg("--version").output().context("cannot run runc")?.stdout;
    Ok(!["runc version 1.0.", "runc version 1.1."].iter().any(|old| said.starts_with(old.as_bytes())))
}

pub(super) fn configure(
    command: &mut Command,
    blank: &Blank,
    guest: &[String],
    reads_id_maps: bool,
) -> anyhow::Result<Value> {
    let users = stage::path("users");
    users::create_namespace(&users).context("cannot make a user namespace")?;
    // As "rootless" it goes on when it cannot make cgroups. A keyring each would use up their owner's quota.
    command.args(["--rootless=true", "run", "--no-new-keyring", "--preserve-fds"]);
    command.arg((PROGRAM_FD - SOCKET_FD + 1).to_string());

    let mut config = spec::describe(blank, guest, None);
    config["linux"]["seccomp"] = seccomp::profile();
    config["linux"]["maskedPaths"] = json!(HIDDEN);
    config["linux"]["readonlyPaths"] = json!(["/proc/sys"]);
    config["linux"]["namespaces"][0] = json!({"type": "user", "path": users});
    if let Some(linux) = config["linux"].as_object_mut().filter(|_| reads_id_maps) {
        linux.retain(|key, _| !key.ends_with("idMappings"));
    }
    Ok(config)
}
