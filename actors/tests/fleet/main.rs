//! The real actors in virtual time, on a log in memory, with simulated agents.

#![allow(clippy::unwrap_used)]

mod checker;
mod leases;
mod pausing;
mod placement;
mod recovery;
mod seeded;
mod workers;
mod world;
