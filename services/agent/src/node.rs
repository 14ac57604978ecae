//! One worker's talk with the server: heartbeats out, orders in, reports out.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sandfleet_events::agent::EgressOrder;
use sandfleet_events::agent::{
    DEFAULT_HEARTBEAT_INTERVAL, EarlierStarts, Heartbeat, Order, Orders, Origin, Report, Reports,
    RestoreOrder, Roster, Target, Tenancy,
};
use sandfleet_events::{
    Epoch, Fields, GroupId, InstanceId, Labels, LogId, Platform, PoolId, RequestId, Resources, SandboxSpec,
    WorkerId,
};
use sandfleet_telemetry::continue_trace;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{Span, info_span};

use crate::drain::{self, Drain, DrainOrder, DrainRequest, SERVER_TIMEOUT};
use crate::driver::{Driver, Survivors};
use crate::ledger::{Hold, Ledger};
use crate::link::{Incoming, Link};
use crate::prefetch::Prefetches;
use crate::runtime::{Adopted, Allocation, BootSpec, Ended};
use crate::start::Start;
use crate::status::{Attempt, StatusUpdate};
use crate::supervisor::Supervisor;
use crate::warm::Warm;

/// With the longest ids and messages, this many still fit one message.
const REPORTS_PER_MESSAGE: usize = 256;
/// Four times the most slots that a worker has by default, so that it holds every start whose report may be lost.
const MAX_EARLIER_STARTS: usize = 4096;
const PACE_MILLIS: std::ops::RangeInclusive<u64> = 10..=3_600_000;
const NOTICE_INTERVAL: Duration = Duration::from_mins(1);
/// A change in the warm sandboxes brings the next heartbeat forward to this.
const WARM_HEARTBEAT_DELAY: Duration = Duration::from_millis(200);

pub struct Profile {
    pub worker: WorkerId,
    pub pool: PoolId,
    pub group: Option<GroupId>,
    pub labels: Labels,
    pub capacity: Resources,
    /// From 0 to 1. The phase spreads the heartbeats of one agent's workers over the interval.
    pub phase: f64,
}

pub struct Node<D: Driver, L> {
    profile: Profile,
    link: L,
    instance: InstanceId,
    driver: Arc<D>,
    ledger: Ledger,
    warm: Warm<D>,
    prefetches: Prefetches,
    platforms: Option<Arc<[Platform]>>,
    slots_on_disk: watch::Receiver<u32>,
    /// These ride each heartbeat until an order shows that the server has heard one. Sent apart from the new epoch,
    /// they could be overtaken by it. That is also why the epoch is not published on `epochs.<worker>`.
    earlier_exits: Vec<Report>,
    /// Likewise.
    earlier_starts: Option<EarlierStarts>,
    supervisor: Arc<Supervisor<D>>,
    updates: mpsc::UnboundedReceiver<(Attempt, StatusUpdate)>,
    interval: Duration,
    next_beat: Instant,
    next_notice: Instant,
    drain: Option<Drain>,
}

/// A `start` or a `restore`.
struct Launch {
    target: Target,
    spec: Arc<SandboxSpec>,
    request_id: Option<RequestId>,
    tenancy: Option<Tenancy>,
    restore: Option<Arc<RestoreOrder>>,
    egress: Option<Arc<EgressOrder>>,
}

fn span_of(order: &Order, worker: &WorkerId, link: &impl Link) -> Span {
    let (kind, target) = match order {
        Order::Start { target, .. } => ("start", Some(target)),
        Order::Renew(target) => ("renew", Some(target)),
        Order::Pause(target) => ("pause", Some(target)),
        Order::Resume(target) => ("resume", Some(target)),
        Order::Stop(target) => ("stop", Some(target)),
        Order::Save { target, .. } => ("save", Some(target)),
        Order::Restore { target, .. } => ("restore", Some(target)),
        Order::Egress { .. } => ("egress", None),
        Order::Prefetch { .. } => ("prefetch", None),
        Order::Epoch { .. } => ("epoch", None),
        Order::Roster { .. } => ("roster", None),
        Order::Revoked { .. } => ("revoked", None),
        Order::Warm { .. } => ("warm", None),
        Order::Pace { .. } => ("pace", None),
        Order::Notice { .. } => ("notice", None),
        _ => ("unknown", None),
    };
    let span =
        info_span!("order", kind, %worker, uid = target.map(|target| tracing::field::display(target.uid)));
    continue_trace(span, || link.trace_of(target?.uid.into()))
}

impl<D: Driver, L: Link> Node<D, L> {
    pub fn new(profile: Profile, link: L, driver: Arc<D>) -> Self {
        let (sender, updates) = mpsc::unbounded_channel();
        let supervisor = Supervisor::new(Arc::clone(&driver), profile.worker.clone(), sender);
        Self {
            ledger: Ledger::new(link.epoch(), profile.capacity.slots),
            warm: Warm::new(Arc::clone(&driver), profile.capacity),
            prefetches: Prefetches::default(),
            platforms: driver.platforms(),
            slots_on_disk: driver.slots_on_disk(),
            instance: link.instance(),
            earlier_exits: Vec::new(),
            earlier_starts: None,
            supervisor: Arc::new(supervisor),
            interval: DEFAULT_HEARTBEAT_INTERVAL,
            next_beat: Instant::now(),
            next_notice: Instant::now(),
            drain: None,
            profile,
            link,
            driver,
            updates,
        }
    }

    pub(crate) fn supervisor(&self) -> &Arc<Supervisor<D>> {
        &self.supervisor
    }

    pub async fn run(mut self, survivors: Survivors, drain: DrainRequest) -> anyhow::Result<()> {
        self.adopt(survivors);
        self.serve(drain).await
    }

    pub(crate) async fn serve(mut self, mut drain: DrainRequest) -> anyhow::Result<()> {
        let order = *drain.borrow_and_update();
        order.into_iter().for_each(|order| self.begin_drain(order));
        self.beat().await?;
        self.next_beat -= self.interval.mul_f64(self.profile.phase);

        let mut received = Vec::new();
        loop {
            tokio::select! {
                // Only orders have no bound, so they come last, and a flood of them holds up nothing else.
                biased;
                () = sleep_until(self.next_beat) => self.beat().await?,
                order = drain::next_order(&mut drain) => self.begin_drain(order),
                Some(()) = OptionFuture::from(self.drain.as_ref().map(Drain::next_change)) => {}
                _ = self.updates.recv_many(&mut received, REPORTS_PER_MESSAGE) => received.drain(..).for_each(|(attempt, update)| self.apply(attempt, update)),
                () = self.warm.changed() => {}
                image = self.prefetches.next_ready() => {
                    let mut message = Reports::new(self.instance.clone(), self.ledger.epoch, Vec::new());
                    message.prefetched.push(image);
                    self.link.send_reports(message).await?;
                }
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
                let _ = tokio::time::timeout(SERVER_TIMEOUT, self.link.flush()).await;
                tracing::info!("the worker is empty, so the agent stops");
                return Ok(());
            }
        }
    }

    /// A draining agent has no slots, so it keeps none warm.
    fn restock(&mut self) {
        self.warm.restock(|| self.profile.capacity - self.ledger.load());
        if std::mem::take(&mut self.warm.has_changed) {
            self.next_beat = self.next_beat.min(Instant::now() + WARM_HEARTBEAT_DELAY);
        }
    }

    fn begin_drain(&mut self, order: DrainOrder) {
        let Profile { labels, capacity, .. } = &mut self.profile;
        capacity.slots = 0;
        *labels = drain::marked_as_draining(labels);
        let limit = self.drain.insert(Drain::begin(order)).left();
        self.next_beat = Instant::now();
        tracing::info!(sandboxes = self.ledger.count(), "draining, for at most {limit:.0?}");
    }

    fn has_drained(&mut self) -> bool {
        let Some(drain) = &self.drain else { return false };
        if drain.is_out_of_time() {
            self.ledger.evict();
        }
        self.ledger.count() == 0 && self.warm.held() == 0 && drain.may_stop()
    }

    pub(crate) fn adopt(&mut self, survivors: Survivors) {
        let is_restart = survivors.living.is_empty();
        let latest =
            survivors.attempted.iter().rev().take(MAX_EARLIER_STARTS).map(|attempt| attempt.uid.plain());
        self.earlier_starts = survivors
            .attempted_since
            .filter(|&since| is_restart && since < self.ledger.epoch)
            .map(|since| EarlierStarts::new(since, latest.collect()));
        // Nothing is synced, so after a reboot the disk may not show that a sandbox has been thawed.
        let is_same_boot = !is_restart || self.earlier_starts.is_some();
        survivors.attempted.into_iter().for_each(|attempt| self.ledger.note_earlier_attempt(attempt));
        survivors.exits.iter().for_each(|exit| self.ledger.note_earlier_exit(exit));
        for Ended { allocation, lease, mut exit } in survivors.ended {
            exit.never_ran &= is_same_boot;
            // The new epoch tells of those that were killed along with the agent.
            if exit.never_ran || !(is_restart && exit.is_as_in_a_shutdown()) {
                let attempt = Attempt::of(&allocation);
                self.supervisor.retire(attempt, &mut exit);
                self.ledger.hold(allocation, lease);
                self.apply(attempt, StatusUpdate::Exited(Box::new(exit)));
            }
        }
        if is_restart {
            let exits = self.ledger.reports.drain(..).chain(survivors.exits.into_iter().rev());
            self.earlier_exits = exits.take(REPORTS_PER_MESSAGE).collect();
        }
        for Adopted { allocation, lease, instance } in survivors.living {
            let Hold { desired, egress, .. } = self.ledger.hold(allocation.clone(), lease);
            let supervisor = Arc::clone(&self.supervisor);
            let sandbox = supervisor.admit(allocation, instance, lease);
            // A save needs the values, and would have to wake the guest for them once it is frozen.
            if D::HAS_GUEST && sandbox.may_have_env() && !lease.is_frozen() {
                let instance = Arc::clone(&sandbox.instance);
                tokio::spawn(async move { instance.env().await.map(drop) });
            }
            tokio::spawn(async move { supervisor.supervise(sandbox, lease, desired, egress).await });
        }
        // The last run may have died after taking an epoch, and before stopping the earlier sandboxes.
        self.ledger.enter(self.ledger.epoch);
    }

    fn apply(&mut self, attempt: Attempt, update: StatusUpdate) {
        if matches!(update, StatusUpdate::LeaseInForce(..)) && self.ledger.is_starting(attempt.uid) {
            self.warm.note_start();
        }
        // The next run would report any other end as a vanishing, which is true enough.
        let is_worth_keeping =
            matches!(&update, StatusUpdate::Exited(exit) if exit.exit_code.is_some() || exit.never_ran);
        let earlier_reports = self.ledger.reports.len();
        self.ledger.apply(attempt, update);
        if let Some(end) = self.ledger.reports.get(earlier_reports).filter(|_| is_worth_keeping) {
            self.driver.note_exit(end);
        }
    }

    async fn read_orders(&mut self, message: Orders) -> anyhow::Result<()> {
        let log = LogId::from(message.log);
        let sent_at = message.sent_at.unwrap_or_else(|| self.driver.wall_clock());
        if message.instance != self.instance || !self.ledger.follows(log, message.elected_at, sent_at) {
            return Ok(());
        }
        self.ledger.clock.set(&message, self.driver.uptime(), || sent_at);
        self.ledger.merged_logs = message.merged_logs.into_iter().map(LogId::from).collect();
        for order in message.orders {
            let span = span_of(&order, &self.profile.worker, &self.link);
            if let Some(roster) = span.in_scope(|| self.follow(order, log)) {
                self.send_reports(Some(roster)).await?;
            }
        }
        Ok(())
    }

    /// Gives the roster, if the order asks for one.
    fn follow(&mut self, order: Order, log: LogId) -> Option<Roster> {
        match order {
            Order::Start { target, spec, request_id, tenancy, egress, .. } => {
                self.launch(Launch { target, spec, request_id, tenancy, restore: None, egress }, log)
            }
            Order::Restore { target, spec, request_id, tenancy, restore, egress, .. } => self.launch(
                Launch { target, spec, request_id, tenancy: Some(tenancy), restore: Some(restore), egress },
                log,
            ),
            Order::Egress { uid, egress } => self.ledger.set_egress(uid.into(), egress),
            Order::Save { target, save } => self.ledger.save(&target, save),
            Order::Prefetch { pin } => self.prefetches.begin(&self.driver, pin),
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
                return Some(roster);
            }
            Order::Revoked { proofs, .. } => self.ledger.revocations.add(proofs.into_iter().map(Into::into)),
            Order::Warm { version, shares, .. } => self.warm.follow_order(version, shares),
            Order::Pace { interval_millis, .. } if PACE_MILLIS.contains(&interval_millis) => {
                self.drain.iter_mut().for_each(|drain| drain.is_heard = true);
                self.interval = Duration::from_millis(interval_millis);
                self.next_beat =
                    self.next_beat.min(Instant::now() + self.interval.mul_f64(1.0 - self.profile.phase));
            }
            Order::Notice { message, .. } if self.next_notice <= Instant::now() => {
                self.next_notice = Instant::now() + NOTICE_INTERVAL;
                tracing::warn!(worker = %self.profile.worker, says = ?message, "the server objects");
            }
            // The wire's enum is open: a later release may add kinds, which an agent skips.
            _ => {}
        }
        None
    }

    fn launch(&mut self, Launch { target, spec, request_id, tenancy, restore, egress }: Launch, log: LogId) {
        self.enter(target.epoch);
        if target.epoch == self.ledger.epoch {
            self.earlier_starts = None;
        }
        let is_new = match &restore {
            Some(order) => self.ledger.should_restore(&target, order),
            None => self.ledger.should_start(&target),
        };
        if !is_new {
            return;
        }
        let allocation = Allocation {
            id: target.id.clone(),
            uid: target.uid.into(),
            epoch: self.ledger.epoch,
            log,
            origin: tenancy.map(|tenancy| Origin::new(tenancy, Arc::clone(&spec))),
            binding: restore.as_ref().map_or(0, |order| order.binding),
            size: spec.size(),
            memory_max_mib: spec.memory_max_mib,
            on_deadline: spec.on_deadline,
        };
        let lease = self.ledger.first_lease(&target, &allocation, restore.as_deref());
        let hold = self.ledger.hold(allocation.clone(), lease);
        if let Some(order) = egress {
            self.ledger.set_egress(allocation.uid, order);
        }
        let warm = match restore {
            Some(_) => self.warm.take_none(),
            None => self.warm.take(&BootSpec::of(&allocation, &spec)),
        };
        Start { supervisor: Arc::clone(&self.supervisor), allocation, request_id, restore }
            .spawn(spec, warm, hold);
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
        self.warm.discard_all();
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
            last_revocation: Some(self.ledger.revocations.last().plain()),
            platforms: self.platforms.clone(),
            stops_in_millis: self.drain.as_ref().map(Drain::millis_left),
        }
        .into();
        self.link.send_heartbeat(heartbeat).await
    }

    /// The roster goes last, so that the server has read every exit before it looks for what is missing.
    async fn send_reports(&mut self, roster: Option<Roster>) -> anyhow::Result<()> {
        // Each may have a whole policy in it.
        for report in std::mem::take(&mut self.ledger.egress_reports) {
            let mut message = Reports::new(self.instance.clone(), self.ledger.epoch, Vec::new());
            message.egress.push(report);
            self.link.send_reports(message).await?;
        }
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
