//! Builds templates in their tenant's own sandboxes.
//!
//! `requests` log a build, and `uploads` store the files that it copies. The leader's `supervisor` gives each build a
//! `runner`, which goes through its `stages` and then lets it `finish`. A step that changes files runs in a `sandbox` of
//! its own, whose snapshot is the step's layer. So a build that is broken off goes on from the cache.

mod copy;
mod fault;
mod finish;
mod log;
mod requests;
mod run;
mod runner;
mod sandbox;
mod stage;
mod stages;
mod supervisor;
mod uploads;

pub(super) use supervisor::supervise;
