//! One worker's talk with the server: heartbeats out, orders in, reports out.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sandfleet_events::agent::{
    DEFAULT_HEARTBEAT_INTERVAL, EarlierStarts, Heartbeat, Order, Orders, Origin, Report, Reports, Roster,
    Target, Tenancy,
};
use sandfleet_events::{
    Epoch, Fields, GroupId, InstanceId, Labels, PoolId, RequestId, Resources, SandboxSpec, Uid, WorkerId,
};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::drain::{self, DRAINING_LABEL, Drain, DrainRequest, SERVER_PATIENCE};
use crate::driver::{Blank, Driver, Survivors, Tag};
use crate::ledger::Ledger;
use crate::link::{Incoming, Link};
use crate::outputs::Outputs;
use crate::start::Start;
use crate::tend::{News, Newswire, tend};
use crate::warm::Warm;

/// With the longest ids and messages, this many still fit one message.
const REPORTS_PER_MESSAGE: usize = 256;
/// Four times the most slots that a worker has by default, so that it holds every start whose report may be lost.
const MAX_EARLIER_STARTS: usize = 4096;
const PACE_MILLIS: std::ops::RangeInclusive<u64> = 10..=3_600_000;
const NOTICE_PAUSE: Duration = Duration::from_mins(1);
/// A change in the warm sandboxes brings the next heartbeat forward to this.
const WARM_NEWS_DELAY: Duration = Duration::from_millis(200);

pub struct Profile {
    pub worker: WorkerId,
    pub pool: PoolId,
    pub group: Option<GroupId>,
    pub labels: Labels,
    pub capacity: Resources,
    /// From 0 to 1. It spreads the heartbeats of one agent's workers over the interval.
    pub phase: f64,
}

pub struct Node<D: Driver, L> {
    profile: Profile,
    link: L,
    instance: InstanceId,
    driver: Arc<D>,
    ledger: Ledger,
    warm: Warm<D>,
    slots_on_disk: watch::Receiver<u32>,
    /// They ride each heartbeat until an order shows that the server has heard one. Sent as reports, they
    /// could be overtaken by the new epoch.
    earlier_exits: Vec<Report>,
    /// Likewise.
    earlier_starts: Option<EarlierStarts>,
    pub(crate) outputs: Arc<Outputs>,
    wire: Newswire,
    news: mpsc::UnboundedReceiver<(Uid, News)>,
    interval: Duration,
    next_beat: Instant,
    next_notice: Instant,
    drain: Option<Drain>,
}

impl<D: Driver, L: Link> Node<D, L> {
    pub fn new(profile: Profile, link: L, driver: Arc<D>) -> Self {
        let (wire, news) = mpsc::unbounded_channel();
        Self {
            ledger: Ledger::new(link.epoch(), profile.capacity.slots),
            warm: Warm::new(Arc::clone(&driver), profile.capacity),
            slots_on_disk: driver.slots_on_disk(),
            instance: link.instance(),
            earlier_exits: Vec::new(),
            earlier_starts: None,
            outputs: Arc::default(),
            interval: DEFAULT_HEARTBEAT_INTERVAL,
            next_beat: Instant::now(),
            next_notice: Instant::now(),
            drain: None,
            profile,
            link,
            driver,
            wire,
            news,
        }
    }

    pub async fn run(
        mut self,
        survivors: Survivors<D::Sandbox>,
        mut drain: DrainRequest,
    ) -> anyhow::Result<()> {
        self.adopt(survivors);
        self.beat().await?;
        self.next_beat -= self.interval.mul_f64(self.profile.phase);

        let mut heard = Vec::new();
        loop {
            tokio::select! {
                // Only orders have no bound, so they come last, and a flood of them holds up nothing else.
                biased;
                () = sleep_until(self.next_beat) => self.beat().await?,
                limit = drain::requested(&mut drain), if self.drain.is_none() => self.begin_drain(limit),
                Some(()) = OptionFuture::from(self.drain.as_ref().map(Drain::next_change)) => {}
                _ = self.news.recv_many(&mut heard, REPORTS_PER_MESSAGE) => heard.drain(..).for_each(|(uid, news)| self.hear(uid, news)),
                () = self.warm.changed() => {}
                Ok(()) = self.slots_on_disk.changed() => self.next_beat = Instant::now(),
                incoming = self.link.receive() => match incoming? {
                    Incoming::Orders(orders) => self.read_orders(orders).await?,
                    Incoming::ConnectionChanged => self.next_beat = Instant::now(),
                },
            }
            self.send_reports(None).await?;
            self.restock();
            if self.has_drained() {
                self.beat().await?;
                // If they are lost, the next agent's epoch or this one's silence tells the server.
                let _ = tokio::time::timeout(SERVER_PATIENCE, self.link.flush()).await;
                tracing::info!("the worker is empty, so the agent stops");
                return Ok(());
            }
        }
    }

    /// A draining agent has no slots, so it keeps none warm.
    fn restock(&mut self) {
        self.warm.restock(|| self.profile.capacity - self.ledger.load());
        if std::mem::take(&mut self.warm.has_news) {
            self.next_beat = self.next_beat.min(Instant::now() + WARM_NEWS_DELAY);
        }
    }

    fn begin_drain(&mut self, limit: Duration) {
        let Profile { labels, capacity, .. } = &mut self.profile;
        capacity.slots = 0;
        // A worker that has the most labels drains without this one.
        if let Ok(marked) = Labels::new(labels.iter().chain([(DRAINING_LABEL, "true")])) {
            *labels = marked;
        }
        (self.drain, self.next_beat) = (Some(Drain::begin(limit)), Instant::now());
        tracing::info!(sandboxes = self.ledger.count(), "draining, for at most {limit:?}");
    }

    fn has_drained(&mut self) -> bool {
        let Some(drain) = &self.drain else { return false };
        if drain.is_out_of_time() {
            self.ledger.evict();
        }
        self.ledger.count() == 0 && self.warm.held() == 0 && !drain.expects_starts()
    }

    fn adopt(&mut self, survivors: Survivors<D::Sandbox>) {
        let is_restart = survivors.living.is_empty();
        let latest = survivors.attempted.iter().rev().take(MAX_EARLIER_STARTS).copied();
        self.earlier_starts = survivors
            .attempted_since
            .filter(|&since| is_restart && since < self.ledger.epoch)
            .map(|since| EarlierStarts::new(since, latest.collect()));
        self.ledger.attempted.extend(survivors.attempted);
        survivors.exits.iter().for_each(|exit| self.ledger.remember(exit.clone()));
        for (tag, lease, exit) in survivors.ended {
            // The new epoch tells of those that were killed along with the agent.
            if !(is_restart && exit.is_as_in_a_shutdown()) {
                let uid = tag.uid;
                self.ledger.hold(tag, lease);
                self.hear(uid, News::Exited(Box::new(exit)));
            }
        }
        if is_restart {
            let exits = self.ledger.reports.drain(..).chain(survivors.exits.into_iter().rev());
            self.earlier_exits = exits.take(REPORTS_PER_MESSAGE).collect();
        }
        for (tag, lease, sandbox) in survivors.living {
            let (driver, uid, wishes) = (Arc::clone(&self.driver), tag.uid, self.ledger.hold(tag, lease));
            tokio::spawn(tend(driver, uid, sandbox, lease, wishes, self.wire.clone()));
        }
        // The last run may have died after taking an epoch, and before stopping the earlier sandboxes.
        self.ledger.enter(self.ledger.epoch);
    }

    fn hear(&mut self, uid: Uid, mut news: News) {
        if let (News::Exited(exit), true) = (&mut news, D::HAS_GUEST) {
            self.outputs.keep(uid, std::mem::take(&mut exit.output));
        }
        if matches!(news, News::Holds(_)) && self.ledger.is_starting(uid) {
            self.warm.note_start();
        }
        let has_exit_code = matches!(&news, News::Exited(exit) if exit.exit_code.is_some());
        self.ledger.hear(uid, news);
        if let Some(exit) = self.ledger.reports.last().filter(|report| has_exit_code && report.uid == uid) {
            self.driver.note_exit(exit);
        }
    }

    async fn read_orders(&mut self, message: Orders) -> anyhow::Result<()> {
        let (log, sent_at) = (message.log, message.sent_at.unwrap_or_else(|| self.driver.wall_clock()));
        if message.instance != self.instance || !self.ledger.follows(log, message.elected_at, sent_at) {
            return Ok(());
        }
        self.ledger.clock.set(&message, self.driver.uptime(), || sent_at);
        self.ledger.merged_logs = message.merged_logs;
        for order in message.orders {
            match order {
                Order::Start { target, spec, request_id, tenancy, .. } => {
                    self.start(&target, spec, request_id, tenancy, log)
                }
                Order::Renew(target) | Order::Resume(target) => self.ledger.renew(&target),
                Order::Pause(target) => self.ledger.pause(&target),
                Order::Stop(target) => self.ledger.stop(&target),
                Order::Epoch { epoch, .. } => {
                    self.earlier_exits.clear();
                    self.earlier_starts = None;
                    self.enter(epoch);
                }
                Order::Roster { nonce, expected, recall, .. } => {
                    let mut roster = self.ledger.roster(nonce, &expected);
                    roster.recollection = recall.map(|uids| self.ledger.recall(&uids));
                    self.send_reports(Some(roster)).await?;
                }
                Order::Revoked { proofs, .. } => self.ledger.revocations.add(&proofs),
                Order::Warm { version, shares, .. } => self.warm.follow_order(version, shares),
                Order::Pace { interval_millis, .. } if PACE_MILLIS.contains(&interval_millis) => {
                    self.drain.iter_mut().for_each(|drain| drain.is_heard = true);
                    self.interval = Duration::from_millis(interval_millis);
                    self.next_beat =
                        self.next_beat.min(Instant::now() + self.interval.mul_f64(1.0 - self.profile.phase));
                }
                Order::Notice { message, .. } if self.next_notice <= Instant::now() => {
                    self.next_notice = Instant::now() + NOTICE_PAUSE;
                    tracing::warn!(worker = %self.profile.worker, says = ?message, "the server objects");
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        target: &Target,
        spec: Arc<SandboxSpec>,
        request_id: Option<RequestId>,
        tenancy: Option<Tenancy>,
        log: Uid,
    ) {
        self.enter(target.epoch);
        if target.epoch == self.ledger.epoch {
            self.earlier_starts = None;
        }
        if !self.ledger.should_start(target) {
            return;
        }
        let tag = Tag {
            id: target.id.clone(),
            uid: target.uid,
            epoch: self.ledger.epoch,
            log,
            origin: tenancy.map(|tenancy| Origin::new(tenancy, Arc::clone(&spec))),
            size: spec.size(),
            memory_max_mib: spec.memory_max_mib,
            on_deadline: spec.on_deadline,
        };
        let lease = self.ledger.clock.lease(target, tag.on_deadline, false);
        let wishes = self.ledger.hold(tag.clone(), lease);
        let warm = self.warm.take(&Blank::of(&tag, &spec));
        let start = Start { driver: Arc::clone(&self.driver), tag, request_id, wire: self.wire.clone() };
        tokio::spawn(start.run(spec, warm, wishes));
    }

    fn enter(&mut self, epoch: Epoch) {
        if epoch <= self.ledger.epoch {
            return;
        }
        // If the disk refuses, the server repeats the order after the next restart.
        if let Err(error) = self.link.keep_epoch(epoch) {
            tracing::warn!("{error:#}");
        }
        tracing::info!(worker = %self.profile.worker, %epoch, "took a new epoch, and stops the earlier sandboxes");
        self.ledger.enter(epoch);
        self.warm.start_afresh();
        self.next_beat = Instant::now();
    }

    async fn beat(&mut self) -> anyhow::Result<()> {
        self.next_beat = Instant::now() + self.interval;
        let Profile { worker, pool, group, labels, capacity, .. } = &self.profile;
        let mut capacity = *capacity;
        capacity.slots = capacity.slots.min(*self.slots_on_disk.borrow_and_update());
        let heartbeat: Heartbeat = Fields::<Heartbeat> {
            worker: worker.clone(),
            pool: pool.clone(),
            instance: self.instance.clone(),
            epoch: self.ledger.epoch,
            capacity: capacity - self.ledger.foreign_load(),
            labels: labels.clone(),
            group: group.clone(),
            sandboxes: self.ledger.count(),
            roster_digest: Some(self.ledger.digest()),
            interval_millis: match self.drain {
                // Only a wrong pace draws an answer.
                Some(Drain { is_heard: false, .. }) => Some(0),
                _ => self.interval.as_millis().try_into().ok(),
            },
            earlier_exits: self.earlier_exits.clone(),
            earlier_starts: self.earlier_starts.clone(),
            warm: Some(self.warm.stock()),
            clock: Some(self.driver.wall_clock()),
            last_revocation: Some(self.ledger.revocations.last()),
        }
        .into();
        self.link.send_heartbeat(heartbeat).await
    }

    /// The roster goes last, so that the server has read every exit before it looks for what is missing.
    async fn send_reports(&mut self, roster: Option<Roster>) -> anyhow::Result<()> {
        let unsent = std::mem::take(&mut self.ledger.reports);
        let batches = unsent.chunks(REPORTS_PER_MESSAGE).map(|batch| (batch.to_vec(), None));
        for (reports, roster) in batches.chain(roster.map(|roster| (Vec::new(), Some(roster)))) {
            let mut message = Reports::new(self.instance.clone(), self.ledger.epoch, reports);
            message.roster = roster;
            self.link.send_reports(message).await?;
        }
        Ok(())
    }
}
