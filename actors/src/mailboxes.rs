//! The actors of one term. Each gives its commands to its decider, hands the events to the Journal, and then tells
//! the others. No decision is made here.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, WrapFuture};
use futures::FutureExt;
use futures::future::ready;
use sandfleet_events::{PoolId, SandboxUid, Timestamp, WorkerId, WorkerUid};
use sandfleet_model::deciders::{
    Batch, Dormant, NewWorkerActor, Output, PlannerCommand, PlannerDecider, PlannerTell, RegionCommand,
    RegionDecider, RegionTell, SandboxCommand, SandboxDecider, Shared, WorkerCommand, WorkerDecider,
    WorkerTell,
};
use sandfleet_model::{Expansion, SandboxRecord, Settings, WorkerMap, WorkerRecord};

use crate::alarm::{Alarm, Sleeper};
use crate::clock::Clock;
use crate::dormant::{Resting, Sandboxes};
use crate::expander::RemoteExpander;
use crate::journal::backlog::Backlog;
use crate::journal::outlet::Outlet;
use crate::journal::writer::{Journal, Write};
use crate::pacer::ExpiryPacer;

/// A command of the model, as actix carries it.
pub(crate) struct Mail<Command>(pub Command);

impl<Command> actix::Message for Mail<Command> {
    type Result = ();
}

/// What the actors of one term have in common. They all run on one thread.
pub(crate) struct TermContext {
    pub shared: Rc<Shared>,
    pub clock: Arc<dyn Clock>,
    pub outlet: Arc<dyn Outlet>,
    pub expander: Option<Arc<dyn RemoteExpander>>,
    pub pacer: ExpiryPacer,
    pub backlog: Rc<RefCell<Backlog>>,
    pub journal: Addr<Journal>,
}

impl TermContext {
    /// Call it before another actor is told, so that the log's order follows cause and effect.
    fn record(&self, batch: Batch) {
        if !batch.is_empty() && self.backlog.borrow_mut().add(batch) {
            self.journal.do_send(Write);
        }
    }

    fn tell_after_commit(&self, region: Addr<RegionActor>, command: RegionCommand) {
        let mut batch = Batch::default();
        batch.after_commit(move || region.do_send(Mail(command)));
        self.record(batch);
    }
}

pub(crate) struct RegionActor {
    decider: RegionDecider,
    planners: HashMap<PoolId, Addr<PlannerActor>>,
    workers: HashMap<WorkerId, Addr<WorkerActor>>,
    term: Rc<TermContext>,
    alarm: Alarm,
}

impl RegionActor {
    /// Spawns the Region, and every other actor that the view calls for.
    pub fn spawn(term: Rc<TermContext>) -> Addr<Self> {
        Self::create(|ctx| {
            let mut decider = RegionDecider::new(Rc::clone(&term.shared), term.clock.now());
            let output = decider.begin();
            let mut region = Self {
                decider,
                planners: HashMap::new(),
                workers: HashMap::new(),
                term,
                alarm: Alarm::default(),
            };
            region.carry_out(output, ctx);
            region
        })
    }

    fn carry_out(&mut self, output: Output<RegionTell>, ctx: &Context<Self>) {
        self.term.record(output.batch);
        for tell in output.tells {
            match tell {
                RegionTell::StartPlanner(pool) => {
                    self.planners.insert(pool.clone(), PlannerActor::spawn(pool, ctx.address(), &self.term));
                }
                RegionTell::StopPlanner(pool) => drop(self.planners.remove(&pool)),
                RegionTell::Planner(pool, command) => self.planners[&pool].do_send(Mail(command)),
                RegionTell::StartWorker(worker) => {
                    let NewWorkerActor { id, uid, pool, record, sandboxes, joined } = *worker;
                    let planner = &self.planners[&pool];
                    let address =
                        WorkerActor::spawn(record, sandboxes, planner.clone(), ctx.address(), &self.term);
                    planner.do_send(Mail(WorkerAddress { uid, address: address.clone() }));
                    planner.do_send(Mail(joined));
                    self.workers.insert(id, address);
                }
                RegionTell::ForgetWorker(id) => drop(self.workers.remove(&id)),
                RegionTell::Worker(id, command) => self.workers[&id].do_send(Mail(command)),
                RegionTell::AfterCommit(command) => self.term.tell_after_commit(ctx.address(), command),
                RegionTell::Dropped(kind, why) => self.term.outlet.note_dropped(kind, &why),
            }
        }
    }
}

impl Actor for RegionActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.begin(ctx, |actor, ctx| actor.wake(actor.term.clock.now(), ctx));
    }
}

impl Handler<Mail<RegionCommand>> for RegionActor {
    type Result = ();

    fn handle(&mut self, Mail(command): Mail<RegionCommand>, ctx: &mut Context<Self>) {
        let output = self.decider.decide(command, self.term.clock.now());
        self.carry_out(output, ctx);
    }
}

impl Sleeper for RegionActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, _: Timestamp, ctx: &mut Context<Self>) {
        let now = self.term.clock.now();
        let output = self.decider.wake(now);
        self.carry_out(output, ctx);
        self.wake_by(Some(self.decider.next_wake()), now, ctx);
    }
}

struct PlannerActor {
    decider: PlannerDecider,
    workers: WorkerMap<Addr<WorkerActor>>,
    region: Addr<RegionActor>,
    term: Rc<TermContext>,
    alarm: Alarm,
}

/// Comes just before the worker's `Joined`.
struct WorkerAddress {
    uid: WorkerUid,
    address: Addr<WorkerActor>,
}

impl PlannerActor {
    fn spawn(pool: PoolId, region: Addr<RegionActor>, term: &Rc<TermContext>) -> Addr<Self> {
        let decider = PlannerDecider::new(pool, &term.shared);
        Self {
            decider,
            workers: WorkerMap::default(),
            region,
            term: Rc::clone(term),
            alarm: Alarm::default(),
        }
        .start()
    }

    fn carry_out(&mut self, output: Output<PlannerTell>, now: Timestamp, ctx: &mut Context<Self>) {
        self.term.record(output.batch);
        for tell in output.tells {
            match tell {
                PlannerTell::Region(command) => self.region.do_send(Mail(command)),
                PlannerTell::RegionAfterCommit(command) => {
                    self.term.tell_after_commit(self.region.clone(), command)
                }
                PlannerTell::Worker(uid, command) => self.workers[&uid].do_send(Mail(command)),
                PlannerTell::ForgetWorker(uid) => drop(self.workers.remove(&uid)),
                PlannerTell::AskExpander(options) => self.ask_expander(options, ctx),
            }
        }
        self.wake_by(self.decider.next_wake(), now, ctx);
    }

    /// Claims are placed while the answer is awaited.
    fn ask_expander(&self, options: Vec<Expansion>, ctx: &mut Context<Self>) {
        let answer = match &self.term.expander {
            Some(expander) => expander.best(self.decider.pool(), options),
            None => ready(Err("the server's settings have no [expander.grpc]".to_owned())).boxed(),
        };
        let advised = answer.into_actor(self);
        ctx.spawn(advised.map(|answer, actor, ctx| actor.handle(Mail(PlannerCommand::Advised(answer)), ctx)));
    }
}

impl Actor for PlannerActor {
    type Context = Context<Self>;
}

impl Handler<Mail<PlannerCommand>> for PlannerActor {
    type Result = ();

    fn handle(&mut self, Mail(command): Mail<PlannerCommand>, ctx: &mut Context<Self>) {
        let now = self.term.clock.now();
        let output = self.decider.decide(command, now);
        self.carry_out(output, now, ctx);
    }
}

impl Handler<Mail<WorkerAddress>> for PlannerActor {
    type Result = ();

    fn handle(&mut self, Mail(worker): Mail<WorkerAddress>, _: &mut Context<Self>) {
        self.workers.insert(worker.uid, worker.address);
    }
}

impl Sleeper for PlannerActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, _: Timestamp, ctx: &mut Context<Self>) {
        let now = self.term.clock.now();
        let output = self.decider.wake(now);
        self.carry_out(output, now, ctx);
    }
}

struct WorkerActor {
    decider: WorkerDecider,
    sandboxes: Sandboxes<Addr<SandboxActor>>,
    planner: Addr<PlannerActor>,
    region: Addr<RegionActor>,
    term: Rc<TermContext>,
    alarm: Alarm,
}

impl WorkerActor {
    fn spawn(
        record: WorkerRecord,
        bound: Vec<Arc<SandboxRecord>>,
        planner: Addr<PlannerActor>,
        region: Addr<RegionActor>,
        term: &Rc<TermContext>,
    ) -> Addr<Self> {
        let decider = WorkerDecider::new(record, &bound, &term.shared.settings(), term.clock.now());
        let mut sandboxes = Sandboxes::default();
        for sandbox in bound {
            sandboxes.keep(Dormant::inherited(sandbox, decider.record()));
        }
        Self { decider, sandboxes, planner, region, term: Rc::clone(term), alarm: Alarm::default() }.start()
    }

    fn step(
        &mut self,
        ctx: &mut Context<Self>,
        decide: impl FnOnce(&mut WorkerDecider, &Settings, Timestamp) -> Output<WorkerTell>,
    ) {
        let now = self.term.clock.now();
        let output = decide(&mut self.decider, &self.term.shared.settings(), now);
        self.term.record(output.batch);
        for tell in output.tells {
            match tell {
                WorkerTell::Region(command) => self.region.do_send(Mail(command)),
                WorkerTell::Planner(command) => self.planner.do_send(Mail(command)),
                WorkerTell::Spawn(sandbox) => self.sandboxes.keep(Dormant::just_bound(*sandbox)),
                WorkerTell::Sandbox(uid, command) => self.tell_sandbox(uid, command, ctx),
                WorkerTell::Forget(uid) => self.sandboxes.forget(uid),
                WorkerTell::Dropped(kind, why) => self.term.outlet.note_dropped(kind, &why),
            }
        }
        self.wake_by(self.decider.next_wake().into_iter().chain(self.sandboxes.next_due()).min(), now, ctx);
    }

    fn tell_sandbox(&mut self, uid: SandboxUid, command: SandboxCommand, ctx: &Context<Self>) {
        let spawn = |state: Dormant| {
            SandboxActor {
                decider: state.into(),
                commands: 0,
                worker: ctx.address(),
                term: Rc::clone(&self.term),
            }
            .start()
        };
        self.sandboxes.address_for_one_command(uid, spawn).do_send(Mail(command));
    }
}

impl Actor for WorkerActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.begin(ctx, |actor, ctx| actor.step(ctx, WorkerDecider::begin));
    }
}

impl Handler<Mail<WorkerCommand>> for WorkerActor {
    type Result = ();

    fn handle(&mut self, Mail(command): Mail<WorkerCommand>, ctx: &mut Context<Self>) {
        self.step(ctx, |decider, settings, now| decider.decide(command, settings, now));
    }
}

impl Handler<Mail<Resting>> for WorkerActor {
    type Result = ();

    fn handle(&mut self, Mail(resting): Mail<Resting>, ctx: &mut Context<Self>) {
        let due = resting.state.due();
        self.sandboxes.let_rest(resting);
        if due.is_some() {
            self.wake_by(due, self.term.clock.now(), ctx);
        }
    }
}

impl Sleeper for WorkerActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, due: Timestamp, ctx: &mut Context<Self>) {
        for uid in self.sandboxes.take_turn(self.term.clock.now(), &self.term.pacer) {
            self.tell_sandbox(uid, SandboxCommand::Due, ctx);
        }
        self.step(ctx, |decider, settings, now| decider.wake(due, settings, now));
    }
}

/// Runs only while it has mail.
struct SandboxActor {
    decider: SandboxDecider,
    commands: u64,
    worker: Addr<WorkerActor>,
    term: Rc<TermContext>,
}

impl Actor for SandboxActor {
    type Context = Context<Self>;
}

impl Handler<Mail<SandboxCommand>> for SandboxActor {
    type Result = ();

    fn handle(&mut self, Mail(command): Mail<SandboxCommand>, _: &mut Context<Self>) {
        let Output { batch, tells } = self.decider.decide(command, &self.term.shared, self.term.clock.now());
        self.term.record(batch);
        for command in tells {
            self.worker.do_send(Mail(command));
        }
        self.commands += 1;
        if let Some(state) = self.decider.dormant() {
            self.worker.do_send(Mail(Resting { state, commands: self.commands }));
        }
    }
}
