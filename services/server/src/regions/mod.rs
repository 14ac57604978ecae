//! Keeps in touch with the other regions.
//!
//! `presence` tells which can be reached, and `discovery` whose logs are here and at the hub. `copies` has NATS mirror
//! those logs, and `replica` folds such a copy.

mod copies;
mod discovery;
mod list;
mod presence;
mod replica;

pub(crate) use copies::keep_copies;
pub(crate) use presence::exchange;
