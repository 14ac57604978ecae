//! `sandfleet server` and `sandfleet agent`. Each prints one line when it is up, which `dev` waits for.

mod agent;
mod server;

use serde::Serialize;

use crate::arguments::Global;
use crate::signals::Signals;
use crate::{logging, output};
pub use agent::{AgentIsUp, AgentOptions, agent};
pub use server::{ADMIN_TOKEN_VARIABLE, DEFAULT_LISTEN, ISSUER_VARIABLE, ServerIsUp, ServerOptions, server};

/// A daemon goes on even if nobody reads its output.
fn announce(global: &Global, json: &impl Serialize, text: std::fmt::Arguments<'_>) {
    match (global.json, logging::is_json()) {
        (true, _) => drop(output::json(json)),
        (false, true) => tracing::info!("{text}"),
        (false, false) => drop(output::line(text)),
    }
}

/// An executor has nothing to save: what matters is in NATS.
pub async fn until_stopped(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    tokio::select! {
        outcome = work => outcome,
        _ = signals.next() => Ok(()),
    }
}
