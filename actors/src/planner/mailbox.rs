//! Decide, record, tell.

use std::rc::Rc;

use actix::{Actor, Addr, Context, Handler};
use sandfleet_events::{PoolId, Timestamp, Uid};

use super::PlannerCommand;
use super::placement::{Planner, Step};
use crate::UidMap;
use crate::alarm::{Alarm, Sleeper};
use crate::journal::Batch;
use crate::region::{RegionActor, RegionCommand};
use crate::sandbox::Request;
use crate::term::Shared;
use crate::worker::{WorkerActor, WorkerCommand};

pub(crate) struct PlannerActor {
    planner: Planner,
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
        self.commands_from_region += u64::from(command.is_from_region());
        self.step(ctx, |actor, step| actor.decide(command, step));
    }
}

impl Sleeper for PlannerActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, _: Timestamp, ctx: &mut Context<Self>) {
        self.step(ctx, |actor, step| actor.planner.wake(step));
    }
}

impl PlannerActor {
    pub fn spawn(pool: PoolId, region: Addr<RegionActor>, shared: &Rc<Shared>) -> Addr<Self> {
        let planner = Planner::new(pool, shared.view.position().head.index);
        Self {
            planner,
            workers: UidMap::default(),
            region,
            shared: Rc::clone(shared),
            alarm: Alarm::default(),
            commands_from_region: 0,
            idle_at: 0,
        }
        .start()
    }

    fn step(&mut self, ctx: &mut Context<Self>, rule: impl FnOnce(&mut Self, &mut Step<'_>)) {
        let shared = Rc::clone(&self.shared);
        let mut step = Step {
            settings: &shared.settings,
            now: shared.now(),
            batch: Batch::default(),
            offers: Vec::new(),
        };
        let waiting_elsewhere = shared.waiting_claims.get() - self.planner.queue.len();
        let did_suspect_network = self.planner.census.suspects_network();
        rule(self, &mut step);
        shared.waiting_claims.set(waiting_elsewhere + self.planner.queue.len());
        if self.planner.census.suspects_network() && !did_suspect_network {
            tracing::warn!(
                pool = %self.planner.pool,
                silent = self.planner.census.silent,
                "so many workers are silent that the network is suspect: none will be declared lost. \
                 Delete those that are really gone"
            );
        }
        shared.record(step.batch);
        for (worker, claim) in step.offers {
            self.workers[&worker].do_send(WorkerCommand::Bind(claim));
        }
        if self.planner.is_idle() && self.idle_at < self.commands_from_region {
            self.idle_at = self.commands_from_region;
            self.region
                .do_send(RegionCommand::Idle { pool: self.planner.pool.clone(), commands: self.idle_at });
        }
        self.wake_by(self.planner.next_wake(), step.now, ctx);
    }

    fn decide(&mut self, command: PlannerCommand, step: &mut Step<'_>) {
        match command {
            PlannerCommand::Claim { event, is_named, reply } => {
                let reserved = is_named.then(|| event.key());
                let answer = self.planner.accept(*event, self.shared.waiting_claims.get(), step);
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
        }
    }

    fn route(&mut self, uid: Uid, request: Request, step: &mut Step<'_>) {
        if self.planner.queue.contains(uid) {
            let answer = self.planner.answer(uid, request.action, step);
            step.batch.reply(request.reply, answer);
        } else if let Some(worker) = self.planner.worker_of(uid).and_then(|worker| self.workers.get(&worker))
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
