//! A runtime whose sandbox is, to the host, a process in a cgroup, with a folder.
//!
//! A [`Launcher`] only makes the guest run in isolation. From then on all such sandboxes are treated alike: `start`
//! boots or restores one, `prepared` activates it, `instance` is the rest of its life, and `recovery` finds it after a restart of the agent.

mod balloon;
mod binder;
mod boot_id;
mod cancellable;
mod checkpointer;
mod connection;
mod disk;
mod files;
mod folder;
mod freezer;
mod guests;
mod handles;
mod headroom;
mod instance;
mod launcher;
mod memory;
mod monitor;
pub(super) mod pagemap;
mod pidfd;
mod platform;
mod plugin;
mod prepared;
mod probe;
mod recovery;
mod resident_pages;
mod resources;
mod start;
pub(super) mod tracer;
mod usage;
mod virtual_machine;
mod volumes;
mod write_gate;

pub(super) use binder::{Binder, SLOTS_MOUNT_POINT, Slot};
pub(super) use checkpointer::{Checkpointer, DUMP_TIMEOUT, Dump, Format, Restorer, check_room, freeze};
pub(super) use disk::{Disk, UPPER};
pub(super) use folder::{FROM_GUEST, Folder, GUEST_FILES, TO_GUEST};
pub(crate) use guests::GuestPrograms;
pub(super) use launcher::{Launch, Launched, Launcher, Profile, system_paths};
pub use monitor::run_monitor;
pub use virtual_machine::run_tether;
pub(super) use virtual_machine::{Inside, LaunchedMachine, VirtualMachine};
pub(super) use volumes::{SavedMount, slot_of};
