//! The Journal owns the order of events, their batching into frames, and what waits for a commit.

mod backlog;
mod batch;
mod log;
mod mailbox;
mod outlet;

pub(crate) use backlog::Backlog;
#[cfg(test)]
pub(crate) use batch::Effect;
pub(crate) use batch::{Batch, Reply};
pub use log::{Log, LogError, MemoryLog};
pub(crate) use mailbox::{Confirmed, Journal, Write};
pub use outlet::{Addressee, Outlet};
