//! A sandbox as the OCI runtime specification describes it.
//!
//! What `oci-spec` leaves unsaid gets the defaults of an ordinary container, so each of those is set or cleared here.

use std::io;
use std::path::Path;

use oci_spec::OciSpecError;
use oci_spec::runtime::{
    Capabilities, Capability, Linux, LinuxCapabilities, LinuxIdMappingBuilder, LinuxNamespace,
    LinuxNamespaceType, Mount, Process, Root, Spec, User,
};
use sandfleet_guest_protocol::handover::{
    HOST_NAME, LEASE_FILE, OPEN_WORD, OUTCOME_FILE, OUTPUT_FILE, USER_ID,
};
use sandfleet_images::{FIRST_HOST_ID, ID_COUNT};

use super::stage;
use crate::child::ENVIRONMENT;
use crate::runtime::BootSpec;
use crate::runtimes::process::system_paths;

/// Where a sandbox sees its guest's program. What is under `/dev` is in no snapshot.
pub(crate) const GUEST_MOUNT_POINT: &str = "/dev/.sandfleet";
const FILES_MOUNT_POINT: &str = "/dev/.sandfleet-files";
const OCI_VERSION: &str = "1.0.2";
/// Enough for sudo and package managers. None acts on networks, mounts, devices or other processes' memory.
const ROOT_CAPABILITIES: [Capability; 11] = [
    Capability::AuditWrite,
    Capability::Chown,
    Capability::DacOverride,
    Capability::Fowner,
    Capability::Fsetid,
    Capability::Kill,
    Capability::NetBindService,
    Capability::Setfcap,
    Capability::Setgid,
    Capability::Setpcap,
    Capability::Setuid,
];
const NAMESPACES: [LinuxNamespaceType; 7] = [
    LinuxNamespaceType::User,
    LinuxNamespaceType::Pid,
    LinuxNamespaceType::Network,
    LinuxNamespaceType::Ipc,
    LinuxNamespaceType::Uts,
    LinuxNamespaceType::Mount,
    LinuxNamespaceType::Cgroup,
];

/// With an image the guest is the sandbox's root, so that it can run commands as any user.
pub(crate) fn guest_user(boot: &BootSpec) -> u32 {
    if boot.needs_image() { 0 } else { USER_ID }
}

pub(super) fn describe(boot: &BootSpec, guest_command: Vec<String>) -> Result<Spec, OciSpecError> {
    let mut root = Root::default();
    root.set_path(stage::path(stage::ROOT)).set_readonly(None);
    let mut spec = Spec::default();
    spec.set_version(OCI_VERSION.to_owned())
        .set_root(Some(root))
        .set_hostname(Some(HOST_NAME.to_owned()))
        .set_annotations(None)
        .set_process(Some(process(boot, guest_command)))
        .set_mounts(Some(mounts(boot)))
        .set_linux(Some(linux()?));
    Ok(spec)
}

/// Has the guest open the files of its handover, which are in `folder`.
pub(super) fn show_guest_files(spec: &mut Spec, folder: &Path) -> io::Result<()> {
    for (name, access) in [(LEASE_FILE, "ro"), (OUTPUT_FILE, "rw"), (OUTCOME_FILE, "rw")] {
        stage::show_file(&folder.join(name), name)?;
        let (destination, options) =
            (Path::new(FILES_MOUNT_POINT).join(name), format!("bind,{access},nosuid,nodev"));
        spec.mounts_mut().get_or_insert_default().push(mount(
            &destination,
            "bind",
            &stage::path(name),
            &options,
        ));
    }
    let process = spec.process_mut().get_or_insert_default();
    let command = process.args().iter().flatten().map(String::as_str).chain([OPEN_WORD, FILES_MOUNT_POINT]);
    let command = command.map(str::to_owned).collect();
    process.set_args(Some(command));
    Ok(())
}

fn process(boot: &BootSpec, guest_command: Vec<String>) -> Process {
    let granted: Capabilities = ROOT_CAPABILITIES.into_iter().filter(|_| boot.needs_image()).collect();
    let mut capabilities = LinuxCapabilities::default();
    capabilities
        .set_bounding(Some(granted.clone()))
        .set_effective(Some(granted.clone()))
        .set_permitted(Some(granted))
        .set_inheritable(None)
        .set_ambient(None);
    let mut user = User::default();
    user.set_uid(guest_user(boot)).set_gid(guest_user(boot));
    // Without HOME the runtime would read the image's `/etc/passwd`.
    let environment =
        ENVIRONMENT.iter().chain(&[("HOME", "/")]).map(|(name, value)| format!("{name}={value}"));
    let mut process = Process::default();
    process
        .set_args(Some(guest_command))
        .set_env(Some(environment.collect()))
        .set_user(user)
        .set_capabilities(Some(capabilities))
        .set_rlimits(None)
        .set_no_new_privileges(Some(!boot.needs_image()));
    process
}

fn mounts(boot: &BootSpec) -> Vec<Mount> {
    let special = |destination: &str, kind: &str, options: &str| {
        mount(Path::new(destination), kind, Path::new(kind), options)
    };
    let bind =
        |destination: &Path, source: &Path| mount(destination, "bind", source, "rbind,ro,nosuid,nodev");
    let shared_memory = format!("nosuid,nodev,mode=1777,size={}", boot.shared_memory_bytes());
    let mut mounts = vec![
        special("/proc", "proc", "nosuid,nodev,noexec"),
        special("/dev", "tmpfs", "nosuid,mode=755,size=1m"),
        special("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"),
        special("/dev/shm", "tmpfs", &shared_memory),
        bind(Path::new(GUEST_MOUNT_POINT), &stage::path(stage::GUEST)),
    ];
    if boot.needs_image() {
        mounts.push(special("/sys", "sysfs", "nosuid,nodev,noexec,ro"));
    } else {
        mounts
            .extend(system_paths().filter(|(_, target)| target.is_none()).map(|(path, _)| bind(path, path)));
    }
    mounts
}

pub(crate) fn mount(destination: &Path, kind: &str, source: &Path, options: &str) -> Mount {
    let mut mount = Mount::default();
    mount
        .set_destination(destination.to_owned())
        .set_typ(Some(kind.to_owned()))
        .set_source(Some(source.to_owned()))
        .set_options(Some(options.split(',').map(str::to_owned).collect()));
    mount
}

fn linux() -> Result<Linux, OciSpecError> {
    let ids = LinuxIdMappingBuilder::default().host_id(FIRST_HOST_ID).size(ID_COUNT).build()?;
    let namespaces = NAMESPACES.map(|kind| {
        let mut namespace = LinuxNamespace::default();
        namespace.set_typ(kind);
        namespace
    });
    let mut linux = Linux::default();
    linux
        .set_uid_mappings(Some(vec![ids]))
        .set_gid_mappings(Some(vec![ids]))
        .set_namespaces(Some(namespaces.into()))
        .set_resources(None)
        .set_masked_paths(None)
        .set_readonly_paths(None);
    Ok(linux)
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Resources;
    use serde_json::json;

    use super::*;

    #[test]
    fn none_of_the_librarys_defaults_reaches_a_sandbox() {
        let boot = BootSpec::new(None, Resources::new(1, 64, 1));
        let mut spec = serde_json::to_value(describe(&boot, vec!["guest".to_owned()]).unwrap()).unwrap();
        let process = json!({
            "terminal": false,
            "user": {"uid": USER_ID, "gid": USER_ID},
            "args": ["guest"],
            "env": ["MIMALLOC_PURGE_DELAY=0", "HOME=/"],
            "cwd": "/",
            "capabilities": {"bounding": [], "effective": [], "permitted": []},
            "noNewPrivileges": true,
        });
        assert_eq!(spec["process"].take(), process);
        assert_eq!(spec["root"], json!({"path": stage::path(stage::ROOT)}));
        let linux: Vec<_> = spec["linux"].as_object().unwrap().keys().collect();
        assert_eq!(linux, ["uidMappings", "gidMappings", "namespaces"]);
    }
}
