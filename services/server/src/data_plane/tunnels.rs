//! Tunnels to sandboxes: how many may be open, what they may hold, and why one broke.

use std::collections::HashMap;
use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use sandfleet_bus::internal::{Bus, Service, Tunnel, TunnelError, TunnelRequest, VolumeCall};
use sandfleet_events::{ApiError, ErrorCode, SandboxKey, SandboxUid, TenantId, TokenId, Uid, WorkerId};
use sandfleet_model::{Receipt, SandboxRecord, View, VolumeWorker};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::catch_up::CatchUp;
use super::meter::{TenantLoad, TunnelMeter};
use super::pacer::Pacer;
use super::waker::Waker;
use super::whereabouts::{destination_of, is_idle};
use crate::tokens::if_valid;

/// When a stream breaks, the reason may take this long to reach the log.
pub(crate) const END_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const NO_ANSWER: &str = "it gave no answer";

const TOKEN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const WAKE_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_OF_SANDBOX: usize = 256;
const MAX_OF_TENANT: usize = 4096;
const MAX_OF_SERVER: usize = 16_384;
/// The last of the server's tunnels are for tenants that have no more than one sandbox may.
const RESERVED_TUNNELS: usize = 4096;
const TENANT_TRANSIT_BYTES: usize = 96 << 20;
const SERVER_TRANSIT_BYTES: usize = 128 << 20;
const TENANT_RESULT_BYTES: usize = 16 << 20;
const SERVER_RESULT_BYTES: usize = 48 << 20;

#[derive(Clone)]
pub(super) struct Tunnels {
    view: Arc<View>,
    catch_up: Arc<CatchUp>,
    /// A connection of their own, so that no append or heartbeat waits behind their bytes.
    bus: Arc<OnceLock<Bus>>,
    counts: Arc<Mutex<Counts>>,
    calls: watch::Sender<()>,
    pub(super) waker: Arc<Waker>,
    pub(super) pacer: Arc<Pacer>,
    /// For requests, and for what has backed up in tunnels.
    pub(super) transit: Budget,
    /// For the results of `exec`.
    pub(super) results: Budget,
}

/// A stopping server waits until none is left.
pub(super) type OpenCall = watch::Receiver<()>;

#[derive(Default)]
struct Counts {
    all: usize,
    of_sandbox: HashMap<SandboxUid, usize>,
    of_tenant: HashMap<TenantId, TenantCount>,
}

#[derive(Default)]
struct TenantCount {
    open: usize,
    load: Arc<TenantLoad>,
}

/// One tunnel's place in the counts.
struct Slot {
    tunnels: Tunnels,
    tenant: TenantId,
    sandbox: SandboxUid,
    load: Arc<TenantLoad>,
}

impl Tunnels {
    pub fn new(view: Arc<View>, catch_up: Arc<CatchUp>) -> Self {
        Self {
            waker: Arc::new(Waker::new(Arc::clone(&view))),
            pacer: Arc::new(Pacer::new(Arc::clone(&view))),
            view,
            catch_up,
            bus: Arc::default(),
            counts: Arc::default(),
            calls: watch::Sender::new(()),
            transit: Budget::new(TENANT_TRANSIT_BYTES, SERVER_TRANSIT_BYTES),
            results: Budget::new(TENANT_RESULT_BYTES, SERVER_RESULT_BYTES),
        }
    }

    pub fn attach(&self, bus: Bus) {
        self.bus.get_or_init(|| bus);
    }

    pub(super) fn begin_call(&self) -> OpenCall {
        self.calls.subscribe()
    }

    /// Returns once no call to a sandbox is under way, or at `give_up_at`.
    pub async fn drain(&self, give_up_at: Instant) {
        if !self.calls.is_closed() {
            tracing::info!("stopping once the open calls to sandboxes have ended");
            let _ = timeout_at(give_up_at, self.calls.closed()).await;
        }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().expect("a panic ends the process")
    }

    /// So that no sandbox takes all of its agent's tunnels, and no few tenants all of the server's.
    fn take_slot(&self, tenant: &TenantId, sandbox: SandboxUid) -> Result<Slot, ApiError> {
        let mut counts = self.counts();
        let of_tenant = counts.of_tenant.get(tenant).map_or(0, |count| count.open);
        let reserved = if of_tenant < MAX_OF_SANDBOX { 0 } else { RESERVED_TUNNELS };
        for (who, open, most) in [
            ("the sandbox or volume", counts.of_sandbox.get(&sandbox).copied().unwrap_or(0), MAX_OF_SANDBOX),
            ("the tenant", of_tenant, MAX_OF_TENANT),
            ("this server", counts.all, MAX_OF_SERVER - reserved),
        ] {
            if open >= most {
                return Err(ApiError::overloaded(format!("{who} has {open} streams open: try again later")));
            }
        }
        counts.all += 1;
        *counts.of_sandbox.entry(sandbox).or_default() += 1;
        let count = counts.of_tenant.entry(tenant.clone()).or_default();
        count.open += 1;
        Ok(Slot { tunnels: self.clone(), tenant: tenant.clone(), sandbox, load: Arc::clone(&count.load) })
    }

    /// Cancelling `cut` breaks the tunnel. It is also cancelled from here, when the tunnel's memory is needed,
    /// `token` is no longer valid, or the guest has left the worker.
    pub(super) async fn open(
        &self,
        sandbox: &SandboxRecord,
        request: TunnelRequest,
        token: Option<TokenId>,
        cut: CancellationToken,
    ) -> Result<Tunnel, ApiError> {
        self.check_token(token.as_ref())?;
        let slot = self.take_slot(&sandbox.key.tenant, sandbox.uid)?;
        let worker = worker_for(sandbox, request.service).and_then(|worker| self.view.worker(worker).ok());
        let agent = worker.and_then(|worker| worker.status.instance.map(|instance| (worker.id, instance)));
        let (worker, instance) = agent
            .ok_or_else(|| ApiError::not_found(format!("the worker of sandbox {} is gone", sandbox.key)))?;
        let bus = self.bus.get().filter(|bus| *bus.is_connected.borrow());
        let bus = bus.ok_or_else(|| unreachable_sandbox(&sandbox.key, "this server cannot reach NATS"))?;

        let allocation = self.transit.open(&sandbox.key.tenant);
        let evicted = allocation.until_cut();
        let meter = TunnelMeter::new(allocation, Arc::clone(&slot.load), Arc::clone(&self.pacer));
        let guest = (request.service == Service::Guest).then(|| (sandbox.receipt(false), worker.clone()));
        let until_cut = async move {
            let until_left = async {
                match &guest {
                    Some((sandbox, worker)) => slot.tunnels.keep_awake_on(sandbox, worker).await,
                    None => pending().await,
                }
            };
            let error = tokio::select! {
                () = cut.cancelled() => return "its caller has given up".to_owned(),
                error = evicted => error,
                () = until_left => ApiError::unavailable("it has moved or hibernated meanwhile: try again"),
                error = slot.until_invalid(token.as_ref()) => error,
            };
            cut.cancel();
            error.message
        };

        let tunnel =
            Tunnel::open(bus, &worker, &instance, Uid(rand::random()), request, meter, until_cut).await;
        tunnel.map_err(|error| unreachable_sandbox(&sandbox.key, &error.to_string()))
    }

    /// As [`Self::open`]. A volume may have as many tunnels as a sandbox.
    pub(super) async fn open_for_volume(
        &self,
        tenant: &TenantId,
        worker: &VolumeWorker,
        call: VolumeCall,
        token: Option<TokenId>,
        cut: CancellationToken,
    ) -> Result<Tunnel, ApiError> {
        self.check_token(token.as_ref())?;
        let slot = self.take_slot(tenant, call.volume.uid.into())?;
        let bus = self.bus.get().filter(|bus| *bus.is_connected.borrow());
        let bus = bus.ok_or_else(|| ApiError::unavailable("this server cannot reach NATS: try again"))?;
        let request = TunnelRequest {
            volume: Some(Box::new(call)),
            ..TunnelRequest::new(slot.sandbox, Service::Volume)
        };

        let allocation = self.transit.open(tenant);
        let evicted = allocation.until_cut();
        let meter = TunnelMeter::new(allocation, Arc::clone(&slot.load), Arc::clone(&self.pacer));
        let until_cut = async move {
            tokio::select! {
                () = cut.cancelled() => "its caller has given up".to_owned(),
                error = evicted => error.message,
                error = slot.until_invalid(token.as_ref()) => error.message,
            }
        };
        let id = Uid(rand::random());
        let tunnel = Tunnel::open(bus, &worker.id, &worker.instance, id, request, meter, until_cut).await;
        tunnel.map_err(crate::errors::try_again)
    }

    /// Returns once the sandbox has left `worker`, whose agent may be too dead to say so. An idle pause that has
    /// raced with the tunnel's call is undone meanwhile.
    async fn keep_awake_on(&self, sandbox: &Receipt, worker: &WorkerId) {
        let has_left = |latest: &SandboxRecord| latest.worker() != Some(worker);
        while let Ok(latest) =
            self.view.wait_for(sandbox, pending(), |latest| has_left(latest) || is_idle(latest)).await
            && !has_left(&latest)
        {
            if let Err(error) = Box::pin(self.waker.wake(&latest)).await {
                tracing::debug!(sandbox = %sandbox.key, "could not wake a sandbox for an open call: {error}");
            }
            sleep(WAKE_RETRY_DELAY).await;
        }
    }

    fn check_token(&self, token: Option<&TokenId>) -> Result<(), ApiError> {
        let Some(token) = token else { return Ok(()) };
        self.catch_up.check_usable()?;
        if_valid(self.view.token(token).ok()).map(drop)
    }
}

impl Slot {
    async fn until_invalid(&self, token: Option<&TokenId>) -> ApiError {
        loop {
            sleep(TOKEN_CHECK_INTERVAL).await;
            if let Err(refusal) = self.tunnels.check_token(token) {
                return refusal;
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.tunnels.counts();
        counts.all -= 1;
        match counts.of_sandbox.get_mut(&self.sandbox) {
            Some(open @ 2..) => *open -= 1,
            _ => drop(counts.of_sandbox.remove(&self.sandbox)),
        }
        match counts.of_tenant.get_mut(&self.tenant) {
            Some(TenantCount { open: open @ 2.., .. }) => *open -= 1,
            _ => drop(counts.of_tenant.remove(&self.tenant)),
        }
    }
}

fn worker_for(sandbox: &SandboxRecord, service: Service) -> Option<&WorkerId> {
    match service {
        Service::Prefetch { .. } => destination_of(sandbox),
        _ => sandbox.worker(),
    }
}

pub(crate) fn unreachable_sandbox(key: &SandboxKey, why: &str) -> ApiError {
    ApiError::new(ErrorCode::SandboxUnreachable, format!("cannot reach sandbox {key}: {why}"))
}

pub(crate) async fn why_it_broke(outcome: JoinHandle<Result<(), TunnelError>>) -> String {
    match timeout(END_TIMEOUT, outcome).await {
        Ok(Ok(Err(error))) => error.to_string(),
        _ => NO_ANSWER.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_sandbox_or_tenant_can_take_the_others_streams() {
        let tunnels = Tunnels::new(Arc::default(), Arc::new(CatchUp::new(Arc::default())));
        let greedy = TenantId::default();
        let of_one: Vec<_> =
            (0..20_000).flat_map(|_| tunnels.take_slot(&greedy, SandboxUid::new(0))).collect();
        let of_many: Vec<_> =
            (1..20_000).flat_map(|uid| tunnels.take_slot(&greedy, SandboxUid::new(uid))).collect();
        assert_eq!((of_one.len(), of_many.len()), (256, 4096 - 256));
        assert!(tunnels.take_slot(&"other".parse().unwrap(), SandboxUid::new(30_000)).is_ok());

        let fill = |tenant: u64| {
            let uids = tenant * 100_000..tenant * 100_000 + 5000;
            uids.flat_map(|uid| tunnels.take_slot(&Uid(tenant).into(), SandboxUid::new(uid)))
                .collect::<Vec<_>>()
        };
        let of_others = [1, 2, 3, 4].map(fill);
        assert_eq!(of_others.each_ref().map(Vec::len), [4096, 4096, 256, 256]);
        drop((of_one, of_many, of_others));
        let counts = tunnels.counts();
        assert!(counts.all == 0 && counts.of_sandbox.is_empty() && counts.of_tenant.is_empty());
    }
}
