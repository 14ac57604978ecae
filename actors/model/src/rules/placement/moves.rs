//! How a move begins and ends. Room is kept on the new worker before the sandbox is frozen, so it never waits for any.

use std::time::Duration;

use sandfleet_events::{
    ApiError, Digest, Move, MoveReason, Platform, SandboxUid, WorkerId, WorkerState, WorkerUid,
};

use super::members::Member;
use super::placer::{Placer, Step};
use super::underway::{Prefetch, Underway};
use crate::errors::{cannot_move, no_such_sandbox};
use crate::records::sandbox::{Receipt, SandboxRecord};
use crate::rules::commands::actors::WorkerCommand;
use crate::rules::commands::output::PlannerTell;
use crate::rules::commands::requests::{Reply, Request};

const PREFETCH_TIMEOUT: Duration = Duration::from_mins(5);
pub(super) const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Where a sandbox is to go, and why.
pub(super) struct Destination {
    pub worker: WorkerUid,
    pub reason: MoveReason,
    pub is_forced: bool,
}

impl Placer {
    /// What the sandbox's memory would need, if it were saved now.
    pub(super) fn platform_of(&self, sandbox: &SandboxRecord) -> Option<Platform> {
        self.members.get(self.members.worker_of(sandbox.uid)?)?.availability.platform_of(sandbox)
    }

    /// A worker with room for the running sandbox, among those that `is_wanted` passes.
    pub(super) fn choose_destination(
        &mut self,
        sandbox: &SandboxRecord,
        is_wanted: &dyn Fn(&Member) -> bool,
        step: &Step<'_>,
    ) -> Option<WorkerUid> {
        let (platform, from) = (self.platform_of(sandbox)?, self.members.worker_of(sandbox.uid)?);
        let stand_in = running_as_claim(sandbox);
        let is_allowed = |member: &Member| {
            member.uid != from && member.availability.can_restore(&platform) && is_wanted(member)
        };
        let algorithm = step.settings.scheduler.algorithm;
        self.members.choose(algorithm, &stand_in, Some(&is_allowed), sandbox.deadline()?, step.now)
    }

    pub(super) fn begin_move(
        &mut self,
        sandbox: &SandboxRecord,
        to: Destination,
        reply: Option<Reply<Receipt>>,
        step: &mut Step<'_>,
    ) {
        let from = self.members.worker_of(sandbox.uid).expect("the sandbox has a worker to leave");
        let (size, worker) = (sandbox.spec.size(), to.worker);
        let id = self.members.get(worker).map(|member| member.availability.id.clone());
        let order = Move { reason: to.reason, to: id, is_forced: to.is_forced };
        self.members.expect(worker, size);
        let mut underway = Underway { from, to: worker, size, prefetch: None };
        // A drain that is pressed for time saves the sandbox while the image comes.
        let may_wait = !order.is_urgent();
        let pin = sandbox.spec.pin.as_deref().copied();
        step.tells.extend(pin.map(|pin| PlannerTell::Worker(worker, WorkerCommand::Prefetch(pin))));
        match pin.filter(|_| may_wait) {
            Some(pin) => {
                underway.prefetch = Some(Prefetch { pin, until: step.now + PREFETCH_TIMEOUT, order, reply });
                self.moves.look_by(step.now + LOOK_INTERVAL);
            }
            None => {
                step.tells.push(PlannerTell::Worker(from, WorkerCommand::Move(sandbox.uid, order, reply)))
            }
        }
        self.moves.by_sandbox.insert(sandbox.uid, underway);
    }

    /// Lets the moves go on that have waited for these images, or for too long. With none, asks for the rest again.
    pub fn follow_prefetches(&mut self, fetched: Option<(WorkerUid, &[Digest])>, step: &mut Step<'_>) {
        self.call_off_stale_prefetches(step);
        for (&uid, underway) in &mut self.moves.by_sandbox {
            let to = underway.to;
            let is_ready = |prefetch: &mut Prefetch| {
                prefetch.until <= step.now
                    || fetched
                        .is_some_and(|(worker, images)| worker == to && images.contains(&prefetch.pin.image))
            };
            if let Some(Prefetch { order, reply, .. }) = underway.prefetch.take_if(is_ready) {
                step.tells.push(PlannerTell::Worker(underway.from, WorkerCommand::Move(uid, order, reply)));
            } else if let Some(prefetch) = underway.prefetch.as_ref().filter(|_| fetched.is_none()) {
                step.tells.push(PlannerTell::Worker(to, WorkerCommand::Prefetch(prefetch.pin)));
            }
        }
    }

    /// An image may take minutes, and a move that could not begin now must not go on either.
    fn call_off_stale_prefetches(&mut self, step: &mut Step<'_>) {
        let is_stale = |&Underway { from, to, ref prefetch, .. }: &Underway| {
            prefetch.as_ref().is_some_and(|prefetch| {
                let is_wanted = prefetch.order.reason == MoveReason::Request
                    || self.moves.draining.contains(&from)
                    || self.moves.emptying.contains_key(&from);
                let is_open = self.members.get(to).is_some_and(|member| member.availability.takes_claims);
                !is_wanted || !is_open || step.settings.scheduler.pause_placement
            })
        };
        let stale = self.moves.by_sandbox.iter().filter(|(_, underway)| is_stale(underway));
        for uid in stale.map(|(&uid, _)| uid).collect::<Vec<_>>() {
            self.call_off_move(uid, step);
        }
    }

    /// Gives the worker that had room kept for the sandbox. The caller must fill that room.
    pub(super) fn end_move(&mut self, uid: SandboxUid, step: &mut Step<'_>) -> Option<WorkerUid> {
        let Underway { to, size, prefetch, .. } = self.moves.by_sandbox.remove(&uid)?;
        self.members.expect_no_more(to, size);
        if let Some(reply) = prefetch.and_then(|prefetch| prefetch.reply) {
            step.batch
                .reply(reply, Err(cannot_move("it, or its new worker, has changed meanwhile: try again")));
        }
        Some(to)
    }

    pub fn call_off_move(&mut self, uid: SandboxUid, step: &mut Step<'_>) {
        if let Some(worker) = self.end_move(uid, step) {
            self.fill(worker, step);
        }
    }

    pub(super) fn call_off_moves_of(&mut self, worker: WorkerUid, step: &mut Step<'_>) {
        let involved = self
            .moves
            .by_sandbox
            .iter()
            .filter(|(_, underway)| [underway.from, underway.to].contains(&worker));
        for uid in involved.map(|(&uid, _)| uid).collect::<Vec<_>>() {
            self.call_off_move(uid, step);
        }
    }

    /// Answers at once if the sandbox is where it is asked to be, or on its way.
    pub fn request_move(
        &mut self,
        uid: SandboxUid,
        to: Option<&WorkerId>,
        request: Request,
        step: &mut Step<'_>,
    ) {
        let Some(sandbox) = step.view.sandbox_by_uid(uid) else {
            return step.batch.reply(request.reply, Err(no_such_sandbox(&request.key)));
        };
        let is_there = to.is_some() && sandbox.worker() == to && sandbox.has_resumed();
        if is_there || sandbox.is_moving() && to.is_none() {
            return step.batch.reply(request.reply, Ok(sandbox.receipt(false)));
        }
        match self.destination_on_request(&sandbox, to, step) {
            Ok(worker) => {
                let to = Destination { worker, reason: MoveReason::Request, is_forced: true };
                self.begin_move(&sandbox, to, Some(request.reply), step);
            }
            Err(error) => step.batch.reply(request.reply, Err(error)),
        }
    }

    fn destination_on_request(
        &mut self,
        sandbox: &SandboxRecord,
        to: Option<&WorkerId>,
        step: &Step<'_>,
    ) -> Result<WorkerUid, ApiError> {
        sandbox.obstacle_to_move().map_or(Ok(()), |obstacle| Err(cannot_move(obstacle)))?;
        if step.settings.scheduler.pause_placement {
            return Err(cannot_move("an operator has paused placement"));
        }
        let is_underway = self.moves.by_sandbox.contains_key(&sandbox.uid);
        let platform = self.platform_of(sandbox).filter(|_| !is_underway);
        let platform =
            platform.ok_or_else(|| cannot_move("it is on its way to a worker: wait until it runs"))?;
        let (pool, size) = (self.pool.clone(), sandbox.spec.size());
        let Some(id) = to else {
            return self.choose_destination(sandbox, &|_| true, step).ok_or_else(|| {
                cannot_move(format!(
                    "no other worker of pool {pool} is ready and active, has room for {size}, and can restore it: add or uncordon one"
                ))
            });
        };
        let member =
            self.members.named(id).ok_or_else(|| cannot_move(format!("pool {pool} has no worker {id}")))?;
        let fault = if member.availability.state != WorkerState::Active {
            format!("is {}", member.availability.state)
        } else if !member.availability.takes_claims {
            "takes no claims now, being silent or set aside".to_owned()
        } else if !member.availability.labels.satisfy(&running_as_claim(sandbox).required_labels()) {
            "lacks a label or an ability that it needs".to_owned()
        } else if !member.availability.can_restore(&platform) {
            "cannot restore its memory, for its driver, that driver's version, its CPU or its libraries"
                .to_owned()
        } else if !member.room().holds(size) {
            format!("is too full for {size}")
        } else {
            return Ok(member.uid);
        };
        Err(cannot_move(format!("worker {id} {fault}: name another, or none")))
    }
}

/// Its last checkpoint is spent, and says nothing of where it can go now.
pub(super) fn running_as_claim(sandbox: &SandboxRecord) -> SandboxRecord {
    SandboxRecord { saved: None, failed_starts: Vec::new(), ..sandbox.clone() }
}
