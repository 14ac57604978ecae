//! The volumes on the shared file system that `--volumes` names.
//!
//! The `store` is that file system, and gives each `volume`, which knows how full it is. `service` answers a server's
//! calls about `files`. The runtimes mount a volume's folder, and hold their sandboxes to its size.

mod files;
mod growth;
mod owners;
mod service;
mod store;
mod tombstones;
mod tree;
mod volume;

pub(crate) use service::serve;
pub(crate) use store::Store;
pub(crate) use tree::cost_of;
pub(crate) use volume::{FILES, Level, Volume};
