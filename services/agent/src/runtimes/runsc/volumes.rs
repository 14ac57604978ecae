//! Volumes under gVisor, whose gofer has the mounts on the host.

use std::fs;
use std::path::Path;

use anyhow::{anyhow, ensure};
use oci_spec::runtime::Spec;
use sandfleet_guest_protocol::mounts::{MOUNT_WORD, MountPlan};

use super::control::{Call, Control};
use super::root;
use crate::cgroups::Cgroup;
use crate::runtimes::oci::{spec, stage};
use crate::runtimes::process::{Binder, Folder, GuestPrograms, SLOTS_MOUNT_POINT};

/// gVisor trusts no cache of a mount other than the root, so what another sandbox writes shows at once. The last two
/// options have it close a file on the host when its process does. Otherwise the mount could never turn read-only, and a
/// file that another has deleted would keep its room.
const OPTIONS: &str = "rbind,rw,nosuid,nodev,disable_file_handle_sharing,dcache=0";

pub(super) struct Gofer;

pub(super) fn show_slots(config: &mut Spec) {
    let slots = spec::mount(Path::new(SLOTS_MOUNT_POINT), "bind", &stage::path(stage::SLOTS), OPTIONS);
    config.mounts_mut().get_or_insert_default().push(slots);
}

impl Binder for Gofer {
    fn file_server(&self, cgroup: &Cgroup) -> Option<i32> {
        let is_gofer = |pid: &i32| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| words.starts_with(b"runsc-gofer\0"))
        };
        cgroup.members().into_iter().find(is_gofer)
    }

    fn run(&self, folder: &Folder, guest: &Path, plan: &MountPlan) -> anyhow::Result<()> {
        let mut command = GuestPrograms::command(guest, spec::GUEST_MOUNT_POINT);
        command.extend([MOUNT_WORD.to_owned(), serde_json::to_string(plan)?]);
        let control = Control::connect(&root::of(folder))?;
        let call = |call| control.call(call)?.map_err(|why| anyhow!("gVisor says: {why:.300}"));
        let pid = call(Call::RunAsMounter(&command))?;
        let status = call(Call::Wait(pid))?;
        ensure!(status == 0, "a path is a file, is in a read-only folder, or is in use");
        Ok(())
    }
}
