//! A sandbox's volumes.
//!
//! They are mounted from outside into a sandbox that has booted or been restored, so a warm one and a copy of a
//! checkpoint can have any. `mounting` does that in the sandbox's `namespace`, `saved` is what a checkpoint says of
//! them, and a `guard` then holds the sandbox to each one's size.

mod guard;
mod mounting;
mod namespace;
mod saved;

pub(super) use guard::spawn_guards;
pub(super) use mounting::Mounting;
pub(super) use namespace::MountNamespace;
pub(crate) use saved::{SavedMount, slot_of};
