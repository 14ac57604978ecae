//! The Kubernetes Sandbox API, as an adapter over a fleet. It keeps nothing that the fleet's log does not have.

mod access;
mod admission;
mod api;
mod cache;
mod fleet;
mod kind;
mod kinds;
mod metrics;
mod namespaces;
mod server;
mod serving;
mod status;
mod store;

pub use fleet::Servers;
pub use metrics::register_metrics;
pub use namespaces::Namespaces;
pub use server::{ClusterLogin, Options, Server};
pub use serving::Identity;

/// For the fuzzer.
#[doc(hidden)]
pub mod internal {
    pub use crate::api::{Manager, Selector, apply_json_patch, decode};
    pub use crate::kinds::read_all;
}
