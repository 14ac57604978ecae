//! The runtime runc: namespaces and seccomp on the host's kernel, with images.

mod criu;
mod mounts;
mod users;

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use sandfleet_events::Driver;
use sandfleet_guest_protocol::handover::GUEST_FDS;

use crate::runtimes::oci::{Flavor, OciLauncher, stage};
use crate::runtimes::process::{Launch, Launched, Profile};
use crate::runtimes::seccomp;

pub(super) static PLUGIN: Profile = Profile {
    driver: Runc::DRIVER,
    new_launcher: OciLauncher::<Runc>::open,
    requirements: "version 1.1 or later, Linux 5.13, loop devices, ext4 and overlayfs",
    runs_images: true,
    detaches: true,
    has_own_kernel: false,
    takes_device_at_boot: false,
    checkpointer: Some(&criu::Criu),
    binder: None,
    virtual_machine: None,
};

struct Runc {
    /// From 1.2 on, runc finds out a user namespace's ids by itself, and objects to being told them.
    reads_id_maps: bool,
}

impl Flavor for Runc {
    const DRIVER: Driver = Driver::Runc;

    fn detect(program: &Path) -> anyhow::Result<Self> {
        let said = Command::new(program).arg("--version").output().context("cannot run runc")?.stdout;
        let is_old =
            ["runc version 1.0.", "runc version 1.1."].iter().any(|old| said.starts_with(old.as_bytes()));
        Ok(Self { reads_id_maps: !is_old })
    }

    fn configure(&self, _: &Launch, command: &mut Command, spec: &mut Spec) -> anyhow::Result<()> {
        let users = stage::path("users");
        users::create_namespace(&users).context("cannot make a user namespace")?;
        command.arg("--root").arg(stage::path("state"));
        // As "rootless" runc goes on when it cannot make cgroups. A keyring each would use up their owner's quota.
        command.args(["--rootless=true", "run", "--no-new-keyring", "--preserve-fds"]);
        command.arg(GUEST_FDS.len().to_string());

        let linux = spec.linux_mut().get_or_insert_default();
        linux
            .set_seccomp(Some(seccomp::profile()?))
            .set_masked_paths(Some(mounts::HIDDEN.map(str::to_owned).into()))
            .set_readonly_paths(Some(vec!["/proc/sys".to_owned()]));
        for namespace in linux.namespaces_mut().iter_mut().flatten() {
            if namespace.typ() == LinuxNamespaceType::User {
                namespace.set_path(Some(users.clone()));
            }
        }
        if self.reads_id_maps {
            linux.set_uid_mappings(None).set_gid_mappings(None);
        }
        Ok(())
    }

    fn restore(&self, launch: Launch, _: Command, _: Spec) -> anyhow::Result<Launched> {
        criu::restore(launch)
    }
}
