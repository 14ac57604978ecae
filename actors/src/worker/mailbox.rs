//! Decide, record, tell.

use std::rc::Rc;

use actix::{Actor, Addr, AsyncContext, Context, Handler};
use sandfleet_events::{SandboxState, Timestamp};

use super::step::{Memory, Step, Tell};
use super::{WorkerCommand, WorkerRecord};
use crate::alarm::{Alarm, Sleeper};
use crate::planner::PlannerActor;
use crate::region::RegionActor;
use crate::sandbox::SandboxActor;
use crate::term::Shared;
use crate::{SandboxRecord, UidMap};

pub(crate) struct WorkerActor {
    record: WorkerRecord,
    memory: Memory,
    sandboxes: UidMap<Addr<SandboxActor>>,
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

impl Sleeper for WorkerActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, due: Timestamp, ctx: &mut Context<Self>) {
        self.step(ctx, |step| step.wake(due));
    }
}

impl WorkerActor {
    /// Spawns the Worker, and a Sandbox for each of its `bound` sandboxes.
    pub fn spawn(
        record: WorkerRecord,
        bound: impl IntoIterator<Item = SandboxRecord>,
        planner: Addr<PlannerActor>,
        region: Addr<RegionActor>,
        shared: &Rc<Shared>,
    ) -> Addr<Self> {
        Self::create(|ctx| {
            let (mut memory, mut sandboxes) = (Memory::new(shared.now()), UidMap::default());
            let settings = shared.settings();

            for sandbox in bound {
                if sandbox.state() == SandboxState::Starting {
                    memory.prepare_start(&sandbox, &settings);
                }
                sandboxes.insert(
                    sandbox.uid,
                    SandboxActor::spawn(Box::new(sandbox), record.is_unverified, ctx.address(), shared),
                );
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
        self.wake_by(next_wake, now, ctx);
    }

    fn tell(&mut self, tell: Tell, ctx: &Context<Self>) {
        match tell {
            Tell::Spawn(sandbox) => {
                self.sandboxes
                    .insert(sandbox.uid, SandboxActor::spawn(sandbox, false, ctx.address(), &self.shared));
            }
            Tell::Sandbox(uid, command) => self.sandboxes[&uid].do_send(command),
            Tell::Forget(uid) => drop(self.sandboxes.remove(&uid)),
            Tell::Planner(command) => self.planner.do_send(command),
            Tell::Region(command) => self.region.do_send(command),
            Tell::Dropped(kind, why) => self.shared.outlet.note_dropped(kind, &why),
        }
    }
}
