//! The Region owns the settings, tenants, tokens and templates, and which ids are taken.
//! It starts the other actors, and routes to them.

mod barrier;
mod builds;
mod claims;
mod controls;
mod decider;
mod findings;
mod held;
mod hibernated;
mod keys;
mod links;
mod manifests;
mod pools;
mod recovery;
mod secrets;
pub(crate) mod state;
mod templates;
mod volumes;
mod webhooks;
mod workers;
