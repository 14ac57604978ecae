//! NATS's store: how full it is, what may still be written to it, and the snapshots that it holds.

mod archived;
mod gauge;
mod room;
mod snapshots;

pub(crate) use archived::Archived;
pub(crate) use room::{Mark, Room, Store};
pub use snapshots::read_base;
pub(crate) use snapshots::{PIECES_AHEAD, newest_after, read_snapshot};
