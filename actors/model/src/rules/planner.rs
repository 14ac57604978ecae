//! A Planner owns one pool's queue of claims, its index of free room, its warm pools and its machines.
//! The rules for claims are in `placement`, and those for machines in `scaling`.

use std::rc::Rc;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Plan, PoolChange, PoolEvent, PoolId, Resources, Resumption, SandboxChange, SandboxEvent,
    SandboxUid, Timestamp,
};

use super::load::Load;
use super::quotas::{check_limits, check_quotas};
use super::shared::Shared;
use super::spills::spill;
use crate::records::sandbox::{Receipt, SandboxRecord};
use crate::rules::commands::actors::{PlannerCommand, RegionCommand, WorkerCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::output::{Output, PlannerTell};
use crate::rules::commands::requests::{Action, Request};
use crate::rules::placement::placer::{Placer, Step, WhenFull};
use crate::rules::placement::queue::Queue;
use crate::rules::scaling::facts::Facts;
use crate::rules::scaling::round::Steps;
use crate::rules::scaling::scaler::{Outcome, Scaler};

pub struct PlannerDecider {
    placer: Placer,
    scaler: Scaler,
    shared: Rc<Shared>,
    commands_from_region: u64,
    /// The count at which the Region was last told that this Planner is idle.
    idle_at: u64,
    next_wake: Option<Timestamp>,
}

impl PlannerCommand {
    /// Whether the Region counts it among those that it has sent.
    fn is_counted(&self) -> bool {
        matches!(
            self,
            Self::Claim { .. }
                | Self::Wake { .. }
                | Self::Request(..)
                | Self::Recovered(_)
                | Self::Joined { .. }
                | Self::Configured
                | Self::Rescheduled
                | Self::WarmWanted
                | Self::Inventory(..)
                | Self::ShowPlan(_)
                | Self::Roll(_)
        )
    }
}

impl PlannerDecider {
    pub fn new(pool: PoolId, shared: &Rc<Shared>) -> Self {
        let mut decider = Self {
            scaler: Scaler::new(shared.view.pool_record(&pool), shared.new_random(), shared.began),
            placer: Placer::new(pool, Queue::among(Rc::clone(&shared.waiting)), shared.view.last_arrival()),
            shared: Rc::clone(shared),
            commands_from_region: 0,
            idle_at: 0,
            next_wake: None,
        };
        decider.read_warm_templates();
        decider
    }

    pub fn pool(&self) -> &PoolId {
        &self.placer.pool
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.next_wake
    }

    pub fn decide(&mut self, command: PlannerCommand, now: Timestamp) -> Output<PlannerTell> {
        self.commands_from_region += u64::from(command.is_counted());
        self.step(now, |decider, step| decider.carry_out(command, step))
    }

    pub fn wake(&mut self, now: Timestamp) -> Output<PlannerTell> {
        self.step(now, |decider, step| {
            decider.placer.wake(step);
            if decider.scaler.next_plan(step.settings.pool(decider.pool())).is_some_and(|due| due <= now) {
                decider.plan(step);
            }
        })
    }

    fn read_warm_templates(&mut self) {
        let own = self.shared.view.warm_wanted().into_iter().filter(|(pool, _)| *pool == self.placer.pool);
        self.placer.warm.wanted = own.map(|(_, wanted)| wanted).collect();
    }

    fn step(&mut self, now: Timestamp, rule: impl FnOnce(&mut Self, &mut Step<'_>)) -> Output<PlannerTell> {
        let (settings, shared) = (self.shared.settings(), Rc::clone(&self.shared));
        let mut step = Step {
            settings: &settings,
            view: &shared.view,
            outages: &shared.outages,
            now,
            batch: Batch::default(),
            tells: Vec::new(),
        };
        let did_suspect_network = self.placer.liveness.suspects_network();
        rule(self, &mut step);
        if self.placer.liveness.suspects_network() && !did_suspect_network {
            tracing::warn!(
                pool = %self.placer.pool,
                silent = self.placer.liveness.silent,
                "so many workers are silent that the network is suspect: none will be declared lost. \
                 Delete those that are really gone"
            );
        }
        let next_plan = self.scaler.next_plan(settings.pool(&self.placer.pool));
        if self.placer.is_idle() && next_plan.is_none() && self.idle_at < self.commands_from_region {
            self.idle_at = self.commands_from_region;
            let idle = RegionCommand::Idle { pool: self.placer.pool.clone(), commands: self.idle_at };
            step.tells.push(PlannerTell::Region(idle));
        }
        self.next_wake = self.placer.next_wake().into_iter().chain(next_plan).min();
        Output { batch: step.batch, tells: step.tells }
    }

    fn carry_out(&mut self, command: PlannerCommand, step: &mut Step<'_>) {
        let leaves_the_plan = matches!(
            command,
            PlannerCommand::Claim { .. }
                | PlannerCommand::Request(..)
                | PlannerCommand::Missed(_)
                | PlannerCommand::Freed(_)
                | PlannerCommand::Wake { .. }
                | PlannerCommand::Saved(..)
                | PlannerCommand::MoveEnded(_)
                | PlannerCommand::Prefetched(..)
                | PlannerCommand::Leased(..)
                | PlannerCommand::LongSilent(_)
                | PlannerCommand::WarmShared(..)
                | PlannerCommand::WarmReady(..)
                | PlannerCommand::Inventory(..)
                | PlannerCommand::ShowPlan(_)
                | PlannerCommand::Advised(_)
        );
        if !leaves_the_plan {
            self.scaler.plan_soon(step.now);
        }
        match command {
            PlannerCommand::Claim { event, manifest, is_named, spills, reply } => {
                let reserved = is_named.then(|| event.key());
                let (load, waiting) = (self.load(), self.placer.queue.len());
                let answer = match self.accept(*event, spills, step) {
                    Err(why) if spills => {
                        Err(spill(&self.shared.view, reserved.clone(), why, step.now, &mut step.batch))
                    }
                    answer => answer,
                };
                self.note_demand(load, waiting, answer.is_ok(), step);
                if answer.is_ok() && !manifest.is_empty() {
                    step.batch.events.splice(..0, manifest);
                }
                if let Some(key) = reserved {
                    step.tells.push(PlannerTell::RegionAfterCommit(RegionCommand::Settled(key)));
                }
                step.batch.reply(reply, answer);
            }
            PlannerCommand::Wake { sandbox, resumption, reply } => {
                let (key, load, waiting) = (sandbox.key.clone(), self.load(), self.placer.queue.len());
                let answer = self.accept_resume(*sandbox, resumption, step);
                self.note_demand(load, waiting, answer.is_ok(), step);
                step.batch.attribute(&reply.caller);
                step.tells.push(PlannerTell::RegionAfterCommit(RegionCommand::Settled(key)));
                step.batch.reply(reply, answer);
            }
            PlannerCommand::Saved(sandbox, is_saved) => self.placer.set_saved(sandbox, is_saved, step),
            PlannerCommand::MoveEnded(sandbox) => self.placer.call_off_move(sandbox, step),
            PlannerCommand::Prefetched(worker, images) => {
                self.placer.follow_prefetches(Some((worker, &images)), step)
            }
            PlannerCommand::Request(uid, request) => self.route(uid, request, step),
            PlannerCommand::Missed(request) => {
                step.tells.push(PlannerTell::RegionAfterCommit(RegionCommand::Request(request)))
            }
            PlannerCommand::Recovered(claim) | PlannerCommand::Returned(claim) => {
                self.placer.take_back(claim, step)
            }
            PlannerCommand::CannotPreempt(claim) => self.placer.bar_from_preempting(claim, step.now),
            PlannerCommand::Adopted(sandbox, reservation) => {
                self.placer.members.reserve(reservation.worker, &[(sandbox, reservation)])
            }
            PlannerCommand::Freed(sandbox) => self.placer.free(sandbox, step),
            PlannerCommand::Joined { uid, availability, bound } => {
                self.placer.join(uid, availability, bound, step)
            }
            PlannerCommand::Update(uid, availability) => self.placer.update(uid, availability, step),
            PlannerCommand::Left(uid) => {
                step.tells.push(PlannerTell::ForgetWorker(uid));
                self.placer.leave(uid, step);
            }
            PlannerCommand::LongSilent(uid) => {
                let is_allowed =
                    self.placer.liveness.allows_loss(step.settings.heartbeats.lost_after, step.now);
                if is_allowed && self.placer.members.get(uid).is_some() {
                    step.tells.push(PlannerTell::Worker(uid, WorkerCommand::GiveUp));
                }
            }
            PlannerCommand::Leased(sandbox, deadline) => self.placer.members.move_deadline(sandbox, deadline),
            PlannerCommand::Configured => self.placer.apply_caps(step),
            PlannerCommand::Rescheduled => self.placer.reconsider(step),
            PlannerCommand::WarmWanted => {
                self.read_warm_templates();
                self.placer.warm.share_soon(step.now);
            }
            PlannerCommand::WarmShared(worker, shares) => {
                self.placer.warm.set_shares(worker, shares);
                self.placer.warm.share_later(step.now);
            }
            PlannerCommand::WarmReady(worker, stock) => self.placer.warm.set_ready(worker, stock),
            PlannerCommand::Inventory(reported, reply) => {
                self.scaler.take_inventory(reported, step.now);
                step.batch.reply(reply, Ok(()));
            }
            PlannerCommand::ShowPlan(reply) => {
                let plan = self.scaler.recent_plan(step.now).unwrap_or_else(|| self.plan(step));
                step.batch.reply(reply, Ok(plan));
            }
            PlannerCommand::Roll(reply) => {
                let started = self.scaler.start_roll(&self.placer.pool, step.settings);
                let answer = started.map(|change| {
                    self.record(change, step);
                    step.batch.attribute(&reply.caller);
                    self.plan(step)
                });
                step.batch.reply(reply, answer);
            }
            PlannerCommand::Retired(_) if step.settings.scheduler.pause_placement => {}
            PlannerCommand::Retired(retirement) => {
                if let Some(change) = self.scaler.scale_in(retirement, step.now) {
                    self.record(change, step);
                }
            }
            PlannerCommand::Advised(answer) => {
                self.scaler.take_advice(&self.placer.pool, answer);
                self.plan(step);
            }
        }
    }

    /// The limits are checked here, in the step that records the claim, so that a burst cannot pass them.
    fn accept(
        &mut self,
        event: SandboxEvent,
        spills: bool,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        let Shared { view, uncommitted, .. } = &*self.shared;
        if let SandboxChange::Claimed { checkpoint, .. } = &event.change {
            view.check_is_kept(checkpoint.as_ref())?;
        }
        let when_full = |max_waiting| if spills { WhenFull::Spills } else { WhenFull::Waits { max_waiting } };
        let (Some(limits), SandboxChange::Claimed { spec, .. }) =
            (view.limits_of(&event.tenant), &event.change)
        else {
            return self.placer.accept(event, when_full(None), step);
        };
        let (tenant, size) = (event.tenant.clone(), spec.size());
        check_limits(&tenant, &limits, [view.usage_of(&tenant), uncommitted.of(&tenant)], spec)?;
        let receipt = self.placer.accept(event, when_full(limits.max_waiting), step)?;
        uncommitted.count_until_committed(tenant, size, &mut step.batch);
        Ok(receipt)
    }

    fn accept_resume(
        &mut self,
        sandbox: SandboxRecord,
        resumption: Resumption,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        let Shared { view, uncommitted, .. } = &*self.shared;
        let (tenant, spec) = (sandbox.key.tenant.clone(), &sandbox.spec);
        let (limits, size) = (view.limits_of(&tenant), Resources::new(spec.cpu_millis, spec.memory_mib, 0));
        if let Some(limits) = &limits {
            check_quotas(&tenant, limits, [view.usage_of(&tenant), uncommitted.of(&tenant)], size)?;
        }
        let when_full =
            WhenFull::Waits { max_waiting: limits.as_ref().and_then(|limits| limits.max_waiting) };
        let receipt = self.placer.accept_resume(sandbox, resumption, when_full, step)?;
        if limits.is_some() {
            uncommitted.count_until_committed(tenant, size, &mut step.batch);
        }
        Ok(receipt)
    }

    /// `load` and `waiting` are from before the claim or the resume.
    fn note_demand(&mut self, load: Load, waiting: usize, is_accepted: bool, step: &Step<'_>) {
        if is_accepted {
            self.scaler.note_claim(
                (self.load() - load).shared_by(1),
                step.settings.pool(&self.placer.pool),
                step.now,
            );
        }
        if self.placer.queue.len() > waiting {
            self.scaler.plan_soon(step.now);
        }
    }

    fn load(&self) -> Load {
        self.placer.members.load + self.placer.queue.load
    }

    fn record(&self, change: PoolChange, step: &mut Step<'_>) {
        step.batch.record(PoolEvent::new(self.placer.pool.clone(), change));
    }

    fn plan(&mut self, step: &mut Step<'_>) -> Arc<Plan> {
        let facts = Facts {
            pool: &self.placer.pool,
            settings: step.settings.pool(&self.placer.pool),
            now: step.now,
            members: &self.placer.members,
            queue: &self.placer.queue,
            warm: &self.placer.warm,
            moves: &self.placer.moves,
            suspects_network: self.placer.liveness.suspects_network(),
            is_paused: step.settings.scheduler.pause_placement,
            view: &self.shared.view,
        };
        let Outcome { plan, changes, outdated, unneeded, emptying, steps } = self.scaler.plan(&facts);
        self.placer.warm.unneeded = unneeded;
        if !emptying.is_empty() {
            self.placer.moves.look_by(step.now);
        }
        self.placer.moves.emptying = emptying;
        self.placer.members.set_outdated(outdated, step.settings.pool(&self.placer.pool), step.now);
        let Steps { directives, unregistered, question } = steps;
        for (worker, directive) in directives {
            step.tells.push(PlannerTell::Worker(worker, WorkerCommand::Direct(directive)));
        }
        for (machine, reason) in unregistered {
            let pool = self.placer.pool.clone();
            step.tells.push(PlannerTell::Region(RegionCommand::RetireUnregistered { pool, machine, reason }));
        }
        step.tells.extend(question.map(PlannerTell::AskExpander));
        changes.into_iter().for_each(|change| self.record(change, step));
        plan
    }

    fn route(&mut self, uid: SandboxUid, request: Request, step: &mut Step<'_>) {
        if let Action::Move(to) = request.action.clone() {
            self.placer.request_move(uid, to.as_ref(), request, step);
        } else if self.placer.queue.contains(uid) {
            let answer = self.placer.answer(uid, &request.action, step);
            step.batch.attribute(&request.reply.caller);
            step.batch.reply(request.reply, answer);
        } else if let Some(worker) =
            self.placer.members.worker_of(uid).filter(|&worker| self.placer.members.get(worker).is_some())
        {
            step.tells.push(PlannerTell::Worker(worker, WorkerCommand::Request(uid, request)));
        } else {
            step.tells.push(PlannerTell::RegionAfterCommit(RegionCommand::Request(request)));
        }
    }
}
