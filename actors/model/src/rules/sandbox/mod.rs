//! A Sandbox owns its lease and life cycle, from its binding to its end.

pub(crate) mod decider;
mod egress;
mod facts;
mod life_cycle;
mod pausing;
mod saving;
mod status;
