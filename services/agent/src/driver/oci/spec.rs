//! A sandbox as the OCI runtime specification describes it.

use sandfleet_guest::handover::{HOST_NAME, USER_ID};
use sandfleet_images::{FIRST_HOST_ID, ID_COUNT};
use serde_json::{Value, json};

use super::{GUEST, loader, stage};
use crate::driver::Blank;
use crate::driver::program::ENVIRONMENT;
use crate::driver::runtime::system_paths;

/// Enough for sudo and package managers. None acts on networks, mounts, devices or other processes' memory.
const ROOT_CAPABILITIES: [&str; 11] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
];

/// With an image the guest is the sandbox's root, so that it can run commands as any user.
pub(super) fn guest_user(blank: &Blank) -> u32 {
    if blank.needs_image() { 0 } else { USER_ID }
}

pub(super) fn mount(destination: &str, kind: &str, options: &str) -> Value {
    json!({"destination": destination, "type": kind, "source": kind, "options": options.split(',').collect::<Vec<_>>()})
}

pub(super) fn bind(destination: impl serde::Serialize, source: impl serde::Serialize, access: &str) -> Value {
    json!({"destination": destination, "type": "bind", "source": source, "options": ["rbind", access, "nosuid", "nodev"]})
}

/// What runc and runsc have in common.
pub(super) fn describe(blank: &Blank, command: &[String], own_mounts: Option<Value>) -> Value {
    let shared_memory = format!("nosuid,nodev,mode=1777,size={}", blank.shared_memory_bytes());
    let mut mounts = vec![
        mount("/proc", "proc", "nosuid,nodev,noexec"),
        mount("/dev", "tmpfs", "nosuid,mode=755,size=1m"),
        mount("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"),
        mount("/dev/shm", "tmpfs", &shared_memory),
        bind(loader::MOUNT_POINT, stage::path(GUEST), "ro"),
    ];
    mounts.extend(own_mounts);
    if blank.needs_image() {
        mounts.push(mount("/sys", "sysfs", "nosuid,nodev,noexec,ro"));
    } else {
        mounts.extend(
            system_paths().filter(|(_, target)| target.is_none()).map(|(path, _)| bind(path, path, "ro")),
        );
    }
    let capabilities = if blank.needs_image() { &ROOT_CAPABILITIES[..] } else { &[] };
    // Without HOME the runtime would read the image's `/etc/passwd`.
    let environment: Vec<_> =
        ENVIRONMENT.iter().chain(&[("HOME", "/")]).map(|(name, value)| format!("{name}={value}")).collect();
    let ids = json!([{"containerID": 0, "hostID": FIRST_HOST_ID, "size": ID_COUNT}]);
    // runc replaces the first.
    let namespaces =
        ["user", "pid", "network", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": stage::path(stage::ROOT)},
        "hostname": HOST_NAME,
        "process": {
            "args": command,
            "cwd": "/",
            "env": environment,
            "user": {"uid": guest_user(blank), "gid": guest_user(blank)},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "noNewPrivileges": !blank.needs_image(),
        },
        "mounts": mounts,
        "linux": {"uidMappings": ids, "gidMappings": ids, "namespaces": namespaces},
    })
}
