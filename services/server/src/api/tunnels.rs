//! Tunnels to sandboxes: how many may be open, and why one broke.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_actors::{Receipt, SandboxRecord};
use sandfleet_bus::internal::{Service, Tunnel, TunnelError, TunnelRequest};
use sandfleet_events::{ApiError, ErrorCode, SandboxKey, Uid};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Api;

const MAX_TUNNELS: usize = 8192;
/// So that no sandbox takes all of its agent's.
const MAX_FOR_ONE_SANDBOX: usize = 256;
/// When a stream breaks, the reason may take this long to reach the log.
const END_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(super) struct Tunnels(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    all: usize,
    by_sandbox: HashMap<Uid, usize>,
}

struct Pass(Tunnels, Uid);

impl Tunnels {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().expect("a panic ends the process")
    }

    fn pass(&self, sandbox: Uid) -> Result<Pass, ApiError> {
        let full =
            |who, most| Err(ApiError::overloaded(format!("{who} has {most} streams open: try again later")));
        let mut counts = self.counts();
        if counts.all >= MAX_TUNNELS {
            return full("this server", MAX_TUNNELS);
        }
        match counts.by_sandbox.entry(sandbox).or_default() {
            MAX_FOR_ONE_SANDBOX.. => return full("the sandbox", MAX_FOR_ONE_SANDBOX),
            count => *count += 1,
        }
        counts.all += 1;
        Ok(Pass(self.clone(), sandbox))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut counts = self.0.counts();
        counts.all -= 1;
        match counts.by_sandbox.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.by_sandbox.remove(&self.1)),
        }
    }
}

impl Api {
    pub(super) async fn open_tunnel(
        &self,
        sandbox: &SandboxRecord,
        service: Service,
    ) -> Result<Tunnel, ApiError> {
        let pass = self.tunnels.pass(sandbox.uid)?;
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
        _ => "it gave no answer".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sandbox_cannot_take_the_others_streams() {
        let tunnels = Tunnels::default();
        let passes: Vec<_> = (0..MAX_TUNNELS).flat_map(|_| tunnels.pass(Uid(1))).collect();
        assert_eq!(passes.len(), MAX_FOR_ONE_SANDBOX);
        assert!(tunnels.pass(Uid(2)).is_ok());
        drop(passes);
        assert!(tunnels.counts().by_sandbox.is_empty());
    }
}
