//! The Region owns the settings, tenants, tokens and templates, and which ids are taken.
//! It starts the other actors, and routes to them.

mod barrier;
mod claims;
mod controls;
mod decider;
mod findings;
mod held;
mod hibernated;
mod keys;
mod pools;
mod recovery;
pub(crate) mod state;
mod templates;
mod workers;
