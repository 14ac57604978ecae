//! What the runtimes of the OCI specification share. Each sandbox has a disk of its own, as a layer over an image or
//! with the host's `/usr`, and its users are not the host's.

mod launcher;
mod loop_disk;
mod program;
mod roots;
pub(super) mod spec;
pub(super) mod stage;

pub(super) use launcher::{Flavor, OciLauncher};
pub(super) use program::find;
pub(super) use roots::{Roots, on_own_thread};
