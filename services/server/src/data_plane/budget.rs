//! The memory that calls to sandboxes may take on this server, for each tenant and for all.
//!
//! Room is made at the cost of whoever holds most: that tenant's call which has stood still longest is cut.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::{ApiError, TenantId};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

/// A call that has moved no byte for this long makes way for one that waits.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct Budget(Arc<Shared>);

struct Shared {
    tenant_limit: usize,
    server_limit: usize,
    ledger: Mutex<Ledger>,
    freed: Notify,
}

#[derive(Default)]
struct Ledger {
    bytes: usize,
    accounts: HashMap<TenantId, Account>,
    last_key: u64,
}

#[derive(Default)]
struct Account {
    bytes: usize,
    calls: HashMap<u64, Charge>,
}

struct Charge {
    bytes: usize,
    /// None while the call waits for its sandbox, and not for its client.
    moved_at: Option<Instant>,
    cut: CancellationToken,
}

/// One call's part of a budget.
pub(crate) struct Allocation {
    budget: Budget,
    tenant: TenantId,
    key: u64,
    cut: CancellationToken,
}

impl Ledger {
    fn bytes_of(&self, tenant: &TenantId) -> usize {
        self.accounts.get(tenant).map_or(0, |account| account.bytes)
    }

    fn charge(&mut self, tenant: &TenantId, key: u64) -> Option<&mut Charge> {
        self.accounts.get_mut(tenant)?.calls.get_mut(&key)
    }

    fn set(&mut self, tenant: &TenantId, key: u64, bytes: usize) {
        let Some(account) = self.accounts.get_mut(tenant) else { return };
        let Some(charge) = account.calls.get_mut(&key) else { return };
        let before = std::mem::replace(&mut charge.bytes, bytes);
        account.bytes = account.bytes - before + bytes;
        self.bytes = self.bytes - before + bytes;
    }

    fn remove(&mut self, tenant: &TenantId, key: u64) -> Option<Charge> {
        self.set(tenant, key, 0);
        let calls = &mut self.accounts.get_mut(tenant)?.calls;
        let charge = calls.remove(&key);
        if calls.is_empty() {
            self.accounts.remove(tenant);
        }
        charge
    }

    /// False if none of the tenant's calls has stood still for that long.
    fn cut_one_of(&mut self, tenant: &TenantId, stalled_for: Duration) -> bool {
        let calls = self.accounts.get(tenant).into_iter().flat_map(|account| &account.calls);
        let times = calls
            .filter(|(_, charge)| charge.bytes > 0)
            .filter_map(|(&key, charge)| Some((charge.moved_at?, key)));
        let oldest = times.min().filter(|(moved_at, _)| moved_at.elapsed() >= stalled_for);
        oldest.and_then(|(_, key)| self.remove(tenant, key)).map(|charge| charge.cut.cancel()).is_some()
    }
}

impl Budget {
    pub fn new(tenant_limit: usize, server_limit: usize) -> Self {
        Self(Arc::new(Shared { tenant_limit, server_limit, ledger: Mutex::default(), freed: Notify::new() }))
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.ledger.lock().expect("a panic ends the process")
    }

    /// The new allocation holds no bytes yet.
    pub fn open(&self, tenant: &TenantId) -> Allocation {
        self.open_with(tenant, CancellationToken::new())
    }

    /// `cut` is cancelled if the call is cut.
    pub fn open_with(&self, tenant: &TenantId, cut: CancellationToken) -> Allocation {
        let mut ledger = self.ledger();
        ledger.last_key += 1;
        let key = ledger.last_key;
        let charge = Charge { bytes: 0, moved_at: None, cut: cut.clone() };
        ledger.accounts.entry(tenant.clone()).or_default().calls.insert(key, charge);
        Allocation { budget: self.clone(), tenant: tenant.clone(), key, cut }
    }

    /// Whether there is room for `more` bytes of the tenant's, after cutting calls that have stalled.
    fn make_room(&self, ledger: &mut Ledger, tenant: &TenantId, more: usize, stalled_for: Duration) -> bool {
        loop {
            let payer = if ledger.bytes_of(tenant) + more > self.0.tenant_limit {
                Some(tenant.clone())
            } else if ledger.bytes + more > self.0.server_limit {
                ledger
                    .accounts
                    .iter()
                    .max_by_key(|(_, account)| account.bytes)
                    .map(|(tenant, _)| tenant.clone())
            } else {
                return true;
            };
            if !payer.is_some_and(|payer| ledger.cut_one_of(&payer, stalled_for)) {
                return false;
            }
        }
    }
}

impl Allocation {
    /// For bytes that have arrived already, and so cannot wait. Making room may cut any call, this one too.
    pub fn set(&self, bytes: usize) {
        let mut ledger = self.budget.ledger();
        let Some(charge) = ledger.charge(&self.tenant, self.key) else { return };
        if charge.bytes == 0 || charge.moved_at.is_none() {
            charge.moved_at = Some(Instant::now());
        }
        if bytes == charge.bytes {
            return;
        }
        let is_growth = bytes > charge.bytes;
        ledger.set(&self.tenant, self.key, bytes);
        match is_growth {
            true => _ = self.budget.make_room(&mut ledger, &self.tenant, 0, Duration::ZERO),
            false => self.budget.0.freed.notify_waiters(),
        }
    }

    /// Waits for room. The call is then not cut until its next [`set`](Self::set).
    pub async fn reserve(&self, bytes: usize) {
        loop {
            let freed = self.budget.0.freed.notified();
            if self.try_reserve(bytes) {
                return;
            }
            let _ = timeout(STALL_TIMEOUT / 6, freed).await;
        }
    }

    fn try_reserve(&self, bytes: usize) -> bool {
        let mut ledger = self.budget.ledger();
        // Others' slow clients must not keep a tenant from its first answer.
        let is_first = ledger.bytes_of(&self.tenant) == 0 && ledger.bytes < self.budget.0.server_limit * 2;
        let has_room = self.budget.make_room(&mut ledger, &self.tenant, bytes, STALL_TIMEOUT) || is_first;
        if has_room {
            ledger.set(&self.tenant, self.key, bytes);
        }
        has_room
    }

    pub fn note_progress(&self) {
        if let Some(charge) = self.budget.ledger().charge(&self.tenant, self.key) {
            charge.moved_at = Some(Instant::now());
        }
    }

    /// Returns if the call must give up what it holds.
    pub fn until_cut(&self) -> impl Future<Output = ApiError> + use<> {
        let cut = self.cut.clone();
        async move {
            cut.cancelled().await;
            ApiError::overloaded(
                "the tenant's calls to sandboxes hold too much of this server's memory: \
                 read their answers, or make fewer at once",
            )
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.budget.ledger().remove(&self.tenant, self.key);
        self.budget.0.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn allocation(budget: &Budget, tenant: &str, bytes: usize) -> Allocation {
        let allocation = budget.open(&tenant.parse().unwrap());
        allocation.set(bytes);
        allocation
    }

    fn is_cut(allocation: &Allocation) -> bool {
        allocation.until_cut().now_or_never().is_some()
    }

    #[test]
    fn the_tenant_that_holds_most_loses_its_most_stalled_call() {
        let budget = Budget::new(30, 40);
        let modest = allocation(&budget, "modest", 5);
        let greedy = [(); 4].map(|()| allocation(&budget, "greedy", 10));
        assert_eq!(greedy.each_ref().map(is_cut), [true, false, false, false]);

        greedy[1].note_progress();
        modest.set(15);
        assert_eq!(greedy.each_ref().map(is_cut), [true, false, true, false]);
        assert!(!is_cut(&modest));
        drop((modest, greedy));
        assert!(budget.ledger().bytes == 0 && budget.ledger().accounts.is_empty());
    }

    #[test]
    fn a_reservation_waits_for_its_own_tenant_and_not_for_others() {
        let budget = Budget::new(20, 20);
        let full = allocation(&budget, "greedy", 20);
        let [greedy, modest] = ["greedy", "modest"].map(|tenant| budget.open(&tenant.parse().unwrap()));
        assert!(!greedy.try_reserve(10) && modest.try_reserve(10));
        drop(full);
        assert!(greedy.try_reserve(10));
    }
}
