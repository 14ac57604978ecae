//! The record of each sandbox, worker and pool, and how events change it.

#![warn(clippy::wildcard_enum_match_arm)]

mod egress;
pub(crate) mod lease;
pub(crate) mod packed;
pub(crate) mod pool;
pub(crate) mod sandbox;
pub(crate) mod saved;
mod saves;
mod status;
mod stored;
pub(crate) mod worker;
