//! Bounds that more than one part relies on.

/// No version or index is higher, so none can overflow.
pub(crate) const MAX_VERSION: u64 = 1 << 53;
/// One party's requests that a lane takes at once. Past it, the answer is `overloaded`.
pub const MAX_REQUESTS: usize = 8192;
/// A claim is given up after failing to start on this many workers.
pub(crate) const MAX_STARTS: usize = 5;
