//! Decide, record, tell the Worker.

use std::rc::Rc;

use actix::{Actor, Addr, Context, Handler};
use sandfleet_events::{SandboxChange, Timestamp};

use super::{Phase, Request, SandboxCommand, SandboxRecord};
use crate::alarm::{Alarm, Sleeper};
use crate::journal::Batch;
use crate::term::Shared;
use crate::worker::{WorkerActor, WorkerCommand};

pub(crate) struct SandboxActor {
    /// Gone once the sandbox has ended or gone back to the Planner.
    record: Option<Box<SandboxRecord>>,
    worker: Addr<WorkerActor>,
    shared: Rc<Shared>,
    alarm: Alarm,
}

impl actix::Message for SandboxCommand {
    type Result = ();
}

impl Actor for SandboxActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.wake(self.shared.now(), ctx);
    }
}

impl Handler<SandboxCommand> for SandboxActor {
    type Result = ();

    fn handle(&mut self, command: SandboxCommand, ctx: &mut Context<Self>) {
        let (shared, now) = (Rc::clone(&self.shared), self.shared.now());
        match command {
            SandboxCommand::Report(report) => {
                self.decide(None, |record| record.decide_report(&report, &shared.settings, now));
            }
            SandboxCommand::Evict(reason) => self.decide(None, |record| record.decide_eviction(reason, now)),
            SandboxCommand::Request(request) => {
                self.decide(None, |record| record.decide_expiry(now));
                if self.record.is_none() {
                    self.worker.do_send(WorkerCommand::Missed(request));
                } else {
                    let action = request.action;
                    self.decide(Some(request), |record| {
                        Some(record.decide_action(action, &shared.settings, now))
                    });
                }
            }
        }
        self.set_alarm(now, ctx);
    }
}

impl Sleeper for SandboxActor {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn wake(&mut self, _: Timestamp, ctx: &mut Context<Self>) {
        let now = self.shared.now();
        self.decide(None, |record| record.decide_expiry(now));
        self.set_alarm(now, ctx);
    }
}

impl SandboxActor {
    pub fn spawn(record: Box<SandboxRecord>, worker: Addr<WorkerActor>, shared: &Rc<Shared>) -> Addr<Self> {
        Self { record: Some(record), worker, shared: Rc::clone(shared), alarm: Alarm::default() }.start()
    }

    fn set_alarm(&mut self, now: Timestamp, ctx: &mut Context<Self>) {
        self.wake_by(self.record.as_ref().and_then(|record| record.deadline()), now, ctx);
    }

    fn decide(
        &mut self,
        request: Option<Request>,
        rule: impl FnOnce(&SandboxRecord) -> Option<SandboxChange>,
    ) {
        let Some(record) = &mut self.record else { return };
        let Some(change) = rule(record) else { return };
        let event = record.record(change);
        let mut batch = Batch::default();
        batch.record(event.clone());
        if let Some(request) = request {
            batch.reply(request.reply, Ok(record.receipt(true)));
        }
        self.shared.record(batch);

        let unbound = self.record.take_if(|record| !matches!(record.phase, Phase::Bound(_)));
        let requeued = unbound.filter(|record| record.state().is_live());
        self.worker.do_send(WorkerCommand::Changed { event: Box::new(event), requeued });
    }
}
