//! Where a claim goes, and why it waits.
//!
//! Room is reserved when a claim is offered, so a burst cannot pile onto one worker. No waiting claim fits
//! anywhere, so room that comes free need only be matched against the queue, and a new claim against the index.

use std::time::Duration;

use sandfleet_events::{
    ApiError, Ending, LeaseRequest, PoolId, Reason, SandboxChange, SandboxEvent, Timestamp, Uid,
};

use super::Availability;
use super::fit_tree::End;
use super::index::amounts;
use super::members::{By, Members, Reservation};
use super::queue::Queue;
use super::silence::Census;
use crate::journal::Batch;
use crate::sandbox::{Action, Phase, ending, grant};
use crate::scaling::Steps;
use crate::{Algorithm, Receipt, SandboxRecord, Settings};

/// After workers change, waiting claims are told why they still wait at most this often.
const EXPLAIN_PAUSE: Duration = Duration::from_secs(1);
/// How many waiting claims an empty machine looks at for leases like its first.
const MOST_COMPARED: usize = 1024;

pub(super) struct Planner {
    pub pool: PoolId,
    pub members: Members,
    pub queue: Queue,
    pub census: Census,
    arrivals: u64,
    explain_at: Option<Timestamp>,
}

/// One decision of a Planner.
pub(super) struct Step<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub batch: Batch,
    pub offers: Vec<(Uid, Box<SandboxRecord>)>,
    pub scaling: Steps,
}

impl Planner {
    /// `arrivals` is above that of every claim that the last leader left.
    pub fn new(pool: PoolId, arrivals: u64) -> Self {
        Self {
            pool,
            members: Members::default(),
            queue: Queue::default(),
            census: Census::default(),
            arrivals,
            explain_at: None,
        }
    }

    /// A claim that fits now is taken however many wait.
    pub fn accept(
        &mut self,
        event: SandboxEvent,
        waiting_in_region: usize,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        self.arrivals += 1;
        let claim = SandboxRecord::claimed(&event, self.arrivals).expect("the Region sends a SandboxClaimed");
        let worker = self.choose(&claim, step);
        if worker.is_none() {
            self.refuse_if_nothing_could_hold(&claim, step.settings)?;
        }
        let most = step.settings.leases.max_waiting;
        if worker.is_none() && waiting_in_region >= most {
            return Err(ApiError::overloaded(format!(
                "{}, and the queue is at its limit of {most} claims: try again later",
                self.why_it_waits(&claim, step.settings)
            )));
        }
        let receipt = claim.receipt(true);
        step.batch.record(event);
        self.offer_or_queue(Box::new(claim), worker, step);
        Ok(receipt)
    }

    pub fn take_back(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let left = self.members.unreserve(claim.uid, step.now);
        if let Some(failure) = claim.failed_starts.last()
            && !self.members.any_holds(By::Capacity, &claim)
            && !self.any_group_holds(&claim, step.settings)
        {
            let message = Some(failure.message.clone());
            step.batch.record(claim.record(Ending { message, ..ending(Reason::StartFailed, step.now) }));
        } else {
            let worker = self.choose(&claim, step);
            self.offer_or_queue(claim, worker, step);
        }
        if let Some(left) = left {
            self.fill(left.worker, step);
        }
    }

    pub fn free(&mut self, sandbox: Uid, step: &mut Step<'_>) {
        if let Some(left) = self.members.unreserve(sandbox, step.now) {
            self.fill(left.worker, step);
        }
    }

    pub fn join(
        &mut self,
        uid: Uid,
        availability: Availability,
        bound: Vec<(Uid, Reservation)>,
        step: &mut Step<'_>,
    ) {
        self.census.count(None, availability.counted_liveness(), step.now);
        self.members.set(uid, availability, step.settings.pool(&self.pool), step.now);
        for (sandbox, reservation) in bound {
            self.members.reserve(sandbox, reservation);
        }
        self.follow_change_of(uid, step);
    }

    pub fn update(&mut self, uid: Uid, availability: Availability, step: &mut Step<'_>) {
        if let Some(member) = self.members.get(uid).filter(|member| member.availability != availability) {
            self.census.count(
                member.availability.counted_liveness(),
                availability.counted_liveness(),
                step.now,
            );
            self.members.set(uid, availability, step.settings.pool(&self.pool), step.now);
            self.follow_change_of(uid, step);
        }
    }

    pub fn leave(&mut self, uid: Uid, step: &mut Step<'_>) {
        if let Some(member) = self.members.remove(uid) {
            self.census.count(member.availability.counted_liveness(), None, step.now);
            self.follow_change_of(uid, step);
        }
    }

    /// The pool's caps may have changed. A lower one ends no sandbox.
    pub fn apply_caps(&mut self, step: &mut Step<'_>) {
        let all: Vec<_> =
            self.members.iter().map(|member| (member.uid, member.availability.clone())).collect();
        for (uid, availability) in all {
            self.members.set(uid, availability, step.settings.pool(&self.pool), step.now);
            self.follow_change_of(uid, step);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.members.is_empty() && !self.members.has_reservations() && self.queue.len() == 0
    }

    /// Answers a request about a claim in the queue.
    pub fn answer(&mut self, uid: Uid, action: Action, step: &mut Step<'_>) -> Result<Receipt, ApiError> {
        let released = matches!(action, Action::Release).then(|| self.queue.take(uid)).flatten();
        let mut claim = released.ok_or_else(|| {
            ApiError::conflict("the sandbox is still pending, and has no lease yet: wait until it is placed")
        })?;
        step.batch.record(claim.record(ending(Reason::Released, step.now)));
        Ok(claim.receipt(true))
    }

    fn end_overdue(&mut self, step: &mut Step<'_>) {
        while let Some(mut claim) = self.queue.take_overdue(step.now) {
            let is_expired = shutdown_time(&claim) <= step.now;
            let waited = humantime::format_duration(step.settings.leases.max_wait);
            let (reason, message) = if is_expired {
                (
                    Reason::Expired,
                    format!(
                        "its shutdown_time passed in the queue: {}",
                        self.why_it_waits(&claim, step.settings)
                    ),
                )
            } else {
                (
                    Reason::NoCapacity,
                    format!("it found no room in {waited}: {}", self.why_it_waits(&claim, step.settings)),
                )
            };
            step.batch.record(claim.record(Ending { message: Some(message), ..ending(reason, step.now) }));
        }
    }

    pub fn wake(&mut self, step: &mut Step<'_>) {
        self.end_overdue(step);
        if self.explain_at.take_if(|&mut due| due <= step.now).is_some() {
            for uid in self.queue.claims().map(|claim| claim.uid).collect::<Vec<_>>() {
                if let Some(claim) = self.queue.take(uid) {
                    self.enqueue(claim, step);
                }
            }
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.queue.next_give_up_time().into_iter().chain(self.explain_at).min()
    }

    fn deadline(&self, claim: &SandboxRecord, step: &Step<'_>) -> Timestamp {
        grant(claim.spec.lease(), &self.pool, step.settings, step.now)
    }

    fn choose(&mut self, claim: &SandboxRecord, step: &Step<'_>) -> Option<Uid> {
        let deadline = self.deadline(claim, step);
        self.members.choose(step.settings.scheduler.algorithm, claim, deadline, step.now)
    }

    fn any_group_holds(&self, claim: &SandboxRecord, settings: &Settings) -> bool {
        let pool = settings.pool(&self.pool);
        pool.groups.values().any(|group| {
            pool.usable(group.capacity()).holds(claim.spec.size())
                && group.labels.satisfy(&claim.spec.selector)
        })
    }

    /// In a pool without groups, any worker may yet join.
    fn refuse_if_nothing_could_hold(
        &mut self,
        claim: &SandboxRecord,
        settings: &Settings,
    ) -> Result<(), ApiError> {
        if settings.pool(&self.pool).groups.is_empty()
            || self.any_group_holds(claim, settings)
            || self.members.any_holds(By::CapacityOfAll, claim)
        {
            return Ok(());
        }
        let (pool, size) = (&self.pool, claim.spec.size());
        let (matching, fix) = match claim.spec.selector.is_empty() {
            true => ("", "ask for less"),
            false => (" and match the selector", "ask for less, change the selector"),
        };
        Err(ApiError::invalid(format!(
            "no group or worker of pool {pool} could ever hold {size}{matching}: {fix}, or add such a group"
        )))
    }

    fn offer_or_queue(&mut self, claim: Box<SandboxRecord>, worker: Option<Uid>, step: &mut Step<'_>) {
        match worker.filter(|_| step.now < shutdown_time(&claim)) {
            Some(worker) => {
                let (size, deadline) = (claim.spec.size(), self.deadline(&claim, step));
                self.members.reserve(claim.uid, Reservation { worker, size, deadline });
                step.offers.push((worker, claim));
            }
            None => self.enqueue(claim, step),
        }
    }

    fn enqueue(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let message = self.why_it_waits(&claim, step.settings);
        if !matches!(&claim.phase, Phase::Pending { why: Some(why) } if *why == message) {
            step.batch.record(claim.record(SandboxChange::Waiting { message }));
        }
        let give_up_at = shutdown_time(&claim).min(claim.created_at + step.settings.leases.max_wait);
        self.queue.push(claim, give_up_at);
    }

    /// Gives this worker's room to the claims that wait.
    fn fill(&mut self, worker: Uid, step: &mut Step<'_>) {
        if self.queue.len() == 0 {
            return;
        }
        // Overdue claims leave first, so that none is placed after its time.
        self.end_overdue(step);
        let is_scaled = !step.settings.pool(&self.pool).groups.is_empty();
        let mut sorts_by_lease = is_scaled
            && step.settings.scheduler.algorithm == Algorithm::Lease
            && self.members.get(worker).is_some_and(|member| member.reserved.slots == 0);
        while let Some(member) = self.members.get(worker).filter(|member| member.availability.takes_claims)
            && let Some(claim) = self.queue.take_best_for(&member.availability, amounts(member.room()))
        {
            let (priority, deadline) = (claim.spec.priority, self.deadline(&claim, step));
            self.offer_or_queue(claim, Some(worker), step);
            if std::mem::take(&mut sorts_by_lease) {
                self.fill_with_like_leases(worker, priority, deadline, step);
            }
        }
    }

    /// A burst would otherwise leave a long lease on each of its new machines, and none could go for hours.
    /// Each machine has taken the first claim of the queue, so none is passed over for long.
    fn fill_with_like_leases(
        &mut self,
        worker: Uid,
        priority: u32,
        deadline: Timestamp,
        step: &mut Step<'_>,
    ) {
        let peers = self.queue.claims().take(MOST_COMPARED).filter(|claim| claim.spec.priority == priority);
        let distance = |other: Timestamp| (other.since(deadline), deadline.since(other));
        let mut peers: Vec<_> =
            peers.map(|claim| (distance(self.deadline(claim, step)), claim.rank())).collect();
        peers.sort_unstable();
        for (_, (_, _, uid)) in peers {
            if let Some(member) = self.members.get(worker)
                && let Some(claim) = self.queue.take_if_it_fits(uid, &member.availability, member.room())
            {
                self.offer_or_queue(claim, Some(worker), step);
            }
        }
    }

    fn follow_change_of(&mut self, uid: Uid, step: &mut Step<'_>) {
        self.fill(uid, step);
        if self.queue.len() > 0 {
            self.explain_at.get_or_insert(step.now + EXPLAIN_PAUSE);
        }
    }

    fn why_it_waits(&mut self, claim: &SandboxRecord, settings: &Settings) -> String {
        let (why, pool) = (self.why_no_worker_holds(claim), &self.pool);
        if settings.pool(pool).groups.is_empty() {
            why
        } else {
            format!("{why} (see `sandfleet pool plan {pool}`)")
        }
    }

    fn why_no_worker_holds(&mut self, claim: &SandboxRecord) -> String {
        let (pool, size, selector) = (self.pool.clone(), claim.spec.size(), &claim.spec.selector);
        let matching = if selector.is_empty() { "" } else { " that matches the selector" };
        if self.members.is_empty() {
            format!("pool {pool} has no workers")
        } else if !self.members.any_takes_claims() {
            format!(
                "no worker in pool {pool} is available: each is not ready, cordoned, draining or set aside"
            )
        } else if self.members.find(By::Capacity, End::First, claim, (0, 0)).is_none() {
            let untried = if claim.failed_starts.is_empty() { "" } else { " and has not failed to start it" };
            format!("no available worker in pool {pool} matches the selector{untried}")
        } else if !self.members.any_holds(By::Capacity, claim) {
            format!("no available worker in pool {pool}{matching} is large enough for {size}")
        } else {
            format!("every available worker in pool {pool}{matching} is too full for {size}")
        }
    }
}

fn shutdown_time(claim: &SandboxRecord) -> Timestamp {
    match claim.spec.lease() {
        LeaseRequest::Until(time) => time.rounded_up_to_second(),
        _ => Timestamp::MAX,
    }
}
