//! Templates, snapshots and forks.
