//! The runtime runsc, which is gVisor: a kernel of its own for each sandbox.

mod control;
mod dump;
mod epoll_repair;
mod image;
mod root;
mod state_file;
mod volumes;

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use oci_spec::runtime::{LinuxNamespaceType, PosixRlimitBuilder, PosixRlimitType, Spec};
use rustix::mount::{MountFlags, mount};
use sandfleet_events::Driver;

use crate::network;
use crate::runtimes::oci::{Flavor, OciLauncher, spec, stage};
use crate::runtimes::process::{Launch, Profile};

pub(super) static PLUGIN: Profile = Profile {
    driver: Runsc::DRIVER,
    new_launcher: OciLauncher::<Runsc>::open,
    requirements: "version 20240729 or later, Linux 5.13, loop devices, ext4 and overlayfs",
    runs_images: true,
    detaches: true,
    has_own_kernel: true,
    takes_device_at_boot: true,
    checkpointer: Some(&dump::Gvisor),
    binder: Some(&volumes::Gofer),
    virtual_machine: None,
};

/// gVisor itself would die at the cgroup's limits, so it gets a lower one for each user. A process costs the host
/// up to three threads and 3 MiB.
const TASKS: RangeInclusive<u32> = 16..=256;
const MIB_PER_TASK: u32 = 4;
/// On the stage, where the path of runsc's socket is short enough.
const ROOT: &str = "state";

struct Runsc;

impl Flavor for Runsc {
    const DRIVER: Driver = Driver::Runsc;

    fn detect(_: &Path) -> anyhow::Result<Self> {
        root::installed_version().map(|_| Self)
    }

    fn configure(&self, launch: &Launch, command: &mut Command, config: &mut Spec) -> anyhow::Result<()> {
        stage::show(&root::create(&launch.folder)?, ROOT)?;
        command.arg("--root").arg(stage::path(ROOT)).args(["--ignore-cgroups", "--overlay2=none"]);
        volumes::show_slots(config);
        if launch.may_get_uplink {
            give_device(command, config).context("cannot give it a network device")?;
        } else {
            command.arg("--network=none");
        }
        if let Some(memory) = &launch.memory {
            command.args(["restore", "--image-path"]).arg(std::path::absolute(memory)?);
        } else {
            stage::keep_tmp_on_disk(spec::guest_user(&launch.spec))?;
            command.arg("run");
        }

        let tasks = (launch.spec.limits.memory_mib / MIB_PER_TASK).clamp(*TASKS.start(), *TASKS.end());
        let limit = PosixRlimitBuilder::default().typ(PosixRlimitType::RlimitNproc).soft(tasks).hard(tasks);
        config.process_mut().get_or_insert_default().set_rlimits(Some(vec![limit.build()?]));
        Ok(())
    }
}

/// The sandbox uses gVisor's own network stack, since the host's sockets cannot be saved. That stack takes over the
/// devices that it finds in its namespace as it boots or is restored, and none later.
fn give_device(command: &mut Command, config: &mut Spec) -> anyhow::Result<()> {
    network::enter_namespace_with_device()?;
    let namespaces = config.linux_mut().get_or_insert_default().namespaces_mut().iter_mut().flatten();
    for namespace in namespaces.filter(|namespace| namespace.typ() == LinuxNamespaceType::Network) {
        namespace.set_path(Some("/proc/self/ns/net".into()));
    }
    // Without the last option, one open connection would fail the save.
    command.args(["--network=sandbox", "--gso=false", "--net-disconnect-ok"]);

    // Version 20240729 refuses a namespace as the host's own if it sees a setting that recent kernels show in all.
    // And runsc may mount a `/proc` of its own only where another has nothing hidden.
    let (whole, flags) = (stage::path("proc"), MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
    fs::create_dir(&whole)?;
    mount("proc", &whole, "proc", flags, c"")?;
    Ok(mount("hidden", "/proc/sys/net", "tmpfs", flags | MountFlags::RDONLY, c"")?)
}
