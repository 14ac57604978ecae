//! The Journal owns the order of events, their batching into frames, and what waits for a commit.

pub(crate) mod backlog;
pub(crate) mod log;
pub(crate) mod outlet;
pub(crate) mod writer;
