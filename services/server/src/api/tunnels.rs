//! Tunnels to sandboxes: how many may be open, and why one broke.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_actors::{Receipt, SandboxRecord};
use sandfleet_bus::internal::{Service, Tunnel, TunnelError, TunnelRequest};
use sandfleet_events::{ApiError, ErrorCode, SandboxKey, TenantId, Uid};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Api;

/// When a stream breaks, the reason may take this long to reach the log.
pub(crate) const END_PATIENCE: Duration = Duration::from_secs(1);
pub(super) const NO_ANSWER: &str = "it gave no answer";

#[derive(Clone, Default)]
pub(super) struct Tunnels(Arc<Mutex<Counts>>);

type Counts = HashMap<Holder, usize>;

/// Whom a tunnel counts against.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Holder {
    Sandbox(Uid),
    Tenant(TenantId),
    Server,
}

impl Holder {
    /// So that no sandbox takes all of its agent's, and no tenant all of the server's.
    fn limit(&self) -> (&'static str, usize) {
        match self {
            Self::Sandbox(_) => ("the sandbox", 256),
            Self::Tenant(_) => ("the tenant", 4096),
            Self::Server => ("this server", 16_384),
        }
    }
}

struct Pass(Tunnels, [Holder; 3]);

impl Tunnels {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().expect("a panic ends the process")
    }

    fn pass(&self, tenant: &TenantId, sandbox: Uid) -> Result<Pass, ApiError> {
        let holders = [Holder::Sandbox(sandbox), Holder::Tenant(tenant.clone()), Holder::Server];
        let mut counts = self.counts();
        for holder in &holders {
            let (who, most) = holder.limit();
            if counts.get(holder) >= Some(&most) {
                return Err(ApiError::overloaded(format!("{who} has {most} streams open: try again later")));
            }
        }
        holders.iter().for_each(|holder| *counts.entry(holder.clone()).or_default() += 1);
        Ok(Pass(self.clone(), holders))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut counts = self.0.counts();
        for holder in &self.1 {
            match counts.get_mut(holder) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(counts.remove(holder)),
            }
        }
    }
}

impl Api {
    pub(super) async fn open_tunnel(
        &self,
        sandbox: &SandboxRecord,
        service: Service,
    ) -> Result<Tunnel, ApiError> {
        let pass = self.tunnels.pass(&sandbox.key.tenant, sandbox.uid)?;
        let worker = sandbox.worker().and_then(|worker| self.view.worker(worker).ok());
        let agent = worker.and_then(|worker| worker.status.instance.map(|instance| (worker.id, instance)));
        let (worker, instance) = agent
            .ok_or_else(|| ApiError::not_found(format!("the worker of sandbox {} is gone", sandbox.key)))?;
        let request = TunnelRequest { sandbox: sandbox.uid, service };
        let tunnel = Tunnel::open(&self.link()?.bus, &worker, &instance, Uid(rand::random()), request).await;
        let Tunnel { stream, outcome } =
            tunnel.map_err(|error| unreachable_sandbox(&sandbox.key, &error.to_string()))?;
        let outcome = tokio::spawn(async move {
            let _pass = pass;
            outcome.await.unwrap_or_else(|error| Err(TunnelError::Broken(error.to_string())))
        });
        Ok(Tunnel { stream, outcome })
    }

    /// The likeliest reason for a broken stream is that the sandbox has ended.
    pub async fn explain(&self, sandbox: &Receipt, why: &str) -> ApiError {
        let latest = self.view.wait_for(sandbox, END_PATIENCE, |sandbox| sandbox.ending().is_some()).await;
        latest
            .ok()
            .and_then(|latest| latest.refusal_if_over())
            .unwrap_or_else(|| unreachable_sandbox(&sandbox.key, why))
    }
}

pub(super) fn unreachable_sandbox(key: &SandboxKey, why: &str) -> ApiError {
    ApiError::new(ErrorCode::SandboxUnreachable, format!("cannot reach sandbox {key}: {why}"))
}

pub(super) async fn why_it_broke(outcome: JoinHandle<Result<(), TunnelError>>) -> String {
    match timeout(END_PATIENCE, outcome).await {
        Ok(Ok(Err(error))) => error.to_string(),
        _ => NO_ANSWER.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_sandbox_or_tenant_can_take_the_others_streams() {
        let (tunnels, greedy) = (Tunnels::default(), TenantId::default());
        let of_one: Vec<_> = (0..20_000).flat_map(|_| tunnels.pass(&greedy, Uid(0))).collect();
        let of_many: Vec<_> = (1..20_000).flat_map(|uid| tunnels.pass(&greedy, Uid(uid))).collect();
        assert_eq!((of_one.len(), of_many.len()), (256, 4096 - 256));
        assert!(tunnels.pass(&"other".parse().unwrap(), Uid(30_000)).is_ok());
        drop((of_one, of_many));
        assert!(tunnels.counts().is_empty());
    }
}
