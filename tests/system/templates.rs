//! Templates and snapshots.
