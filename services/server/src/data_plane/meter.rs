//! Charges a tunnel's backlog to its tenant, narrows its window while the tenant has many at work, and paces it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandfleet_bus::internal::{Load, MIN_WINDOW, Meter};
use tokio::time::Instant;

use super::budget::Allocation;
use super::pacer::Pacer;

/// A tenant's busy tunnels share this much window, so that they cannot fill the way from NATS.
const TENANT_WINDOW: u64 = 8 << 20;
/// What the buffers behind a tunnel hold once it has backed up, towards the client and towards the sandbox.
const DELIVERY_BUFFER_BYTES: usize = 96 << 10;
const SENDING_BUFFER_BYTES: usize = 192 << 10;
/// Smaller segments are keystrokes, calls and lines of output, which never wait.
const SMALLEST_PACED_BYTES: usize = 8 << 10;
/// A tunnel is busy if it has a backlog, or has moved [`MIN_WINDOW`] within this time.
const BUSY_PERIOD: Duration = Duration::from_secs(2);

/// What a tenant's tunnels share.
#[derive(Default)]
pub(super) struct TenantLoad {
    /// How many of them are busy.
    busy: AtomicUsize,
    /// One of them at a time waits for the pacer, so that tenants take turns however many tunnels each has.
    pacing: tokio::sync::Mutex<()>,
}

pub(super) struct TunnelMeter {
    allocation: Allocation,
    tenant: Arc<TenantLoad>,
    pacer: Arc<Pacer>,
    state: Mutex<State>,
}

struct State {
    moved: u64,
    period_began: Instant,
    moved_before_period: u64,
    is_fast: bool,
    is_busy: bool,
}

impl TunnelMeter {
    pub fn new(allocation: Allocation, tenant: Arc<TenantLoad>, pacer: Arc<Pacer>) -> Self {
        let state = State {
            moved: 0,
            period_began: Instant::now(),
            moved_before_period: 0,
            is_fast: false,
            is_busy: false,
        };
        Self { allocation, tenant, pacer, state: Mutex::new(state) }
    }

    fn set_busy(&self, state: &mut State, is_busy: bool) {
        match (std::mem::replace(&mut state.is_busy, is_busy), is_busy) {
            (false, true) => _ = self.tenant.busy.fetch_add(1, Relaxed),
            (true, false) => _ = self.tenant.busy.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Meter for TunnelMeter {
    fn window(&self) -> u64 {
        match self.state.lock().expect("a panic ends the process").is_fast {
            true => TENANT_WINDOW / self.tenant.busy.load(Relaxed).max(1) as u64,
            false => MIN_WINDOW,
        }
    }

    fn pace(&self, bytes: usize) -> Option<BoxFuture<'_, ()>> {
        (bytes >= SMALLEST_PACED_BYTES && self.pacer.is_pacing()).then(|| {
            let waiting = async move {
                let _turn = self.tenant.pacing.lock().await;
                self.pacer.wait(bytes).await;
            };
            waiting.boxed()
        })
    }

    fn note(&self, load: Load) {
        let mut state = self.state.lock().expect("a panic ends the process");
        if std::mem::replace(&mut state.moved, load.moved) != load.moved {
            self.allocation.note_progress();
        }
        let has_moved_much = load.moved - state.moved_before_period >= MIN_WINDOW;
        if has_moved_much || state.period_began.elapsed() > BUSY_PERIOD {
            state.is_fast = has_moved_much;
            state.period_began = Instant::now();
            state.moved_before_period = load.moved;
        }
        // Thousands of fast tunnels could fill their buffers before the first is blocked, so speed is charged too.
        let buffered = usize::from(load.is_delivery_blocked || state.is_fast) * DELIVERY_BUFFER_BYTES
            + usize::from(load.is_sending_blocked) * SENDING_BUFFER_BYTES;
        let is_busy = buffered > 0;
        self.set_busy(&mut state, is_busy);
        self.allocation.set(load.queued as usize + buffered);
    }
}

impl Drop for TunnelMeter {
    fn drop(&mut self) {
        self.set_busy(&mut self.state.lock().expect("a panic ends the process"), false);
    }
}
