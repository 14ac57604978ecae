//! A Sandbox owns its lease and life cycle, from its binding to its end.

pub(crate) mod decider;
mod life_cycle;
mod status;
