//! A runtime whose sandbox is, to the host, a process in a cgroup, with a folder.
//!
//! A [`Launcher`] only makes the guest run in isolation. From then on all such sandboxes are treated alike: `start`
//! boots and activates one, `instance` is the rest of its life, and `recovery` finds it after a restart of the agent.

mod balloon;
mod connection;
mod disk;
mod files;
mod folder;
mod freezer;
mod handles;
mod headroom;
mod instance;
mod launcher;
mod monitor;
mod pidfd;
mod plugin;
mod recovery;
mod resources;
mod start;
mod usage;

pub(super) use disk::{Disk, UPPER};
pub(super) use launcher::{Launch, Launched, Launcher, Profile, system_paths};
pub use monitor::run_monitor;
