//! A Worker owns its epoch, liveness, state, capacity, bindings and warm shares, and the talk with its agent.
//! It has the last word on admission.

mod admission;
mod adoption;
pub(crate) mod decider;
mod drain;
mod egress;
mod epoch;
#[cfg(test)]
mod given;
mod liveness;
mod memory;
mod operations;
mod orders;
mod policies;
mod preemption;
mod removal;
mod reports;
mod roster;
mod scale_in;
mod settle;
mod step;
mod warm;
