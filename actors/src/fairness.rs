//! Ways to divide a bounded resource, so that whoever asks for most is refused, or waits, first.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use sandfleet_events::{TenantId, TokenId, WorkerId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A table of parties is not searched for idle ones while it is smaller than this.
const MIN_PRUNED: usize = 256;

/// Whom work counts against.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Party {
    Tenant(TenantId),
    /// The admins, while they act in this tenant. Nothing that the tenant does counts against them.
    Admins(TenantId),
    /// A token of no tenant, such as an executor's.
    Token(TokenId),
    Worker(WorkerId),
    /// Whoever calls from there with no token that this region knows.
    Address(IpAddr),
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant(tenant) => write!(f, "tenant {tenant}"),
            Self::Admins(tenant) => write!(f, "the admins' work in tenant {tenant}"),
            Self::Token(token) => write!(f, "token {token}"),
            Self::Worker(worker) => write!(f, "worker {worker}"),
            Self::Address(address) => write!(f, "address {address}"),
        }
    }
}

/// A value for each party, which is forgotten some time after its last use.
struct ByParty<T> {
    values: HashMap<Party, Arc<T>, foldhash::fast::RandomState>,
    prune_at: usize,
}

impl<T> ByParty<T> {
    fn new() -> Mutex<Self> {
        Mutex::new(Self { values: HashMap::default(), prune_at: MIN_PRUNED })
    }

    fn get(&mut self, party: &Party, new: impl FnOnce() -> T) -> Arc<T> {
        if let Some(value) = self.values.get(party) {
            return Arc::clone(value);
        }
        if self.values.len() >= self.prune_at {
            self.values.retain(|_, value| Arc::strong_count(value) > 1);
            self.prune_at = MIN_PRUNED.max(2 * self.values.len());
        }
        Arc::clone(self.values.entry(party.clone()).or_insert_with(|| Arc::new(new())))
    }
}

/// A party may hold no more than was free before its last request. So one alone gets half, two get a third each,
/// and a party that holds little is served while the others are refused.
pub struct FairShares {
    total: Arc<Total>,
    accounts: Mutex<ByParty<Account>>,
}

struct Total {
    capacity: usize,
    used: AtomicUsize,
}

struct Account {
    total: Arc<Total>,
    held: AtomicUsize,
}

/// A part of [`FairShares`], given back when it is dropped.
pub struct Share {
    account: Arc<Account>,
    amount: AtomicUsize,
    overdraft: AtomicUsize,
}

impl FairShares {
    pub fn new(capacity: usize) -> Self {
        Self { total: Arc::new(Total { capacity, used: AtomicUsize::new(0) }), accounts: ByParty::new() }
    }

    fn account(&self, party: &Party) -> Arc<Account> {
        let new = || Account { total: Arc::clone(&self.total), held: AtomicUsize::new(0) };
        self.accounts.lock().expect("nothing panics under this lock").get(party, new)
    }

    pub fn try_take(&self, party: &Party, amount: usize) -> Option<Share> {
        let share = Share {
            account: self.account(party),
            amount: AtomicUsize::new(0),
            overdraft: AtomicUsize::new(0),
        };
        share.try_grow(amount).then_some(share)
    }

    pub fn has_room(&self, party: &Party) -> bool {
        self.account(party).has_room(1)
    }
}

impl Account {
    fn has_room(&self, amount: usize) -> bool {
        let free = self.total.capacity.saturating_sub(self.total.used.load(Relaxed));
        self.held.load(Relaxed).saturating_add(amount) <= free
    }
}

impl Share {
    /// Two threads may both be given the last of the room, which does no harm.
    #[must_use]
    pub fn try_grow(&self, amount: usize) -> bool {
        let has_room = self.account.has_room(amount);
        if has_room {
            for count in [&self.amount, &self.account.held, &self.account.total.used] {
                count.fetch_add(amount, Relaxed);
            }
        }
        has_room
    }

    /// For when `spent` has been used, whatever the share. The excess counts against its own party alone, whose
    /// next requests are refused until it is given back.
    pub fn overdraw_to(&self, spent: usize) {
        let excess = spent.saturating_sub(self.amount.load(Relaxed) + self.overdraft.load(Relaxed));
        self.overdraft.fetch_add(excess, Relaxed);
        self.account.held.fetch_add(excess, Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let amount = *self.amount.get_mut();
        self.account.held.fetch_sub(amount + *self.overdraft.get_mut(), Relaxed);
        self.account.total.used.fetch_sub(amount, Relaxed);
    }
}

/// Lets each party have only so much under way. In front of a queue, it keeps the rest of a party's backlog
/// from being ahead of anyone else.
pub struct ConcurrencyLimit {
    each: u32,
    semaphores: Mutex<ByParty<Semaphore>>,
}

impl ConcurrencyLimit {
    pub fn new(each: u32) -> Self {
        Self { each, semaphores: ByParty::new() }
    }

    /// A party's callers are served in order.
    pub async fn acquire(&self, party: &Party, amount: u32) -> OwnedSemaphorePermit {
        let new = || Semaphore::new(self.each as usize);
        let semaphore = self.semaphores.lock().expect("nothing panics under this lock").get(party, new);
        let amount = amount.min(self.each);
        match Arc::clone(&semaphore).try_acquire_many_owned(amount) {
            Ok(permit) => permit,
            // tokio could otherwise put the caller off before it has a place in the line.
            Err(_) => tokio::task::unconstrained(semaphore.acquire_many_owned(amount))
                .await
                .expect("it is never closed"),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use sandfleet_events::Uid;

    use super::*;

    fn party(number: u64) -> Party {
        Party::Tenant(Uid(number).into())
    }

    #[test]
    fn floods_level_out_and_leave_room_for_a_party_that_asks_little() {
        let shares = FairShares::new(1200);
        let flood = |number| std::iter::from_fn(|| shares.try_take(&party(number), 1)).collect::<Vec<_>>();
        let mut held = [flood(0), Vec::new()];
        assert_eq!(held[0].len(), 600);
        for _ in 0..600 {
            for (number, own) in (0..).zip(&mut held) {
                own.pop();
                own.extend(flood(number));
            }
        }
        assert_eq!(held.each_ref().map(Vec::len), [400, 400]);
        assert!(!shares.has_room(&party(0)) && shares.try_take(&party(2), 100).is_some());
        drop(held);
        assert_eq!(shares.total.used.load(Relaxed), 0);
    }

    #[test]
    fn an_overdraft_stops_its_own_party_and_takes_nothing_from_another() {
        let shares = FairShares::new(100);
        let share = shares.try_take(&party(0), 10).unwrap();
        share.overdraw_to(1000);
        assert!(!shares.has_room(&party(0)) && shares.try_take(&party(1), 90).is_some());
        drop(share);
        assert!(shares.try_take(&party(0), 100).is_some());
    }

    #[test]
    fn idle_parties_are_forgotten_and_one_that_holds_something_is_not() {
        let shares = FairShares::new(10);
        let _held = shares.try_take(&party(0), 5).unwrap();
        assert!((1..5000).all(|number| shares.try_take(&party(number), 1).is_some()));
        assert!(shares.accounts.lock().unwrap().values.len() <= MIN_PRUNED && !shares.has_room(&party(0)));
    }

    #[test]
    fn a_party_at_its_limit_waits_and_no_other_does() {
        let limit = ConcurrencyLimit::new(4);
        let acquire = |number, amount| limit.acquire(&party(number), amount).now_or_never();
        let whole = acquire(0, 9).unwrap();
        assert!(acquire(0, 1).is_none() && acquire(1, 1).is_some());
        drop(whole);
        assert!(acquire(0, 1).is_some());
    }
}
