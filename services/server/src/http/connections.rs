//! Whose each open connection is, and which one goes when there are too many. A new one is never kept waiting.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

use futures::task::AtomicWaker;
use sandfleet_actors::Party;
use strum::EnumCount;

use crate::metrics::ACTIVITY;

/// With more than this many open, none keeps its buffers between two requests.
const CROWD: usize = 512;
const MAX_UNVERIFIED: usize = 4096;
const MAX_BULKY: usize = 256;
/// While strangers have under this part of all connections, they are not the reason that there are too many.
const STRANGERS_FEW_BELOW: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, EnumCount)]
pub(super) enum Stage {
    /// The connection has sent nothing, and so takes next to no memory.
    Silent,
    /// The connection has sent no token that is known.
    Unverified,
    /// The connection has sent no known token, and has made the server's buffers grow.
    Bulky,
    Known,
}

pub(super) struct Connections {
    capacity: usize,
    next_id: AtomicU64,
    open: AtomicUsize,
    stages: Mutex<[Groups; Stage::COUNT]>,
}

/// The connections at one stage, by party and oldest first.
#[derive(Default)]
struct Groups {
    by_party: HashMap<Party, BTreeMap<u64, Arc<Signals>>>,
    by_size: BTreeSet<(usize, Party)>,
    count: usize,
}

#[derive(Default)]
struct Signals {
    requests: AtomicUsize,
    is_evicted: AtomicBool,
    waker: AtomicWaker,
}

pub(super) struct Connection {
    all: Arc<Connections>,
    id: u64,
    pub address: Party,
    place: Mutex<(Stage, Party)>,
    signals: Arc<Signals>,
    /// Whether the present answer is a stream, whose reader may take its time.
    is_streaming: AtomicBool,
}

/// The connection is not idle while this lasts.
pub(super) struct Busy(Arc<Signals>);

impl Groups {
    fn size_of(&self, party: &Party) -> usize {
        self.by_party.get(party).map_or(0, BTreeMap::len)
    }

    fn insert(&mut self, party: &Party, id: u64, signals: Arc<Signals>) {
        let own = self.by_party.entry(party.clone()).or_default();
        self.by_size.remove(&(own.len(), party.clone()));
        own.insert(id, signals);
        self.by_size.insert((own.len(), party.clone()));
        self.count += 1;
    }

    fn remove(&mut self, party: &Party, id: u64) -> Option<Arc<Signals>> {
        let own = self.by_party.get_mut(party)?;
        let signals = own.remove(&id)?;
        self.by_size.remove(&(own.len() + 1, party.clone()));
        if own.is_empty() {
            self.by_party.remove(party);
        } else {
            self.by_size.insert((own.len(), party.clone()));
        }
        self.count -= 1;
        Some(signals)
    }

    fn evict(&mut self, party: &Party, id: u64) -> Option<()> {
        let signals = self.remove(party, id)?;
        signals.is_evicted.store(true, Relaxed);
        signals.waker.wake();
        ACTIVITY.note_evicted_connection();
        Some(())
    }

    fn evict_oldest_idle_of(&mut self, party: &Party) -> Option<()> {
        let (&id, _) =
            self.by_party.get(party)?.iter().find(|(_, signals)| signals.requests.load(Relaxed) == 0)?;
        self.evict(party, id)
    }

    fn largest(&self) -> Option<Party> {
        self.by_size.last().map(|(_, party)| party.clone())
    }

    fn evict_idle_of_largest(&mut self) -> Option<()> {
        self.evict_oldest_idle_of(&self.largest()?)
    }

    /// If none is idle, the newest has the least to lose.
    fn evict_any_of_largest(&mut self) -> Option<()> {
        self.evict_idle_of_largest().or_else(|| {
            let party = self.largest()?;
            let (&id, _) = self.by_party.get(&party)?.last_key_value()?;
            self.evict(&party, id)
        })
    }
}

/// One machine usually has a whole /64 of IPv6.
fn party_at(address: IpAddr) -> Party {
    Party::Address(match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    })
}

impl Connections {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            next_id: AtomicU64::new(0),
            open: AtomicUsize::new(0),
            stages: Mutex::default(),
        })
    }

    fn stages(&self) -> MutexGuard<'_, [Groups; Stage::COUNT]> {
        self.stages.lock().expect("nothing panics under this lock")
    }

    pub fn add(self: &Arc<Self>, address: IpAddr) -> Arc<Connection> {
        let id = self.next_id.fetch_add(1, Relaxed);
        let address = party_at(address);
        let signals = Arc::default();
        self.open.fetch_add(1, Relaxed);
        let mut stages = self.stages();
        let [strangers @ .., known] = &mut *stages;
        let count: usize = strangers.iter().map(|groups| groups.count).sum();
        if count + known.count >= self.capacity {
            let most = strangers.iter_mut().max_by_key(|groups| groups.count);
            let culprits = most.filter(|_| count > self.capacity / STRANGERS_FEW_BELOW).unwrap_or(known);
            culprits.evict_any_of_largest();
        }
        stages[Stage::Silent as usize].insert(&address, id, Arc::clone(&signals));
        let place = Mutex::new((Stage::Silent, address.clone()));
        Arc::new(Connection {
            all: Arc::clone(self),
            id,
            address,
            place,
            signals,
            is_streaming: false.into(),
        })
    }
}

impl Connection {
    fn place(&self) -> MutexGuard<'_, (Stage, Party)> {
        self.place.lock().expect("nothing panics under this lock")
    }

    fn move_to(&self, stages: &mut [Groups], place: &mut (Stage, Party), stage: Stage, party: &Party) {
        // An evicted connection is in no group.
        if let Some(signals) = stages[place.0 as usize].remove(&place.1, self.id) {
            stages[stage as usize].insert(party, self.id, signals);
        }
        *place = (stage, party.clone());
    }

    /// A stranger's connection has reached this stage. It never goes back to an earlier one.
    pub fn advance(&self, stage: Stage) {
        let mut place = self.place();
        if place.0 >= stage {
            return;
        }
        let mut stages = self.all.stages();
        let groups = &mut stages[stage as usize];
        let most = if stage == Stage::Bulky { MAX_BULKY } else { MAX_UNVERIFIED };
        if groups.count >= most {
            groups.evict_idle_of_largest();
        }
        self.move_to(&mut *stages, &mut place, stage, &self.address);
    }

    /// Counts the connection as this party's. At `limit`, an idle one of the party's makes way, and if there is none it is refused.
    pub fn identify(&self, party: &Party, limit: impl FnOnce() -> Option<u64>) -> bool {
        let mut place = self.place();
        if place.0 == Stage::Known && place.1 == *party {
            return true;
        }
        let limit = limit();
        let mut stages = self.all.stages();
        let known = &mut stages[Stage::Known as usize];
        let has_room = limit.is_none_or(|limit| (known.size_of(party) as u64) < limit)
            || known.evict_oldest_idle_of(party).is_some();
        if has_room {
            self.move_to(&mut *stages, &mut place, Stage::Known, party);
        }
        has_room
    }

    pub fn is_crowded(&self) -> bool {
        self.all.open.load(Relaxed) > CROWD
    }

    pub fn begin_request(&self) -> Busy {
        self.signals.requests.fetch_add(1, Relaxed);
        Busy(Arc::clone(&self.signals))
    }

    /// The connection speaks another protocol from now on, so it is never known to be idle.
    pub fn upgrade(&self) {
        self.signals.requests.fetch_add(1, Relaxed);
        self.set_streaming(true);
    }

    pub fn set_streaming(&self, is_streaming: bool) {
        self.is_streaming.store(is_streaming, Relaxed);
    }

    pub fn is_streaming(&self) -> bool {
        self.is_streaming.load(Relaxed)
    }

    pub fn poll_evicted(&self, context: &Context<'_>) -> Poll<()> {
        self.signals.waker.register(context.waker());
        if self.signals.is_evicted.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all.open.fetch_sub(1, Relaxed);
        let (stage, party) = &*self.place();
        self.all.stages()[*stage as usize].remove(party, self.id);
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(all: &Arc<Connections>, host: u8) -> Arc<Connection> {
        all.add([10, 0, 0, host].into())
    }

    fn of(all: &Arc<Connections>, tenant: &str, limit: u64) -> Option<(Arc<Connection>, Busy)> {
        let connection = from(all, 1);
        let busy = connection.begin_request();
        connection
            .identify(&Party::Tenant(tenant.parse().unwrap()), || Some(limit))
            .then_some((connection, busy))
    }

    fn is_evicted(connection: &Connection) -> bool {
        connection.signals.is_evicted.load(Relaxed)
    }

    #[test]
    fn a_crowd_of_strangers_displaces_only_its_own_oldest() {
        let all = Connections::new(100);
        let slow = from(&all, 2);
        let idle = of(&all, "quiet", 9).unwrap().0;
        let crowd: Vec<_> = (0..1000).map(|_| from(&all, 1)).collect();
        assert!(!is_evicted(&slow) && !is_evicted(&idle));
        assert!(crowd.iter().enumerate().all(|(number, one)| is_evicted(one) == (number < 902)));
        drop((slow, idle, crowd));
        assert!(
            all.stages()
                .iter()
                .all(|groups| groups.count + groups.by_size.len() + groups.by_party.len() == 0)
        );
    }

    #[test]
    fn the_tenant_with_most_makes_way_even_if_all_of_its_connections_are_busy() {
        let all = Connections::new(100);
        let idle = of(&all, "quiet", 999).unwrap().0;
        let loud: Vec<_> = (0..99).flat_map(|_| of(&all, "loud", 999)).collect();
        let (new, _busy) = of(&all, "quiet", 999).unwrap();
        assert!(is_evicted(&loud[98].0) && !is_evicted(&idle) && !is_evicted(&new));
    }

    #[test]
    fn at_its_limit_a_tenant_loses_an_idle_connection_or_is_refused() {
        let all = Connections::new(100);
        let _busy = of(&all, "a", 2).unwrap();
        let idle = of(&all, "a", 2).unwrap().0;
        let third = of(&all, "a", 2);
        assert!(third.is_some() && of(&all, "a", 2).is_none());
        assert!(is_evicted(&idle));
    }
}
