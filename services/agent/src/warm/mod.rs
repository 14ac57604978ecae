//! The warm sandboxes of one worker: guests that have booted, and wait for a claim.

mod pool;

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sandfleet_events::{Fields, Resources, WarmShare, WarmStock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, info_span};

use crate::driver::Driver;
use crate::metrics::METRICS;
use crate::runtime::{BootSpec, Prepared, Purpose};
use pool::{Fetch, Pool};

/// A refill waits until no claim has started for this long, so that it slows no start and no first command.
const QUIET_TIME: Duration = Duration::from_millis(100);
/// Under a steady stream of claims a refill waits no longer than this, or than `QUIET_TIME` once half have gone.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// One guest is booted at a time for each this many CPUs that the worker offers, up to the most.
const CPU_MILLIS_PER_BOOT: u32 = 8000;
const MOST_BOOTS: u32 = 4;

pub(crate) struct Warm<D: Driver> {
    driver: Arc<D>,
    version: u64,
    /// A pool for each share of the latest order.
    pools: Vec<Pool>,
    last_pool_id: u64,
    jobs: JoinSet<Done>,
    most_boots: u32,
    booting: u32,
    leaving: u32,
    /// Each start of a claim that is under way holds a clone.
    starts: Arc<()>,
    quiet_at: Instant,
    wake_at: Option<Instant>,
    next_check: Instant,
    /// Whether the server should hear of the stock before the next heartbeat is due.
    pub has_changed: bool,
}

/// What the start of a claim gets.
pub(crate) struct Taken {
    /// A warm sandbox, if one suits the claim.
    pub prepared: Option<Box<dyn Prepared>>,
    /// Refills wait until this is dropped.
    pub start_token: Arc<()>,
}

enum Done {
    Fetched(u64, anyhow::Result<()>),
    Booted(u64, anyhow::Result<Box<dyn Prepared>>),
    Discarded(u32),
}

async fn boot<D: Driver>(driver: &D, spec: &BootSpec) -> anyhow::Result<Box<dyn Prepared>> {
    let mut prepared = driver.runtime_for(spec)?.start(*spec, Purpose::Claim).await?;
    prepared.warm_up().await;
    if !prepared.is_alive() {
        prepared.discard().await;
        anyhow::bail!("its guest ended as it booted: try a larger memory_mib");
    }
    Ok(prepared)
}

impl<D: Driver> Warm<D> {
    pub fn new(driver: Arc<D>, capacity: Resources) -> Self {
        Self {
            driver,
            version: 0,
            pools: Vec::new(),
            last_pool_id: 0,
            jobs: JoinSet::new(),
            most_boots: (capacity.cpu_millis / CPU_MILLIS_PER_BOOT).clamp(1, MOST_BOOTS),
            booting: 0,
            leaving: 0,
            starts: Arc::default(),
            quiet_at: Instant::now(),
            wake_at: None,
            next_check: Instant::now(),
            has_changed: false,
        }
    }

    pub fn held(&self) -> u32 {
        self.pools.iter().map(Pool::stock).sum::<u32>() + self.booting + self.leaving
    }

    pub fn stock(&self) -> WarmStock {
        let trouble = self.pools.iter().find_map(|pool| Some(pool.last_failure.as_ref()?.message.clone()));
        let ready = self.pools.iter().map(Pool::stock).collect();
        Fields::<WarmStock> { version: self.version, held: self.held(), ready, trouble }.into()
    }

    pub fn follow_order(&mut self, version: u64, shares: Vec<WarmShare>) {
        if version < self.version {
            return;
        }
        self.has_changed |= std::mem::replace(&mut self.version, version) != version;
        let mut before = std::mem::take(&mut self.pools);
        for share in shares {
            let pool = match before.iter().position(|pool| pool.share.is_like(&share)) {
                Some(position) => Pool { share, ..before.swap_remove(position) },
                None => self.new_pool(share),
            };
            self.pools.push(pool);
        }
        before.into_iter().for_each(|pool| self.clear(pool));
    }

    /// Nothing that was booted before is given out after.
    pub fn discard_all(&mut self) {
        for pool in std::mem::take(&mut self.pools) {
            let fresh = self.new_pool(pool.share.clone());
            self.pools.push(fresh);
            self.clear(pool);
        }
    }

    fn new_pool(&mut self, share: WarmShare) -> Pool {
        self.last_pool_id += 1;
        Pool::new(self.last_pool_id, share)
    }

    fn clear(&mut self, pool: Pool) {
        if let Fetch::UnderWay(job) = pool.image {
            job.abort();
        }
        self.discard(pool.ready.into());
    }

    fn discard(&mut self, unwanted: Vec<Box<dyn Prepared>>) {
        let count = unwanted.len() as u32;
        if count > 0 {
            self.leaving += count;
            METRICS.warm.sub(count.into());
            self.jobs.spawn(async move {
                for prepared in unwanted {
                    prepared.discard().await;
                }
                Done::Discarded(count)
            });
        }
    }

    pub fn take(&mut self, wanted: &BootSpec) -> Taken {
        let mut fitting = self.pools.iter_mut().filter(|pool| pool.boot_spec().fits(wanted));
        let found = fitting.find_map(|pool| pool.take_living(wanted));
        METRICS.warm.sub(found.is_some().into());
        Taken { prepared: found, start_token: Arc::clone(&self.starts) }
    }

    /// For a sandbox that brings a guest of its own.
    pub fn take_none(&self) -> Taken {
        Taken { prepared: None, start_token: Arc::clone(&self.starts) }
    }

    /// Call this after anything has happened. `room` gives what the worker's sandboxes leave free.
    pub fn restock(&mut self, room: impl FnOnce() -> Resources) {
        self.wake_at = None;
        if self.pools.is_empty() {
            return;
        }
        let (now, mut room, mut unwanted) = (Instant::now(), room(), Vec::new());
        if self.next_check <= now {
            self.next_check = now + CHECK_INTERVAL;
            unwanted.extend(self.pools.iter_mut().flat_map(Pool::take_dead));
        }
        self.wake_at = Some(self.next_check);
        let mut short = Vec::new();
        for (position, pool) in self.pools.iter_mut().enumerate() {
            let allowed = pool.share.count.min(room.count_of(pool.share.size));
            room = room - pool.share.size.times(allowed);
            unwanted.extend(pool.ready.drain(pool.ready.len().min(allowed as usize)..));
            if pool.stock() >= allowed {
                pool.short_since = None;
                pool.last_failure = None;
            } else {
                short.push((pool.stock(), position, allowed));
            }
        }
        self.discard(unwanted);
        short.sort_unstable();
        for (_, position, allowed) in short {
            self.refill(position, allowed, now);
        }
    }

    fn refill(&mut self, position: usize, allowed: u32, now: Instant) {
        let pool = &mut self.pools[position];
        let longest_wait = if pool.stock() * 2 > allowed { LONGEST_WAIT } else { QUIET_TIME };
        let mut due = *pool.short_since.get_or_insert(now) + longest_wait;
        if Arc::strong_count(&self.starts) == 1 {
            due = due.min(self.quiet_at);
        }
        due = pool.last_failure.as_ref().map_or(due, |failure| due.max(failure.retry_at));
        if now < due {
            return self.wake_at = self.wake_at.min(Some(due));
        }
        let (id, spec) = (pool.id, pool.boot_spec());
        if matches!(pool.image, Fetch::Due) {
            let driver = Arc::clone(&self.driver);
            let fetching = async move { Done::Fetched(id, driver.fetch(&spec).await) };
            let span = info_span!("fetch_warm_image", template = %pool.share.template);
            pool.image = Fetch::UnderWay(self.jobs.spawn(fetching.instrument(span)));
        }
        while matches!(pool.image, Fetch::Done)
            && self.booting < self.most_boots
            && pool.stock() + pool.booting < allowed
        {
            self.booting += 1;
            pool.booting += 1;
            let driver = Arc::clone(&self.driver);
            let span = info_span!("boot_warm_sandbox", template = %pool.share.template);
            self.jobs.spawn(async move { Done::Booted(id, boot(&*driver, &spec).await) }.instrument(span));
        }
    }

    /// A claim has started, and its first command is likely on its way.
    pub fn note_start(&mut self) {
        self.quiet_at = Instant::now() + QUIET_TIME;
    }

    /// Returns when [`Self::restock`] has something to do. Safe to cancel.
    pub async fn changed(&mut self) {
        tokio::select! {
            biased;
            // Only a fetch is ever aborted.
            Some(joined) = self.jobs.join_next() => joined.into_iter().for_each(|done| self.finish(done)),
            Some(()) = OptionFuture::from(self.wake_at.map(sleep_until)) => {}
            else => std::future::pending().await,
        }
    }

    fn finish(&mut self, done: Done) {
        self.has_changed = true;
        match done {
            Done::Discarded(count) => self.leaving -= count,
            Done::Fetched(id, outcome) => {
                if let Some(pool) = self.pools.iter_mut().find(|pool| pool.id == id) {
                    pool.image = if outcome.is_ok() { Fetch::Done } else { Fetch::Due };
                    outcome.unwrap_or_else(|error| pool.fail(format!("{error:#}")));
                }
            }
            Done::Booted(id, outcome) => {
                self.booting -= 1;
                METRICS.warm.add(outcome.is_ok().into());
                let Some(pool) = self.pools.iter_mut().find(|pool| pool.id == id) else {
                    return self.discard(outcome.into_iter().collect());
                };
                pool.booting -= 1;
                match outcome {
                    Ok(prepared) => {
                        pool.ready.push_back(prepared);
                        pool.last_failure = None;
                    }
                    Err(error) => pool.fail(format!("{error:#}")),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Digest, Pin, TemplateKey};

    use super::*;
    use crate::driver::simulated::Simulated;

    const SIZE: Resources = Resources::new(1, 1, 1);

    fn shares(count: u32) -> Vec<WarmShare> {
        let template = TemplateKey { name: "t".parse().unwrap(), tenant: None };
        let pin = Fields::<Pin> {
            image: Digest::default(),
            is_on_host: false,
            driver: None,
            disk_mib: 1,
            has_command: false,
        }
        .into();
        vec![Fields::<WarmShare> { template, pin, size: SIZE, cpu_max_millis: None, count }.into()]
    }

    /// How many `warm` holds once its jobs are done, with room for this many.
    async fn settled(warm: &mut Warm<Simulated>, room: u32) -> u32 {
        loop {
            warm.restock(|| SIZE.times(room));
            if warm.jobs.is_empty() {
                return warm.held();
            }
            warm.changed().await;
        }
    }

    #[tokio::test]
    async fn it_keeps_what_the_latest_order_says_as_far_as_there_is_room() {
        let mut warm = Warm::new(Arc::new(Simulated), SIZE);
        warm.follow_order(2, shares(3));
        warm.follow_order(1, shares(9));
        assert_eq!([settled(&mut warm, 9).await, settled(&mut warm, 1).await], [3, 1]);

        warm.restock(|| SIZE.times(9));
        warm.follow_order(3, Vec::new());
        assert_eq!(warm.stock().held, 2, "one is being removed, and one still boots");
        assert_eq!(settled(&mut warm, 9).await, 0);
    }
}
