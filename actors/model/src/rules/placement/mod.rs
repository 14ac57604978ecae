//! Where claims go: a pool's queue, its index of free room, and its warm pools.

mod algorithm;
mod fit_tree;
mod index;
pub(crate) mod members;
pub(crate) mod placer;
mod preemption;
pub(crate) mod queue;
mod sharing;
pub(crate) mod silence;
mod waiting;
pub(crate) mod warm;
