//! Reading and changing what a sandbox may reach.

use std::time::Duration;

use sandfleet_bus::internal::{DEFAULT_RENEW_TIMEOUT, Service, TunnelRequest};
use sandfleet_events::{ApiError, Egress, EgressStatus, Network, Page, Refusal, SandboxKey, SandboxState};
use sandfleet_model::{Caller, SandboxRecord};
use tokio::time::{sleep, timeout};

use super::sandboxes::checked_timeout;
use crate::state::{Api, Freshness};

/// The lists are worth showing also when the worker is out of reach.
const REFUSALS_TIMEOUT: Duration = Duration::from_secs(3);

impl Api {
    /// Waits until the worker has confirmed the lists, because only then are they certain to hold.
    pub async fn change_egress(
        &self,
        caller: &Caller,
        key: SandboxKey,
        egress: Egress,
        timeout: Option<Duration>,
    ) -> Result<EgressStatus, ApiError> {
        let timeout = checked_timeout(timeout, DEFAULT_RENEW_TIMEOUT)?;
        let egress = egress.validate()?;
        let receipt = self.fleet(caller).await?.change_egress(key, egress).await?;
        let sandbox =
            self.view.wait_for(&receipt, sleep(timeout), SandboxRecord::is_egress_confirmed).await?;
        sandbox.refusal_if_over().map_or_else(|| Ok(sandbox.show_egress()), Err)
    }

    /// A paused sandbox stays paused.
    pub async fn egress(&self, key: &SandboxKey, freshness: Freshness) -> Result<EgressStatus, ApiError> {
        let sandbox = self.read(freshness).await?.sandbox(key)?;
        if let Some(refusal) = sandbox.refusal_if_over() {
            return Err(refusal);
        }
        let mut status = sandbox.show_egress();
        if sandbox.spec().network == Network::Outbound {
            status.refused = self.refusals(&sandbox).await;
        } else {
            status.deny.push("0.0.0.0/0".parse()?);
        }
        Ok(status)
    }

    async fn refusals(&self, sandbox: &SandboxRecord) -> Option<Vec<Refusal>> {
        if sandbox.worker().is_none() || sandbox.state() == SandboxState::Starting {
            return None;
        }
        let asking = self.data_plane.ask_agent(sandbox, TunnelRequest::new(sandbox.uid, Service::Refusals));
        let page: Page<Refusal> = timeout(REFUSALS_TIMEOUT, asking).await.ok()?.ok()?.ok()?;
        Some(page.items)
    }
}
