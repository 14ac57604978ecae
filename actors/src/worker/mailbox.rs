//! Decide, record, tell.

use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, Addr, AsyncContext, Context, Handler};
use sandfleet_events::{SandboxState, Timestamp, Uid};

use super::sandboxes::{Resting, Sandboxes};
use super::step::{Memory, Step, Tell};
use super::{WorkerCommand, WorkerRecord};
use crate::SandboxRecord;
use crate::alarm::{Alarm, Sleeper};
use crate::planner::PlannerActor;
use crate::region::RegionActor;
use crate::sandbox::{Dormant, Expiry, SandboxActor, SandboxCommand};
use crate::term::Shared;

pub(crate) struct WorkerActor {
    record: WorkerRecord,
    memory: Memory,
    sandboxes: Sandboxes,
    planner: Addr<PlannerActor>,
    region: Addr<RegionActor>,
    shared: Rc<Shared>,
    alarm: Alarm,
}

impl actix::Message for WorkerCommand {
    type Result = ();
}

impl Actor for WorkerActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.begin(ctx, |actor, ctx| {
            actor.step(ctx, |step| {
                step.resume_orders();
                if !step.worker.warm.shares.is_empty() {
                    step.tell_planner_the_shares();
                }
                step.settle();
            })
        });
    }
}

impl Handler<WorkerCommand> for WorkerActor {
    type Result = ();

    fn handle(&mut self, command: WorkerCommand, ctx: &mut Context<Self>) {
        self.step(ctx, |step| step.decide(command));
    }
}

impl Handler<Resting> for WorkerActor {
    type Result = ();

    fn handle(&mut self, resting: Resting, ctx: &mut Context<Self>) {
        let due = resting.state.due();
        self.sandboxes.let_rest(resting);
        if due.is_some() {
            self.wake_by(due, self.shared.now(), ctx);
        }
    }
}

impl Sleeper for WorkerActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, due: Timestamp, ctx: &mut Context<Self>) {
        let now = self.shared.now();
        for uid in self.sandboxes.take_turn(now, &self.shared.turns) {
            self.tell_sandbox(uid, SandboxCommand::Due, ctx);
        }
        self.step(ctx, |step| step.wake(due));
    }
}

impl WorkerActor {
    pub fn spawn(
        record: WorkerRecord,
        bound: impl IntoIterator<Item = Arc<SandboxRecord>>,
        planner: Addr<PlannerActor>,
        region: Addr<RegionActor>,
        shared: &Rc<Shared>,
    ) -> Addr<Self> {
        Self::create(|_| {
            let (mut memory, mut sandboxes) = (Memory::new(shared.now()), Sandboxes::default());
            let settings = shared.settings();

            for sandbox in bound {
                if sandbox.state() == SandboxState::Starting {
                    memory.prepare_start(&sandbox, &settings);
                }
                let expiry = Expiry::Granted(Timestamp::MIN);
                sandboxes.keep(Dormant { record: sandbox, is_doubted: record.is_unverified, expiry });
            }
            Self {
                record,
                memory,
                sandboxes,
                planner,
                region,
                shared: Rc::clone(shared),
                alarm: Alarm::default(),
            }
        })
    }

    fn step(&mut self, ctx: &mut Context<Self>, rule: impl FnOnce(&mut Step<'_>)) {
        let (settings, now) = (self.shared.settings(), self.shared.now());
        let mut step = Step::new(&mut self.record, &mut self.memory, &settings, now);
        rule(&mut step);
        let next_wake = step.next_wake();
        let Step { batch, tells, .. } = step;
        self.shared.record(batch);
        for tell in tells {
            self.tell(tell, ctx);
        }
        self.wake_by(next_wake.into_iter().chain(self.sandboxes.next_due()).min(), now, ctx);
    }

    fn tell_sandbox(&mut self, uid: Uid, command: SandboxCommand, ctx: &Context<Self>) {
        self.sandboxes.send(uid, command, |state| SandboxActor::spawn(state, ctx.address(), &self.shared));
    }

    fn tell(&mut self, tell: Tell, ctx: &Context<Self>) {
        match tell {
            Tell::Spawn(sandbox) => {
                let expiry = Expiry::Granted(sandbox.lease().map_or(Timestamp::MIN, |lease| lease.bound_at));
                self.sandboxes.keep(Dormant { record: sandbox.into(), is_doubted: false, expiry });
            }
            Tell::Sandbox(uid, command) => self.tell_sandbox(uid, command, ctx),
            Tell::Forget(uid) => self.sandboxes.forget(uid),
            Tell::Planner(command) => self.planner.do_send(command),
            Tell::Region(command) => self.region.do_send(command),
            Tell::Dropped(kind, why) => self.shared.outlet.note_dropped(kind, &why),
        }
    }
}
