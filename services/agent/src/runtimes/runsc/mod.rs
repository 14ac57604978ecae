//! The runtime runsc, which is gVisor: a kernel of its own for each sandbox.

use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;

use oci_spec::runtime::{PosixRlimitBuilder, PosixRlimitType, Spec};
use sandfleet_events::Driver;

use crate::runtimes::oci::{Flavor, OciLauncher, spec, stage};
use crate::runtimes::process::{Launch, Profile};

pub(super) static PLUGIN: Profile = Profile {
    driver: Runsc::DRIVER,
    new_launcher: OciLauncher::<Runsc>::open,
    requirements: "version 20240729 or later, Linux 5.13, loop devices, ext4 and overlayfs",
    runs_images: true,
    detaches: true,
    has_own_kernel: true,
    leaves_loopback_down: true,
    checkpointer: None,
};

/// gVisor itself would die at the cgroup's limits, so it gets a lower one for each user. A process costs the host
/// up to three threads and 3 MiB.
const TASKS: RangeInclusive<u32> = 16..=256;
const MIB_PER_TASK: u32 = 4;

struct Runsc;

impl Flavor for Runsc {
    const DRIVER: Driver = Driver::Runsc;

    fn detect(_: &Path) -> anyhow::Result<Self> {
        Ok(Self)
    }

    fn configure(&self, launch: &Launch, command: &mut Command, config: &mut Spec) -> anyhow::Result<()> {
        stage::keep_tmp_on_disk(spec::guest_user(&launch.spec))?;
        command.arg("--root").arg(stage::path("state"));
        command.args(["--ignore-cgroups", "--overlay2=none"]);
        // "host" is the kernel's network stack, in the sandbox's own namespace. gVisor's own stack takes no device
        // after its boot, and version 20240729 refuses any at all on recent kernels.
        command.args([if launch.may_get_uplink { "--network=host" } else { "--network=none" }, "run"]);

        let tasks = (launch.spec.limits.memory_mib / MIB_PER_TASK).clamp(*TASKS.start(), *TASKS.end());
        let limit = PosixRlimitBuilder::default().typ(PosixRlimitType::RlimitNproc).soft(tasks).hard(tasks);
        config.process_mut().get_or_insert_default().set_rlimits(Some(vec![limit.build()?]));
        Ok(())
    }
}
