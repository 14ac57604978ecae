//! The parts of checkpoints, in the blob store. A server sees only encrypted chunks.
//!
//! Any server answers agents' `calls`, if `access` allows them, out of the room that the leader gives it as `credit`.
//! It also takes the programs of `guests`. A part may be in any of the `stores`, and `listing` shows and copies parts
//! for an operator. The leader's `collector` deletes those that the log does not name, unless a backup `holds` them.

mod access;
mod calls;
mod collector;
mod credit;
mod direct;
mod guests;
mod holds;
mod listing;
mod pacing;
mod stores;

use std::sync::Arc;

use sandfleet_bus::internal::Bus;

use crate::state::Api;
use crate::templates::ChunkHandler;
pub(crate) use holds::PartsHold;
pub(crate) use stores::Chunk;

/// `bulk` is the connection for bytes in bulk. Give the handler to whoever listens to the agents.
pub(crate) fn start(api: &Arc<Api>, bulk: &Bus) -> ChunkHandler {
    bulk.runtime.spawn(collector::collect_while_leading(Arc::clone(api)));
    calls::handler(Arc::clone(api))
}
