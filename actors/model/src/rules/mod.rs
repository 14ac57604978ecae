//! Every decision, as plain functions of the state, a command and the time.
//!
//! The Region, a Planner, a Worker and a Sandbox each have a decider. It applies its own events at once, and gives an
//! `Output`: the events to log, and the commands for the others. A claim passes through them in that order.

pub(crate) mod commands;
pub(crate) mod election;
pub(crate) mod expansion;
mod headers;
pub(crate) mod leases;
mod load;
pub(crate) mod outages;
mod placement;
pub(crate) mod planner;
mod quotas;
pub(crate) mod region;
pub(crate) mod sandbox;
pub(crate) mod scaling;
pub(crate) mod shared;
mod spills;
mod warm;
pub(crate) mod worker;
