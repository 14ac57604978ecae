//! Where a claim goes.
//!
//! Room is reserved when a claim is offered, so a burst cannot pile onto one worker. No waiting claim fits
//! anywhere, so room that comes free need only be matched against the queue, and a new claim against the index.

use std::collections::HashSet;
use std::time::Duration;

use sandfleet_events::{
    Algorithm, ApiError, Ending, ErrorCode, LeaseRequest, PoolId, Reason, SandboxChange, SandboxEvent,
    SandboxUid, Timestamp, WorkerUid,
};

use super::index::amounts;
use super::members::{By, Members};
use super::queue::Queue;
use super::silence::LivenessCounts;
use super::waiting::any_group_holds;
use super::warm::WarmPools;
use crate::records::sandbox::{Phase, Receipt, SandboxRecord, ending};
use crate::rules::commands::actors::WorkerCommand;
use crate::rules::commands::batch::Batch;
use crate::rules::commands::notices::{Availability, Reservation};
use crate::rules::commands::output::PlannerTell;
use crate::rules::commands::requests::Action;
use crate::rules::leases::grant;
use crate::settings::Settings;

/// After workers change, waiting claims may preempt, or are told why they still wait, at most this often.
const RECONSIDER_INTERVAL: Duration = Duration::from_secs(1);
/// How many waiting claims an empty machine looks at for leases like its first.
const MOST_COMPARED: usize = 1024;

pub(crate) struct Placer {
    pub pool: PoolId,
    pub members: Members,
    pub queue: Queue,
    pub liveness: LivenessCounts,
    pub warm: WarmPools,
    arrivals: u64,
    reconsider_at: Option<Timestamp>,
}

/// One decision of a Planner.
pub(crate) struct Step<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub batch: Batch,
    pub tells: Vec<PlannerTell>,
}

/// What a claim does if no worker has room.
pub(crate) enum WhenFull {
    /// `max_waiting` is its tenant's.
    Waits { max_waiting: Option<u64> },
    /// The claim is refused, and preempts nothing, since another region may have room.
    Spills,
}

/// Where a claim can go.
enum Spot {
    Free(WorkerUid),
    /// Once these have left the worker.
    Taken(WorkerUid, Vec<SandboxUid>),
}

impl Placer {
    /// `arrivals` is above that of every claim that the last leader left.
    pub fn new(pool: PoolId, queue: Queue, arrivals: u64) -> Self {
        Self {
            pool,
            members: Members::default(),
            queue,
            liveness: LivenessCounts::default(),
            warm: WarmPools::default(),
            arrivals,
            reconsider_at: None,
        }
    }

    /// A claim that fits now is taken however many wait.
    pub fn accept(
        &mut self,
        event: SandboxEvent,
        when_full: WhenFull,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        self.arrivals += 1;
        let claim = SandboxRecord::claimed(&event, self.arrivals).expect("the Region sends a SandboxClaimed");
        let spot = self.choose(&claim, step);
        if spot.is_none() {
            self.members.refuse_if_nothing_could_hold(&self.pool, &claim, step.settings)?;
        }
        let tenant_may_wait = match when_full {
            WhenFull::Waits { max_waiting } => max_waiting,
            WhenFull::Spills if matches!(spot, Some(Spot::Free(_))) => None,
            WhenFull::Spills => {
                return Err(ApiError::new(
                    ErrorCode::NoCapacity,
                    self.members.why_it_waits(&self.pool, &claim, step.settings),
                ));
            }
        };
        let most = step.settings.leases.max_waiting;
        if spot.is_none() && self.queue.in_region.total() >= most {
            return Err(ApiError::overloaded(format!(
                "{}, and the queue is at its limit of {most} claims: try again later",
                self.members.why_it_waits(&self.pool, &claim, step.settings)
            )));
        }
        let is_reached = |&most: &u64| spot.is_none() && self.queue.in_region.of(&event.tenant) >= most;
        if let Some(most) = tenant_may_wait.filter(is_reached) {
            let (why, tenant) = (self.members.why_it_waits(&self.pool, &claim, step.settings), &event.tenant);
            let message =
                format!("{why}, and tenant {tenant} is at its max_waiting of {most} claims: try again later");
            return Err(ApiError::new(ErrorCode::Quota, message));
        }
        let receipt = claim.receipt(true);
        step.batch.record(event);
        self.offer_or_queue(Box::new(claim), spot, step);
        Ok(receipt)
    }

    pub fn take_back(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let left = self.members.unreserve(claim.uid, step.now);
        left.inspect(|left| self.members.unmark_victims(left.worker, claim.uid));
        if let Some(failure) = claim.failed_starts.last()
            && !self.members.any_holds(By::Capacity, &claim)
            && !any_group_holds(&self.pool, &claim, step.settings)
        {
            let message = Some(failure.message.clone());
            step.batch.record(claim.record(Ending { message, ..ending(Reason::StartFailed, step.now) }));
        } else {
            let spot = self.choose(&claim, step);
            self.offer_or_queue(claim, spot, step);
        }
        if let Some(left) = left {
            self.fill(left.worker, step);
        }
    }

    pub fn free(&mut self, sandbox: SandboxUid, step: &mut Step<'_>) {
        if let Some(left) = self.members.unreserve(sandbox, step.now) {
            self.fill(left.worker, step);
            // The room may be enough for a claim that waits, once others are preempted.
            if self.queue.len() > 0 && step.settings.scheduler.preemption != Default::default() {
                self.reconsider_at.get_or_insert(step.now + RECONSIDER_INTERVAL);
            }
        }
    }

    pub fn join(
        &mut self,
        uid: WorkerUid,
        availability: Availability,
        bound: Vec<(SandboxUid, Reservation)>,
        step: &mut Step<'_>,
    ) {
        self.liveness.count(None, availability.counted_liveness(), step.now);
        self.members.set(uid, availability, step.settings.pool(&self.pool), step.now);
        self.members.reserve(uid, &bound);
        self.follow_change_of(uid, step);
    }

    pub fn update(&mut self, uid: WorkerUid, availability: Availability, step: &mut Step<'_>) {
        if let Some(member) = self.members.get(uid).filter(|member| member.availability != availability) {
            self.liveness.count(
                member.availability.counted_liveness(),
                availability.counted_liveness(),
                step.now,
            );
            self.members.set(uid, availability, step.settings.pool(&self.pool), step.now);
            self.follow_change_of(uid, step);
        }
    }

    pub fn leave(&mut self, uid: WorkerUid, step: &mut Step<'_>) {
        if let Some(member) = self.members.remove(uid) {
            self.warm.set_shares(uid, Vec::new());
            self.liveness.count(member.availability.counted_liveness(), None, step.now);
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
    pub fn answer(
        &mut self,
        uid: SandboxUid,
        action: Action,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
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
                        self.members.why_it_waits(&self.pool, &claim, step.settings)
                    ),
                )
            } else {
                (
                    Reason::NoCapacity,
                    format!(
                        "it found no room in {waited}: {}",
                        self.members.why_it_waits(&self.pool, &claim, step.settings)
                    ),
                )
            };
            step.batch.record(claim.record(Ending { message: Some(message), ..ending(reason, step.now) }));
        }
    }

    pub fn wake(&mut self, step: &mut Step<'_>) {
        self.end_overdue(step);
        if self.reconsider_at.take_if(|&mut due| due <= step.now).is_some() {
            self.reconsider(step);
        }
        if self.warm.share_at.take_if(|&mut due| due <= step.now).is_some() && !self.members.is_empty() {
            let is_scaled = !step.settings.pool(&self.pool).groups.is_empty();
            let changes = self.warm.share(&self.members, is_scaled).into_iter();
            step.tells.extend(
                changes.map(|(worker, shares)| PlannerTell::Worker(worker, WorkerCommand::KeepWarm(shares))),
            );
            self.warm.share_later(step.now);
        }
    }

    /// Treats every waiting claim as if it came now, in their order.
    pub fn reconsider(&mut self, step: &mut Step<'_>) {
        let mut ranks: Vec<_> = self.queue.claims().map(SandboxRecord::rank).collect();
        ranks.sort_unstable();
        let mut hopeless = HashSet::new();
        for (_, _, uid) in ranks {
            let Some(claim) = self.queue.take(uid) else { continue };
            let shape = (claim.spec.size(), claim.spec.class, claim.spec.required_labels().into_owned());
            let spot = if hopeless.contains(&shape) { None } else { self.choose(&claim, step) };
            if spot.is_none() && claim.failed_starts.is_empty() && step.settings.keys.can_start(&claim) {
                hopeless.insert(shape);
            }
            self.offer_or_queue(claim, spot, step);
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let give_up_at = self.queue.next_give_up_time().filter(|&time| time < Timestamp::MAX);
        give_up_at.into_iter().chain(self.reconsider_at).chain(self.warm.share_at).min()
    }

    fn deadline(&self, claim: &SandboxRecord, step: &Step<'_>) -> Timestamp {
        grant(claim.spec.lease(), &self.pool, step.settings, step.now)
    }

    fn choose(&mut self, claim: &SandboxRecord, step: &Step<'_>) -> Option<Spot> {
        let (scheduler, deadline) = (&step.settings.scheduler, self.deadline(claim, step));
        if scheduler.pause_placement || !step.settings.keys.can_start(claim) {
            return None;
        }
        let warm = self.warm.choose(claim, &self.members, scheduler.algorithm);
        match warm.or_else(|| self.members.choose(scheduler.algorithm, claim, deadline, step.now)) {
            Some(worker) => Some(Spot::Free(worker)),
            None if scheduler.preemption.allows(claim.spec.class) => {
                self.members.find_victims(claim).map(|(worker, victims)| Spot::Taken(worker, victims))
            }
            None => None,
        }
    }

    fn offer_or_queue(&mut self, claim: Box<SandboxRecord>, spot: Option<Spot>, step: &mut Step<'_>) {
        let Some(spot) = spot.filter(|_| step.now < shutdown_time(&claim)) else {
            return self.enqueue(claim, step);
        };
        let (Spot::Free(worker) | Spot::Taken(worker, _)) = spot;
        self.members
            .reserve(worker, &[(claim.uid, Reservation::of(&claim, worker, self.deadline(&claim, step)))]);
        self.warm.note_offer(worker, &claim);
        let offer = match spot {
            Spot::Free(_) => WorkerCommand::Bind(claim),
            Spot::Taken(_, victims) => {
                self.members.mark_victims(&victims, claim.uid);
                WorkerCommand::Preempt { claim, victims }
            }
        };
        step.tells.push(PlannerTell::Worker(worker, offer));
    }

    fn enqueue(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let message = self.members.why_it_waits(&self.pool, &claim, step.settings);
        if !matches!(&claim.phase, Phase::Pending { why: Some(why), .. } if *why == message) {
            step.batch.record(claim.record(SandboxChange::Waiting { message }));
        }
        let waits_until = match step.settings.scheduler.pause_placement {
            true => Timestamp::MAX,
            false => {
                claim.created_at.max(step.settings.milestones.resumed_at) + step.settings.leases.max_wait
            }
        };
        let give_up_at = shutdown_time(&claim).min(waits_until);
        if !step.settings.keys.can_start(&claim) {
            self.queue.locked.insert(claim.uid);
        }
        self.queue.push(claim, give_up_at);
    }

    /// Gives this worker's room to the claims that wait.
    fn fill(&mut self, worker: WorkerUid, step: &mut Step<'_>) {
        if self.queue.len() == 0 || step.settings.scheduler.pause_placement {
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
            self.offer_or_queue(claim, Some(Spot::Free(worker)), step);
            if std::mem::take(&mut sorts_by_lease) {
                self.fill_with_like_leases(worker, priority, deadline, step);
            }
        }
    }

    /// A burst would otherwise leave a long lease on each of its new machines, and none could go for hours.
    /// Each machine has taken the first claim of the queue, so none is passed over for long.
    fn fill_with_like_leases(
        &mut self,
        worker: WorkerUid,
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
                self.offer_or_queue(claim, Some(Spot::Free(worker)), step);
            }
        }
    }

    fn follow_change_of(&mut self, uid: WorkerUid, step: &mut Step<'_>) {
        self.fill(uid, step);
        self.warm.share_soon(step.now);
        if self.queue.len() > 0 {
            self.reconsider_at.get_or_insert(step.now + RECONSIDER_INTERVAL);
        }
    }
}

fn shutdown_time(claim: &SandboxRecord) -> Timestamp {
    match claim.spec.lease() {
        LeaseRequest::Until(time) => time.rounded_up_to_second(),
        _ => Timestamp::MAX,
    }
}
