//! Where a claim goes.
//!
//! Room is reserved when a claim is offered, so a burst cannot pile onto one worker. No waiting claim fits
//! anywhere, so room that comes free need only be matched against the queue, and a new claim against the index.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use sandfleet_events::{
    Algorithm, ApiError, Ending, ErrorCode, LeaseRequest, PoolId, Reason, Resumption, SandboxChange,
    SandboxEvent, SandboxUid, Timestamp, WorkerState, WorkerUid,
};

use super::index::amounts;
use super::members::{By, Member, Members};
use super::queue::Queue;
use super::silence::LivenessCounts;
use super::underway::Moves;
use super::waiting::any_group_holds;
use super::warm::WarmPools;
use crate::limits::MAX_STARTS;
use crate::records::sandbox::{Phase, Receipt, SandboxRecord, ending};
use crate::rules::commands::actors::WorkerCommand;
use crate::rules::commands::batch::Batch;
use crate::rules::commands::notices::{Availability, Reservation};
use crate::rules::commands::output::PlannerTell;
use crate::rules::commands::requests::Action;
use crate::rules::outages::Outages;
use crate::settings::Settings;
use crate::view::View;

/// After workers change, waiting claims may preempt, or are told why they still wait, at most this often.
const RECONSIDER_INTERVAL: Duration = Duration::from_secs(1);
/// For a claim whose victim could not be stored. Each new try would freeze that sandbox again.
const PREEMPTION_RETRY_DELAY: Duration = Duration::from_mins(10);
/// How many waiting claims an empty machine looks at for leases like its first.
const MOST_COMPARED: usize = 1024;

pub(crate) struct Placer {
    pub pool: PoolId,
    pub members: Members,
    pub queue: Queue,
    pub liveness: LivenessCounts,
    pub warm: WarmPools,
    pub moves: Moves,
    arrivals: u64,
    reconsider_at: Option<Timestamp>,
    /// Until when each of these claims preempts nothing.
    barred: BTreeMap<SandboxUid, Timestamp>,
}

/// One decision of a Planner.
pub(crate) struct Step<'a> {
    pub settings: &'a Settings,
    pub view: &'a View,
    pub outages: &'a Outages,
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
    /// Once these saved sandboxes have hibernated.
    Saved(WorkerUid, Vec<SandboxUid>),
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
            moves: Moves::default(),
            arrivals,
            reconsider_at: None,
            barred: BTreeMap::new(),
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
        self.admit(claim, event, when_full, step)
    }

    /// A hibernated sandbox is taken like a claim. If it is refused, it stays as it is.
    pub fn accept_resume(
        &mut self,
        mut sandbox: SandboxRecord,
        resumption: Resumption,
        when_full: WhenFull,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        self.arrivals += 1;
        let event = sandbox.record(SandboxChange::Woken { resumption: Box::new(resumption) });
        sandbox.take_turn(self.arrivals);
        self.admit(sandbox, event, when_full, step)
    }

    fn admit(
        &mut self,
        claim: SandboxRecord,
        event: SandboxEvent,
        when_full: WhenFull,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        let spot = self.choose(&claim, step);
        if spot.is_none() {
            self.members.refuse_if_nothing_could_hold(&self.pool, &claim, step.settings)?;
        }
        let tenant_may_wait = match when_full {
            WhenFull::Waits { max_waiting } => max_waiting,
            WhenFull::Spills if matches!(spot, Some(Spot::Free(_) | Spot::Saved(..))) => None,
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

    pub fn bar_from_preempting(&mut self, claim: SandboxUid, now: Timestamp) {
        self.barred.retain(|_, until| now < *until);
        self.barred.insert(claim, now + PREEMPTION_RETRY_DELAY);
    }

    pub fn take_back(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let left = self.members.unreserve(claim.uid, step.now);
        left.inspect(|left| self.members.unmark_victims(left.worker, claim.uid));
        let kept = self.end_move(claim.uid, step);
        let is_hopeless = !claim.failed_starts.is_empty()
            && (claim.failed_starts.len() >= MAX_STARTS
                || !self.members.any_holds(By::Capacity, &claim)
                    && !any_group_holds(&self.pool, &claim, step.settings));
        match (claim.resumption().cloned(), claim.failed_starts.last()) {
            (Some(resumption), Some(_))
                if is_hopeless && !resumption.is_move || Self::has_waited_enough(&resumption, step) =>
            {
                self.reconsider_resume(claim, resumption, step);
            }
            (Some(_), _) if is_hopeless => self.enqueue(claim, step),
            (None, Some(failure)) if is_hopeless => {
                let message = Some(failure.message.clone());
                step.batch.record(claim.record(Ending { message, ..ending(Reason::StartFailed, step.now) }));
            }
            _ => {
                let kept = kept.filter(|&worker| self.has_room_on(worker, &claim, step)).map(Spot::Free);
                let spot = kept.or_else(|| self.choose(&claim, step));
                self.offer_or_queue(claim, spot, step);
            }
        }
        for worker in left.map(|left| left.worker).into_iter().chain(kept) {
            self.fill(worker, step);
        }
        if kept.is_some() {
            self.moves.look_by(step.now);
        }
    }

    pub fn free(&mut self, sandbox: SandboxUid, step: &mut Step<'_>) {
        self.call_off_move(sandbox, step);
        if let Some(left) = self.members.unreserve(sandbox, step.now) {
            self.fill(left.worker, step);
            // The room may be enough for a claim that waits, once others have left too.
            let may_others_leave =
                step.settings.scheduler.preemption != Default::default() || !self.members.saved.is_empty();
            if self.queue.len() > 0 && may_others_leave {
                self.reconsider_at.get_or_insert(step.now + RECONSIDER_INTERVAL);
            }
        }
    }

    /// A sandbox that is saved while a claim waits for its worker gives up its room at once.
    pub fn set_saved(&mut self, sandbox: SandboxUid, is_saved: bool, step: &mut Step<'_>) {
        let Some(member) =
            self.members.set_saved(sandbox, is_saved).and_then(|worker| self.members.get(worker))
        else {
            return;
        };
        let is_wanted = is_saved
            && member.availability.takes_claims
            && self.queue.best_for(&member.availability, amounts(member.usable)).is_some();
        step.tells
            .extend(is_wanted.then_some(PlannerTell::Worker(member.uid, WorkerCommand::Hibernate(sandbox))));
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
            self.call_off_moves_of(uid, step);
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
        action: &Action,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        let is_resumed = self.queue.get(uid).is_some_and(|claim| claim.resumption().is_some());
        let mut claim = match (action, is_resumed) {
            (Action::Release, _) => self.queue.take(uid),
            (&Action::Change(change), true) => {
                let sandbox = self.queue.take(uid).expect("the sandbox is in the queue");
                return self.change_waiting(sandbox, change, step);
            }
            (Action::ChangeEgress(egress), _) => {
                let mut sandbox = self.queue.take(uid).expect("the sandbox is in the queue");
                let change = sandbox.egress_changed(egress, step.now);
                let is_new = change.is_some();
                step.batch.events.extend(change.map(|change| sandbox.record(change).into()));
                let receipt = sandbox.receipt(is_new);
                // It may need less of a worker than before.
                self.place(sandbox, step);
                return Ok(receipt);
            }
            (Action::Change(_) | Action::Move(_), _) => None,
        }
        .ok_or_else(|| {
            ApiError::conflict("the sandbox is still pending, and has no lease yet: wait until it is placed")
        })?;
        step.batch.record(claim.record(ending(Reason::Released, step.now)));
        Ok(claim.receipt(true))
    }

    fn end_overdue(&mut self, step: &mut Step<'_>) {
        while let Some(mut claim) = self.queue.take_overdue(step.now) {
            if let Some(resumption) = claim.resumption().cloned() {
                self.reconsider_resume(claim, resumption, step);
                continue;
            }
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
        if self.moves.due.take_if(|&mut due| due <= step.now).is_some() {
            self.advance_moves(step);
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
            let shape = (claim.spec.size(), claim.spec.class, claim.required_labels().into_owned());
            let spot = if hopeless.contains(&shape) { None } else { self.choose(&claim, step) };
            if spot.is_none()
                && claim.failed_starts.is_empty()
                && claim.saved.is_none()
                && step.settings.keys.can_start(&claim)
            {
                hopeless.insert(shape);
            }
            self.offer_or_queue(claim, spot, step);
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let give_up_at = self.queue.next_give_up_time().filter(|&time| time < Timestamp::MAX);
        give_up_at.into_iter().chain(self.reconsider_at).chain(self.warm.share_at).chain(self.moves.due).min()
    }

    fn deadline(&self, claim: &SandboxRecord, step: &Step<'_>) -> Timestamp {
        claim.next_deadline(step.settings, step.now)
    }

    pub(super) fn place(&mut self, claim: Box<SandboxRecord>, step: &mut Step<'_>) {
        let spot = self.choose(&claim, step);
        self.offer_or_queue(claim, spot, step);
    }

    fn has_room_on(&self, worker: WorkerUid, claim: &SandboxRecord, step: &Step<'_>) -> bool {
        let fits = |member: &Member| {
            member.room().holds(claim.spec.size())
                && member.availability.may_be_offered(claim, &claim.required_labels())
        };
        !step.settings.scheduler.pause_placement
            && step.settings.keys.can_start(claim)
            && self.members.get(worker).is_some_and(fits)
    }

    /// The worker that may still have the chunks of its checkpoint. A move is to leave that one.
    fn worker_with_chunks(&self, claim: &SandboxRecord, step: &Step<'_>) -> Option<WorkerUid> {
        let checkpoint = claim.last_checkpoint()?;
        let prefers_it = claim
            .resumption()
            .map_or(step.settings.scheduler.algorithm != Algorithm::Spread, |resumption| !resumption.is_move);
        self.members.named(&checkpoint.worker).filter(|_| prefers_it).map(|member| member.uid)
    }

    fn choose(&mut self, claim: &SandboxRecord, step: &Step<'_>) -> Option<Spot> {
        let (scheduler, deadline) = (&step.settings.scheduler, self.deadline(claim, step));
        if scheduler.pause_placement || !step.settings.keys.can_start(claim) {
            return None;
        }
        let near = self.worker_with_chunks(claim, step);
        let free = (near.filter(|&worker| self.has_room_on(worker, claim, step)))
            .or_else(|| self.warm.choose(claim, &self.members, scheduler.algorithm))
            .or_else(|| self.members.choose(scheduler.algorithm, claim, None, deadline, step.now));
        if let Some(worker) = free {
            return Some(Spot::Free(worker));
        }
        if let Some((worker, saved)) = self.members.find_saved_room(claim, near) {
            return Some(Spot::Saved(worker, saved));
        }
        let may_preempt = scheduler.preemption.allows(claim.spec.class)
            && self.barred.get(&claim.uid).is_none_or(|&until| until <= step.now);
        let victims = may_preempt.then(|| self.members.find_victims(claim))?;
        victims.map(|(worker, victims)| Spot::Taken(worker, victims))
    }

    fn offer_or_queue(&mut self, claim: Box<SandboxRecord>, spot: Option<Spot>, step: &mut Step<'_>) {
        let Some(spot) = spot.filter(|_| step.now < shutdown_time(&claim)) else {
            return self.enqueue(claim, step);
        };
        let (Spot::Free(worker) | Spot::Saved(worker, _) | Spot::Taken(worker, _)) = spot;
        let are_saved = matches!(spot, Spot::Saved(..));
        let reservation =
            Reservation { is_saved: false, ..Reservation::of(&claim, worker, self.deadline(&claim, step)) };
        self.members.reserve(worker, &[(claim.uid, reservation)]);
        self.warm.note_offer(worker, &claim);
        let offer = match spot {
            Spot::Free(_) => WorkerCommand::Bind(claim),
            Spot::Saved(_, victims) | Spot::Taken(_, victims) => {
                self.members.mark_victims(&victims, claim.uid);
                WorkerCommand::Preempt { claim, victims, are_saved }
            }
        };
        step.tells.push(PlannerTell::Worker(worker, offer));
    }

    pub(super) fn enqueue(&mut self, mut claim: Box<SandboxRecord>, step: &mut Step<'_>) {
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
        let give_up_at = match claim.resumption() {
            Some(resumption) => Self::next_look(&claim, resumption, step),
            None => shutdown_time(&claim).min(waits_until),
        };
        if !step.settings.keys.can_start(&claim) {
            self.queue.locked.insert(claim.uid);
        }
        self.queue.push(claim, give_up_at);
    }

    /// Gives this worker's room to the claims that wait.
    pub(super) fn fill(&mut self, worker: WorkerUid, step: &mut Step<'_>) {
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
        if self.members.get(uid).is_some_and(|member| {
            member.availability.state == WorkerState::Draining || member.availability.is_agent_stopping()
        }) {
            self.moves.draining.insert(uid);
        } else {
            self.moves.draining.remove(&uid);
        }
        if !self.moves.draining.is_empty() {
            self.moves.look_by(step.now);
        }
        self.fill(uid, step);
        self.warm.share_soon(step.now);
        if self.queue.len() > 0 {
            self.reconsider_at.get_or_insert(step.now + RECONSIDER_INTERVAL);
        }
    }
}

/// A resumed sandbox has left its claim's lease behind.
fn shutdown_time(claim: &SandboxRecord) -> Timestamp {
    match claim.spec.lease() {
        LeaseRequest::Until(time) if claim.resumption().is_none() => time.rounded_up_to_second(),
        _ => Timestamp::MAX,
    }
}
