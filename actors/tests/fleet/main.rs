//! The real actors in virtual time, on a log in memory, with simulated agents.

#![allow(clippy::unwrap_used)]

mod checker;
mod cloud;
mod expanders;
mod growth;
mod leases;
mod pausing;
mod placement;
mod pools;
mod recovery;
mod replacement;
mod scale_in;
mod seeded;
mod seeded_scaling;
mod workers;
mod world;
