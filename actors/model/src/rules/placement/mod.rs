//! Where claims go: a pool's queue, its index of free room, and its warm pools.

mod algorithm;
mod emptying;
mod fit_tree;
mod index;
pub(crate) mod members;
mod mobility;
mod moves;
pub(crate) mod placer;
mod preemption;
pub(crate) mod queue;
mod resumes;
mod sharing;
pub(crate) mod silence;
pub(crate) mod underway;
mod waiting;
pub(crate) mod warm;
