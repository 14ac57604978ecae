//! What the view says of itself to metrics and logs.

use std::collections::{BTreeMap, HashMap};

use sandfleet_events::{PoolId, RequestId, SandboxEvent, SandboxState, Timestamp, WorkerState};

use super::View;
use crate::state::arrivals::Scan;
use crate::state::locks::read;

/// Sums are in the order of `Resources`' fields.
#[derive(Default)]
pub struct Occupancy {
    /// Those on a worker.
    pub sandboxes: HashMap<SandboxState, u64>,
    pub hibernated: u64,
    /// Paused ones that have yet to get their checkpoint.
    pub unsaved: u64,
    pub waiting: u64,
    pub oldest_waiting: Option<Timestamp>,
    /// By state, and whether they are ready.
    pub workers: HashMap<(WorkerState, bool), u64>,
    /// Counts only the workers that are ready.
    pub capacity: [u64; 3],
    pub allocated: [u64; 3],
}

impl View {
    /// The first `most` pools that have settings or workers are counted by name, and all others under `None`.
    /// This looks at every sandbox that is not hibernated, so call it where blocking is allowed.
    pub fn occupancy(&self, most: usize) -> BTreeMap<Option<PoolId>, Occupancy> {
        let named: Vec<_> = read(&self.pools).by_id.keys().take(most).cloned().collect();
        let mut pools: BTreeMap<_, Occupancy> =
            named.iter().cloned().map(Some).chain([None]).map(|pool| (pool, Occupancy::default())).collect();
        let name = |pool: &PoolId| named.binary_search(pool).is_ok().then(|| pool.clone());
        for (pool, count) in &read(&self.sandboxes.hibernated).per_pool {
            pools.entry(name(pool)).or_default().hibernated += count;
        }
        let others = self.sandboxes.scan(Scan::without_hibernated());
        for sandbox in others.filter(|sandbox| sandbox.state().is_live() && !sandbox.is_hibernated()) {
            let pool = pools.entry(name(&sandbox.spec.pool)).or_default();
            if sandbox.is_unplaced() {
                let since = sandbox.waiting_since();
                pool.waiting += 1;
                pool.oldest_waiting = Some(pool.oldest_waiting.map_or(since, |oldest| oldest.min(since)));
            } else {
                *pool.sandboxes.entry(sandbox.state()).or_default() += 1;
                let is_to_be_saved = sandbox.pause().and(sandbox.saves()).is_some();
                pool.unsaved += u64::from(is_to_be_saved && sandbox.checkpoint().is_none());
            }
        }
        for worker in self.workers() {
            let (pool, status) = (pools.entry(name(&worker.pool)).or_default(), worker.status);
            *pool.workers.entry((status.state, status.ready)).or_default() += 1;
            for (sums, size) in
                [(&mut pool.capacity, status.capacity), (&mut pool.allocated, status.allocated)]
            {
                let amounts = [size.cpu_millis, size.memory_mib, size.slots]
                    .map(|amount| u64::from(amount) * u64::from(status.ready));
                sums.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount);
            }
        }
        pools
    }

    /// When the event's sandbox was claimed, and under which request id.
    pub fn origin_of(&self, event: &SandboxEvent) -> Option<(Timestamp, Option<RequestId>)> {
        let sandbox = self.sandboxes.with_uid(event.uid)?;
        Some((sandbox.created_at, sandbox.request_id.clone()))
    }
}
