//! Saves and restores the memory of runc's sandboxes with CRIU.
//!
//! The agent talks to CRIU itself. `runc checkpoint` needs state that vanishes with the stage, and `runc restore` can
//! neither leave a sandbox frozen nor wait for its network device.

mod dump;
mod images;
mod restore;
mod rpc;
mod sharing;
mod terminals;
mod volumes;
mod worker;

use super::mounts;
use crate::runtime::SaveError;
use crate::runtimes::process::{Checkpointer, Dump, Format};
pub(super) use restore::restore;

pub(super) struct Criu;

impl Checkpointer for Criu {
    fn format(&self) -> anyhow::Result<Format> {
        let version = worker::program()?.version;
        Ok(Format { name: format!("criu-{:x}", mounts::hidden_here()), version })
    }

    /// Anonymous memory, be it private or shared.
    fn dumped_mappings(&self) -> fn(&str) -> bool {
        |name| {
            name.is_empty()
                || ["[heap]", "[stack]", "[anon", "/dev/zero ", "/memfd:"]
                    .iter()
                    .any(|kind| name.starts_with(kind))
        }
    }

    fn requirements(&self) -> &'static str {
        "CRIU 4.2 or later, tar, gzip, nftables in the kernel, and an agent under no seccomp filter"
    }

    fn dump(&self, dump: &Dump) -> Result<(), SaveError> {
        dump::run(dump)
    }
}
