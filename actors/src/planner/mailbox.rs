//! Decide, record, tell.

use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, WrapFuture};
use futures::FutureExt;
use futures::future::ready;
use sandfleet_events::{
    ApiError, Plan, PoolChange, PoolEvent, PoolId, SandboxChange, SandboxEvent, Timestamp, Uid,
};

use super::placement::{Patience, Planner, Step};
use super::{PlannerCommand, Queue};
use crate::alarm::{Alarm, Sleeper};
use crate::journal::Batch;
use crate::region::{RegionActor, RegionCommand, check_limits};
use crate::sandbox::Request;
use crate::scaling::{Expansion, Facts, Load, Outcome, Scaler, Steps};
use crate::spills::spill;
use crate::term::Shared;
use crate::worker::{WorkerActor, WorkerCommand};
use crate::{Receipt, UidMap};

pub(crate) struct PlannerActor {
    planner: Planner,
    scaler: Scaler,
    workers: UidMap<Addr<WorkerActor>>,
    region: Addr<RegionActor>,
    shared: Rc<Shared>,
    alarm: Alarm,
    commands_from_region: u64,
    /// The count at which it last said that it was idle.
    idle_at: u64,
}

impl actix::Message for PlannerCommand {
    type Result = ();
}

impl Actor for PlannerActor {
    type Context = Context<Self>;
}

impl Handler<PlannerCommand> for PlannerActor {
    type Result = ();

    fn handle(&mut self, command: PlannerCommand, ctx: &mut Context<Self>) {
        self.commands_from_region += u64::from(command.is_counted());
        self.step(ctx, |actor, step| actor.decide(command, step));
    }
}

impl Sleeper for PlannerActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, _: Timestamp, ctx: &mut Context<Self>) {
        self.step(ctx, |actor, step| {
            actor.planner.wake(step);
            if actor
                .scaler
                .next_plan(step.settings.pool(&actor.planner.pool))
                .is_some_and(|due| due <= step.now)
            {
                actor.plan(step);
            }
        });
    }
}

impl PlannerActor {
    pub fn spawn(pool: PoolId, region: Addr<RegionActor>, shared: &Rc<Shared>) -> Addr<Self> {
        let mut actor = Self {
            scaler: Scaler::new(shared.view.pool_record(&pool), shared.new_random(), shared.began),
            planner: Planner::new(pool, Queue::among(Rc::clone(&shared.waiting)), shared.view.last_arrival()),
            workers: UidMap::default(),
            region,
            shared: Rc::clone(shared),
            alarm: Alarm::default(),
            commands_from_region: 0,
            idle_at: 0,
        };
        actor.read_warm_templates();
        actor.start()
    }

    fn read_warm_templates(&mut self) {
        let own = self.shared.view.warm_wanted().into_iter().filter(|(pool, _)| *pool == self.planner.pool);
        self.planner.warm.wanted = own.map(|(_, wanted)| wanted).collect();
    }

    fn step(&mut self, ctx: &mut Context<Self>, rule: impl FnOnce(&mut Self, &mut Step<'_>)) {
        let shared = Rc::clone(&self.shared);
        let settings = shared.settings();
        let mut step = Step {
            settings: &settings,
            now: shared.now(),
            batch: Batch::default(),
            offers: Vec::new(),
            scaling: Steps::default(),
        };
        let did_suspect_network = self.planner.census.suspects_network();
        rule(self, &mut step);
        if self.planner.census.suspects_network() && !did_suspect_network {
            tracing::warn!(
                pool = %self.planner.pool,
                silent = self.planner.census.silent,
                "so many workers are silent that the network is suspect: none will be declared lost. \
                 Delete those that are really gone"
            );
        }
        shared.record(step.batch);
        self.carry_out(step.scaling, ctx);
        for (worker, offer) in step.offers {
            self.workers[&worker].do_send(offer);
        }
        let next_plan = self.scaler.next_plan(settings.pool(&self.planner.pool));
        if self.planner.is_idle() && next_plan.is_none() && self.idle_at < self.commands_from_region {
            self.idle_at = self.commands_from_region;
            self.region
                .do_send(RegionCommand::Idle { pool: self.planner.pool.clone(), commands: self.idle_at });
        }
        self.wake_by(self.planner.next_wake().into_iter().chain(next_plan).min(), step.now, ctx);
    }

    fn decide(&mut self, command: PlannerCommand, step: &mut Step<'_>) {
        let leaves_the_plan = matches!(
            command,
            PlannerCommand::Claim { .. }
                | PlannerCommand::Request(..)
                | PlannerCommand::Missed(_)
                | PlannerCommand::Freed(_)
                | PlannerCommand::Leased(..)
                | PlannerCommand::LongSilent(_)
                | PlannerCommand::WarmShared(..)
                | PlannerCommand::WarmReady(..)
                | PlannerCommand::Inventory(..)
                | PlannerCommand::ShowPlan(_)
        );
        if !leaves_the_plan {
            self.scaler.plan_soon(step.now);
        }
        match command {
            PlannerCommand::Claim { event, is_named, spills, reply } => {
                let reserved = is_named.then(|| event.key());
                let (load, waiting) = (self.load(), self.planner.queue.len());
                let answer = match self.accept(*event, spills, step) {
                    Err(why) if spills => {
                        Err(spill(&self.shared.view, reserved.clone(), why, step.now, &mut step.batch))
                    }
                    answer => answer,
                };
                if answer.is_ok() {
                    self.scaler.note_claim(load, self.load());
                }
                if self.planner.queue.len() > waiting {
                    self.scaler.plan_soon(step.now);
                }
                if let Some(key) = reserved {
                    self.tell_region_after_commit(RegionCommand::Settled(key), step);
                }
                step.batch.reply(reply, answer);
            }
            PlannerCommand::Request(uid, request) => self.route(uid, request, step),
            PlannerCommand::Missed(request) => {
                self.tell_region_after_commit(RegionCommand::Request(request), step)
            }
            PlannerCommand::Recovered(claim) | PlannerCommand::Returned(claim) => {
                self.planner.take_back(claim, step)
            }
            PlannerCommand::Adopted(sandbox, reservation) => {
                self.planner.members.reserve(reservation.worker, &[(sandbox, reservation)])
            }
            PlannerCommand::Freed(sandbox) => self.planner.free(sandbox, step),
            PlannerCommand::Joined { uid, address, availability, bound } => {
                self.workers.insert(uid, address);
                self.planner.join(uid, availability, bound, step);
            }
            PlannerCommand::Update(uid, availability) => self.planner.update(uid, availability, step),
            PlannerCommand::Left(uid) => {
                self.workers.remove(&uid);
                self.planner.leave(uid, step);
            }
            PlannerCommand::LongSilent(uid) => {
                let is_allowed =
                    self.planner.census.allows_loss(step.settings.heartbeats.lost_after, step.now);
                if let Some(worker) = self.workers.get(&uid).filter(|_| is_allowed) {
                    worker.do_send(WorkerCommand::GiveUp);
                }
            }
            PlannerCommand::Leased(sandbox, deadline) => {
                self.planner.members.move_deadline(sandbox, deadline)
            }
            PlannerCommand::Configured => self.planner.apply_caps(step),
            PlannerCommand::Rescheduled => self.planner.reconsider(step),
            PlannerCommand::WarmWanted => {
                self.read_warm_templates();
                self.planner.warm.share_soon(step.now);
            }
            PlannerCommand::WarmShared(worker, shares) => {
                self.planner.warm.set_shares(worker, shares);
                self.planner.warm.share_later(step.now);
            }
            PlannerCommand::WarmReady(worker, stock) => self.planner.warm.set_ready(worker, stock),
            PlannerCommand::Inventory(reported, reply) => {
                self.scaler.take_inventory(reported, step.now);
                step.batch.reply(reply, Ok(()));
            }
            PlannerCommand::ShowPlan(reply) => {
                let plan = self.scaler.recent_plan(step.now).unwrap_or_else(|| self.plan(step));
                step.batch.reply(reply, Ok(plan));
            }
            PlannerCommand::Roll(reply) => {
                let started = self.scaler.start_roll(&self.planner.pool, step.settings);
                let answer = started.map(|change| {
                    self.record(change, step);
                    step.batch.attribute(0, &reply.caller);
                    self.plan(step)
                });
                step.batch.reply(reply, answer);
            }
            PlannerCommand::ScaledIn(change) => self.scaler.follow(&change, step.now),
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
        let patience = |max_waiting| if spills { Patience::Spills } else { Patience::Waits { max_waiting } };
        let (Some(limits), SandboxChange::Claimed { spec, .. }) =
            (view.limits_of(&event.tenant), &event.change)
        else {
            return self.planner.accept(event, patience(None), step);
        };
        let (tenant, size) = (event.tenant.clone(), spec.size());
        check_limits(&tenant, &limits, [view.usage_of(&tenant), uncommitted.of(&tenant)], spec)?;
        let receipt = self.planner.accept(event, patience(limits.max_waiting), step)?;
        uncommitted.count_until_committed(tenant, size, &mut step.batch);
        Ok(receipt)
    }

    fn load(&self) -> Load {
        self.planner.members.load + self.planner.queue.load
    }

    fn record(&self, change: PoolChange, step: &mut Step<'_>) {
        step.batch.record(PoolEvent::new(self.planner.pool.clone(), change));
    }

    fn plan(&mut self, step: &mut Step<'_>) -> Arc<Plan> {
        let facts = Facts {
            pool: &self.planner.pool,
            settings: step.settings.pool(&self.planner.pool),
            now: step.now,
            members: &self.planner.members,
            queue: &self.planner.queue,
            warm: &self.planner.warm,
            suspects_network: self.planner.census.suspects_network(),
            is_paused: step.settings.scheduler.pause_placement,
            view: &self.shared.view,
        };
        let Outcome { plan, changes, outdated, unneeded, steps } = self.scaler.plan(&facts);
        self.planner.warm.unneeded = unneeded;
        self.planner.members.set_outdated(outdated, step.settings.pool(&self.planner.pool), step.now);
        step.scaling = steps;
        changes.into_iter().for_each(|change| self.record(change, step));
        plan
    }

    fn carry_out(&self, Steps { directives, unregistered, question }: Steps, ctx: &mut Context<Self>) {
        for (worker, directive) in directives {
            self.workers[&worker].do_send(WorkerCommand::Direct(directive));
        }
        for (machine, reason) in unregistered {
            let pool = self.planner.pool.clone();
            self.region.do_send(RegionCommand::ScaleInUnregistered { pool, machine, reason });
        }
        if let Some(options) = question {
            self.ask_expander(options, ctx);
        }
    }

    /// Claims are placed while the answer is awaited.
    fn ask_expander(&self, options: Vec<Expansion>, ctx: &mut Context<Self>) {
        let answer = match &self.shared.expander {
            Some(expander) => expander.best(&self.planner.pool, options),
            None => ready(Err("the server's settings have no [expander.grpc]".to_owned())).boxed(),
        };
        ctx.spawn(answer.into_actor(self).map(|answer, actor, ctx| {
            actor.step(ctx, |actor, step| {
                actor.scaler.take_advice(&actor.planner.pool, answer);
                actor.plan(step);
            });
        }));
    }

    fn route(&mut self, uid: Uid, request: Request, step: &mut Step<'_>) {
        if self.planner.queue.contains(uid) {
            let answer = self.planner.answer(uid, request.action, step);
            step.batch.attribute(0, &request.reply.caller);
            step.batch.reply(request.reply, answer);
        } else if let Some(worker) =
            self.planner.members.worker_of(uid).and_then(|worker| self.workers.get(&worker))
        {
            worker.do_send(WorkerCommand::Request(uid, request));
        } else {
            self.tell_region_after_commit(RegionCommand::Request(request), step);
        }
    }

    /// The Region goes by the view, which shows this step only after the commit.
    fn tell_region_after_commit(&self, command: RegionCommand, step: &mut Step<'_>) {
        let region = self.region.clone();
        step.batch.after_commit(move || region.do_send(command));
    }
}
