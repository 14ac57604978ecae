//! Data keys encrypt what is stored. The log has them wrapped by a region key, which only servers have.
//!
//! Region keys and random numbers are given to this module.

mod checkpoints;
pub(crate) mod cipher;
pub(crate) mod env;
pub(crate) mod ring;
mod secrets;
