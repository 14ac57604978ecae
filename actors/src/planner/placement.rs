//! Where a claim goes, and why it waits.
//!
//! Room is reserved when a claim is offered, so a burst cannot pile onto one worker. No waiting claim fits
//! anywhere, so room that comes free need only be matched against the queue, and a new claim against the index.

use std::time::Duration;

use sandfleet_events::{
    ApiError, Ending, LeaseRequest, PoolId, Reason, Resources, SandboxChange, SandboxEvent, Timestamp, Uid,
};

use super::Availability;
use super::fit_tree::{Amounts, End};
use super::index::{Index, amounts};
use super::queue::Queue;
use super::silence::Census;
use crate::journal::Batch;
use crate::sandbox::{Action, Phase, ending};
use crate::{Algorithm, Receipt, SandboxRecord, Settings, UidMap};

/// After workers change, waiting claims are told why they still wait at most this often.
const EXPLAIN_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Planner {
    pub pool: PoolId,
    members: UidMap<Member>,
    /// Both hold the workers that take claims: by their free room, and by their whole capacity.
    room: Index,
    capacities: Index,
    /// The worker and size of each claim that has been offered or bound.
    placed: UidMap<(Uid, Resources)>,
    pub queue: Queue,
    pub census: Census,
    arrivals: u64,
    explain_at: Option<Timestamp>,
}

struct Member {
    availability: Availability,
    reserved: Resources,
}

impl Member {
    fn room(&self) -> Resources {
        self.availability.capacity - self.reserved
    }
}

/// One decision of a Planner.
pub(super) struct Step<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub batch: Batch,
    pub offers: Vec<(Uid, Box<SandboxRecord>)>,
}

impl Planner {
    /// `arrivals` is above that of every claim that the last leader left.
    pub fn new(pool: PoolId, arrivals: u64) -> Self {
        Self {
            pool,
            members: UidMap::default(),
            room: Index::default(),
            capacities: Index::default(),
            placed: UidMap::default(),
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
        let worker = self.choose(&claim, step.settings);
        let most = step.settings.leases.max_waiting;
        if worker.is_none() && waiting_in_region >= most {
            return Err(ApiError::overloaded(format!(
                "{}, and the queue is at its limit of {most} claims: try again later",
                self.why_it_waits(&claim)
            )));
        }
        let receipt = claim.receipt(true);
        step.batch.record(event);
        self.offer_or_queue(Box::new(claim), worker, step);
        Ok(receipt)
    }

    pub fn take_back(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let left = self.unreserve(claim.uid);
        if let Some(failure) = claim.failed_starts.last()
            && !self.has_worker_for(&claim, amounts(claim.spec.size()))
        {
            let message = Some(failure.message.clone());
            step.batch.record(claim.record(Ending { message, ..ending(Reason::StartFailed, step.now) }));
        } else {
            let worker = self.choose(&claim, step.settings);
            self.offer_or_queue(claim, worker, step);
        }
        if let Some(worker) = left {
            self.fill(worker, step);
        }
    }

    pub fn free(&mut self, sandbox: Uid, step: &mut Step<'_>) {
        if let Some(worker) = self.unreserve(sandbox) {
            self.fill(worker, step);
        }
    }

    pub fn join(
        &mut self,
        uid: Uid,
        availability: Availability,
        bound: Vec<(Uid, Resources)>,
        step: &mut Step<'_>,
    ) {
        let reserved = bound.iter().fold(Resources::default(), |sum, &(_, size)| sum + size);
        self.placed.extend(bound.into_iter().map(|(sandbox, size)| (sandbox, (uid, size))));
        self.census.count(None, availability.liveness, step.now);
        self.members.insert(uid, Member { availability, reserved });
        self.reindex(uid, step);
    }

    pub fn update(&mut self, uid: Uid, availability: Availability, step: &mut Step<'_>) {
        if let Some(member) = self.members.get_mut(&uid).filter(|member| member.availability != availability)
        {
            self.census.count(member.availability.liveness, availability.liveness, step.now);
            member.availability = availability;
            self.reindex(uid, step);
        }
    }

    pub fn leave(&mut self, uid: Uid, step: &mut Step<'_>) {
        if let Some(member) = self.members.remove(&uid) {
            self.census.count(member.availability.liveness, None, step.now);
            self.reindex(uid, step);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.members.is_empty() && self.placed.is_empty() && self.queue.len() == 0
    }

    pub fn worker_of(&self, sandbox: Uid) -> Option<Uid> {
        self.placed.get(&sandbox).map(|&(worker, _)| worker)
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
                    format!("its shutdown_time passed in the queue: {}", self.why_it_waits(&claim)),
                )
            } else {
                (Reason::NoCapacity, format!("it found no room in {waited}: {}", self.why_it_waits(&claim)))
            };
            step.batch.record(claim.record(Ending { message: Some(message), ..ending(reason, step.now) }));
        }
    }

    pub fn wake(&mut self, step: &mut Step<'_>) {
        self.end_overdue(step);
        if self.explain_at.take_if(|&mut due| due <= step.now).is_some() {
            for claim in
                self.queue.uids().into_iter().filter_map(|uid| self.queue.take(uid)).collect::<Vec<_>>()
            {
                self.enqueue(claim, step);
            }
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.queue.next_give_up_time().into_iter().chain(self.explain_at).min()
    }

    fn choose(&mut self, claim: &SandboxRecord, settings: &Settings) -> Option<Uid> {
        let end = match settings.scheduler.algorithm {
            Algorithm::Binpack => End::First,
            Algorithm::Spread => End::Last,
        };
        search(&mut self.room, &self.members, claim, end, amounts(claim.spec.size()))
    }

    /// Whether some worker that takes claims would have `need` for this one if it were empty.
    fn has_worker_for(&mut self, claim: &SandboxRecord, need: Amounts) -> bool {
        search(&mut self.capacities, &self.members, claim, End::First, need).is_some()
    }

    fn offer_or_queue(&mut self, claim: Box<SandboxRecord>, worker: Option<Uid>, step: &mut Step<'_>) {
        match worker.filter(|_| step.now < shutdown_time(&claim)) {
            Some(worker) => {
                let size = claim.spec.size();
                self.placed.insert(claim.uid, (worker, size));
                self.reserve(worker, |reserved| reserved + size);
                step.offers.push((worker, claim));
            }
            None => self.enqueue(claim, step),
        }
    }

    fn enqueue(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let message = self.why_it_waits(&claim);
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
        while let Some(member) = self.members.get(&worker).filter(|member| member.availability.takes_claims)
            && let Some(claim) = self.queue.take_best_for(&member.availability, amounts(member.room()))
        {
            self.offer_or_queue(claim, Some(worker), step);
        }
    }

    fn unreserve(&mut self, sandbox: Uid) -> Option<Uid> {
        let (worker, size) = self.placed.remove(&sandbox)?;
        self.reserve(worker, |reserved| reserved - size);
        Some(worker)
    }

    fn reserve(&mut self, worker: Uid, change: impl FnOnce(Resources) -> Resources) {
        if let Some(member) = self.members.get_mut(&worker) {
            member.reserved = change(member.reserved);
            self.room.set_room(worker, member.room());
        }
    }

    fn reindex(&mut self, uid: Uid, step: &mut Step<'_>) {
        match self.members.get(&uid).filter(|member| member.availability.takes_claims) {
            Some(member) => {
                let Availability { labels, capacity, .. } = &member.availability;
                self.room.insert(uid, labels.clone(), member.room());
                self.capacities.insert(uid, labels.clone(), *capacity);
            }
            None => {
                self.room.remove(uid);
                self.capacities.remove(uid);
            }
        }
        self.fill(uid, step);
        if self.queue.len() > 0 {
            self.explain_at.get_or_insert(step.now + EXPLAIN_PAUSE);
        }
    }

    fn why_it_waits(&mut self, claim: &SandboxRecord) -> String {
        let (pool, size, selector) = (self.pool.clone(), claim.spec.size(), &claim.spec.selector);
        let matching = if selector.is_empty() { "" } else { " that matches the selector" };
        if self.members.is_empty() {
            format!("pool {pool} has no workers")
        } else if self.capacities.is_empty() {
            format!(
                "no worker in pool {pool} is available: each is not ready, cordoned, draining or set aside"
            )
        } else if !self.has_worker_for(claim, (0, 0)) {
            let untried = if claim.failed_starts.is_empty() { "" } else { " and has not failed to start it" };
            format!("no available worker in pool {pool} matches the selector{untried}")
        } else if !self.has_worker_for(claim, amounts(size)) {
            format!("no available worker in pool {pool}{matching} is large enough for {size}")
        } else {
            format!("every available worker in pool {pool}{matching} is too full for {size}")
        }
    }
}

fn search(
    index: &mut Index,
    members: &UidMap<Member>,
    claim: &SandboxRecord,
    end: End,
    need: Amounts,
) -> Option<Uid> {
    let is_untried =
        |uid| claim.failed_starts.is_empty() || !claim.has_failed_on(&members[&uid].availability.id);
    index.find(end, need, &claim.spec.selector, is_untried)
}

fn shutdown_time(claim: &SandboxRecord) -> Timestamp {
    match claim.spec.lease() {
        LeaseRequest::Until(time) => time.rounded_up_to_second(),
        _ => Timestamp::MAX,
    }
}
