//! The warm sandboxes of one worker: guests that have booted, and wait for a claim.

mod shelf;

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sandfleet_events::{Fields, Resources, WarmShare, WarmStock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::driver::{Blank, Driver, Prepared};
use crate::metrics::METRICS;
use shelf::{Fetch, Shelf};

/// A refill waits until no claim has started for this long, so that it slows no start and no first command.
const QUIET: Duration = Duration::from_millis(100);
/// Under a steady stream of claims it waits no longer than this, or than `QUIET` once half have gone.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// One is booted at a time for each this many CPUs that the worker offers, up to the most.
const CPU_MILLIS_PER_BOOT: u32 = 8000;
const MOST_BOOTS: u32 = 4;

pub(crate) struct Warm<D: Driver> {
    driver: Arc<D>,
    version: u64,
    /// One for each share of the latest order.
    shelves: Vec<Shelf<D::Prepared>>,
    shelves_ever: u64,
    jobs: JoinSet<Done<D::Prepared>>,
    most_boots: u32,
    booting: u32,
    leaving: u32,
    /// Each start of a claim that is under way holds a clone.
    starts: Arc<()>,
    quiet_at: Instant,
    wake_at: Option<Instant>,
    next_check: Instant,
    /// The server should hear of it before the next heartbeat is due.
    pub has_news: bool,
}

enum Done<P> {
    Fetched(u64, anyhow::Result<()>),
    Booted(u64, anyhow::Result<P>),
    Discarded(u32),
}

async fn boot<D: Driver>(driver: &D, blank: &Blank) -> anyhow::Result<D::Prepared> {
    let mut prepared = driver.prepare(blank).await?;
    driver.warm_up(&mut prepared).await;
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
            shelves: Vec::new(),
            shelves_ever: 0,
            jobs: JoinSet::new(),
            most_boots: (capacity.cpu_millis / CPU_MILLIS_PER_BOOT).clamp(1, MOST_BOOTS),
            booting: 0,
            leaving: 0,
            starts: Arc::default(),
            quiet_at: Instant::now(),
            wake_at: None,
            next_check: Instant::now(),
            has_news: false,
        }
    }

    pub fn held(&self) -> u32 {
        self.shelves.iter().map(Shelf::stock).sum::<u32>() + self.booting + self.leaving
    }

    pub fn stock(&self) -> WarmStock {
        let trouble = self.shelves.iter().find_map(|shelf| shelf.trouble.clone()).map(|(why, _)| why);
        let ready = self.shelves.iter().map(Shelf::stock).collect();
        Fields::<WarmStock> { version: self.version, held: self.held(), ready, trouble }.into()
    }

    pub fn follow_order(&mut self, version: u64, shares: Vec<WarmShare>) {
        if version < self.version {
            return;
        }
        self.has_news |= std::mem::replace(&mut self.version, version) != version;
        let mut before = std::mem::take(&mut self.shelves);
        for share in shares {
            let shelf = match before.iter().position(|shelf| shelf.share.is_like(&share)) {
                Some(position) => Shelf { share, ..before.swap_remove(position) },
                None => self.new_shelf(share),
            };
            self.shelves.push(shelf);
        }
        before.into_iter().for_each(|shelf| self.clear(shelf));
    }

    /// Nothing that was booted before is given out after.
    pub fn start_afresh(&mut self) {
        for shelf in std::mem::take(&mut self.shelves) {
            let fresh = self.new_shelf(shelf.share.clone());
            self.shelves.push(fresh);
            self.clear(shelf);
        }
    }

    fn new_shelf(&mut self, share: WarmShare) -> Shelf<D::Prepared> {
        self.shelves_ever += 1;
        Shelf::new(self.shelves_ever, share)
    }

    fn clear(&mut self, shelf: Shelf<D::Prepared>) {
        if let Fetch::UnderWay(job) = shelf.image {
            job.abort();
        }
        self.discard(shelf.ready.into());
    }

    fn discard(&mut self, unwanted: Vec<D::Prepared>) {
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

    /// For a claim: a warm sandbox if one suits it, and a token that holds refills back until it is dropped.
    pub fn take(&mut self, wanted: &Blank) -> (Option<D::Prepared>, Arc<()>) {
        let found =
            self.shelves.iter_mut().filter(|shelf| shelf.blank().fits(wanted)).find_map(Shelf::take_living);
        METRICS.warm.sub(found.is_some().into());
        (found, Arc::clone(&self.starts))
    }

    /// Call it after anything has happened. `room` gives what the worker's sandboxes leave free.
    pub fn restock(&mut self, room: impl FnOnce() -> Resources) {
        self.wake_at = None;
        if self.shelves.is_empty() {
            return;
        }
        let (now, mut room, mut unwanted) = (Instant::now(), room(), Vec::new());
        if self.next_check <= now {
            self.next_check = now + CHECK_PERIOD;
            unwanted.extend(self.shelves.iter_mut().flat_map(Shelf::take_dead));
        }
        self.wake_at = Some(self.next_check);
        let mut short = Vec::new();
        for (position, shelf) in self.shelves.iter_mut().enumerate() {
            let allowed = shelf.share.count.min(room.count_of(shelf.share.size));
            room = room - shelf.share.size.times(allowed);
            unwanted.extend(shelf.ready.drain(shelf.ready.len().min(allowed as usize)..));
            if shelf.stock() >= allowed {
                (shelf.short_since, shelf.trouble) = (None, None);
            } else {
                short.push((shelf.stock(), position, allowed));
            }
        }
        self.discard(unwanted);
        short.sort_unstable();
        for (_, position, allowed) in short {
            self.refill(position, allowed, now);
        }
    }

    fn refill(&mut self, position: usize, allowed: u32, now: Instant) {
        let shelf = &mut self.shelves[position];
        let patience = if shelf.stock() * 2 > allowed { LONGEST_WAIT } else { QUIET };
        let mut due = *shelf.short_since.get_or_insert(now) + patience;
        if Arc::strong_count(&self.starts) == 1 {
            due = due.min(self.quiet_at);
        }
        due = shelf.trouble.as_ref().map_or(due, |&(_, retry_at)| due.max(retry_at));
        if now < due {
            return self.wake_at = self.wake_at.min(Some(due));
        }
        let (id, blank) = (shelf.id, shelf.blank());
        if matches!(shelf.image, Fetch::Due) {
            let driver = Arc::clone(&self.driver);
            let fetching = async move { Done::Fetched(id, driver.fetch(&blank).await) };
            shelf.image = Fetch::UnderWay(self.jobs.spawn(fetching));
        }
        while matches!(shelf.image, Fetch::Done)
            && self.booting < self.most_boots
            && shelf.stock() + shelf.booting < allowed
        {
            (self.booting, shelf.booting) = (self.booting + 1, shelf.booting + 1);
            let driver = Arc::clone(&self.driver);
            self.jobs.spawn(async move { Done::Booted(id, boot(&*driver, &blank).await) });
        }
    }

    /// A claim has started, and its first command is likely on its way.
    pub fn note_start(&mut self) {
        self.quiet_at = Instant::now() + QUIET;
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

    fn finish(&mut self, done: Done<D::Prepared>) {
        self.has_news = true;
        match done {
            Done::Discarded(count) => self.leaving -= count,
            Done::Fetched(id, outcome) => {
                if let Some(shelf) = self.shelves.iter_mut().find(|shelf| shelf.id == id) {
                    shelf.image = if outcome.is_ok() { Fetch::Done } else { Fetch::Due };
                    outcome.unwrap_or_else(|error| shelf.fail(format!("{error:#}")));
                }
            }
            Done::Booted(id, outcome) => {
                self.booting -= 1;
                METRICS.warm.add(outcome.is_ok().into());
                let Some(shelf) = self.shelves.iter_mut().find(|shelf| shelf.id == id) else {
                    return self.discard(outcome.into_iter().collect());
                };
                shelf.booting -= 1;
                match outcome {
                    Ok(prepared) => {
                        shelf.ready.push_back(prepared);
                        shelf.trouble = None;
                    }
                    Err(error) => shelf.fail(format!("{error:#}")),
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
        let pin =
            Fields::<Pin> { image: Digest::default(), is_on_host: false, driver: None, disk_mib: 1 }.into();
        vec![Fields::<WarmShare> { template, pin, size: SIZE, count }.into()]
    }

    /// How many it holds once its jobs are done, with room for this many.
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
