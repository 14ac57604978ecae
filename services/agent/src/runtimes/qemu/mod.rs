//! The runtime qemu: a small virtual machine for each sandbox.
//!
//! To the host a machine is a process with a kernel of its own, as gVisor is. Its root is made as for `oci`, and
//! reaches it through the server in `files`. `launcher` starts a `machine` in its `jail`, from a `booted` image or from
//! what `dump` has saved.

mod accelerator;
mod booted;
mod dump;
mod files;
mod first_process;
mod initramfs;
mod jail;
mod kernel;
mod launcher;
mod machine;
mod monitor;
mod program;
pub mod stream;
mod timed;

use sandfleet_events::Driver;

use crate::runtimes::process::{Profile, VirtualMachine};
pub(crate) use accelerator::is_chosen as is_accelerator_chosen;
pub use files::{names_in_file_request, run_file_server};

pub(super) static PLUGIN: Profile = Profile {
    driver: Driver::Qemu,
    new_launcher: launcher::QemuLauncher::open,
    requirements: "KVM, QEMU 8.2 or later, Linux 5.13, loop devices, ext4 and overlayfs",
    runs_images: true,
    detaches: false,
    has_own_kernel: true,
    takes_device_at_boot: true,
    checkpointer: Some(&dump::Migration),
    binder: Some(&files::Volumes),
    virtual_machine: Some(VirtualMachine {
        host_memory_mib: machine::host_memory_mib,
        cpus: machine::cpus_for,
        look_inside: machine::look_inside,
    }),
};
