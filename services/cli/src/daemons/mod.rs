//! `sandfleet server`, `agent` and `kubernetes`. Each prints one line when it is up, which `dev` waits for.

mod agent;
mod announce;
mod kubernetes;
mod server;

pub use agent::{AgentIsUp, AgentOptions, agent};
pub use kubernetes::{KubernetesIsUp, KubernetesOptions, kubernetes};
pub use server::{ADMIN_TOKEN_VARIABLE, DEFAULT_LISTEN, ISSUER_VARIABLE, ServerIsUp, ServerOptions, server};
