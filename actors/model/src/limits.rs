//! Bounds that more than one part relies on.

/// No version or index is higher, so none can overflow.
pub(crate) const MAX_VERSION: u64 = 1 << 53;
/// One party's requests that a lane takes at once. Past it, the answer is `overloaded`.
pub const MAX_REQUESTS: usize = 8192;
/// A claim is given up after failing to start on this many workers.
pub(crate) const MAX_STARTS: usize = 5;
/// Moves from one worker, and to one, at a time. More would only make each stand still for longer.
pub(crate) const MOVES_AT_ONCE: usize = 4;
