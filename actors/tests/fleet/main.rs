//! The real actors in virtual time, on a log in memory, with simulated agents.

#![allow(clippy::unwrap_used)]

mod abilities;
mod admission;
mod checker;
mod cloud;
mod consolidation;
mod egress;
mod expanders;
mod growth;
mod hibernation;
mod leases;
mod manifests;
mod moves;
mod outages;
mod pausing;
mod placement;
mod pools;
mod preemption;
mod recovery;
mod replacement;
mod restore;
mod scale_in;
mod scheduler;
mod seeded_scaling;
mod status;
mod templates;
mod tenants;
mod usage;
mod volumes;
mod warm;
mod warm_scaling;
mod webhooks;
mod workers;
mod world;
