//! Decide, record, tell the Worker.

use std::rc::Rc;

use actix::{Actor, Addr, Context, Handler};
use sandfleet_events::{ApiError, ErrorCode, SandboxChange, SandboxEvent, Timestamp, TokenId};

use super::{Action, Phase, Request, SandboxCommand, SandboxRecord};
use crate::alarm::{Alarm, Sleeper};
use crate::journal::Batch;
use crate::term::Shared;
use crate::worker::{WorkerActor, WorkerCommand};

pub(crate) struct SandboxActor {
    /// Gone once the sandbox has ended or gone back to the Planner.
    record: Option<Box<SandboxRecord>>,
    /// After a restore its agent may have a later lease, so for now its own neither ends nor changes.
    is_doubted: bool,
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
        self.begin(ctx, |actor, ctx| actor.wake(actor.shared.now(), ctx));
    }
}

impl Handler<SandboxCommand> for SandboxActor {
    type Result = ();

    fn handle(&mut self, command: SandboxCommand, ctx: &mut Context<Self>) {
        let (settings, now) = (&self.shared.settings(), self.shared.now());
        match (command, self.record.as_deref()) {
            (SandboxCommand::Request(request), _) => self.answer(request, now),
            (SandboxCommand::Report(report), Some(record)) => {
                self.record(record.decide_report(&report, settings, now));
                self.record(self.record.as_ref().and_then(|record| record.decide_strain(&report, now)));
            }
            (SandboxCommand::Evict(reason), Some(record)) => self.record(record.decide_eviction(reason, now)),
            (SandboxCommand::Preempt(by, priority), Some(record)) => {
                self.record(record.decide_preemption(by, priority, now))
            }
            (SandboxCommand::Adopt(entry), Some(record)) => {
                let change = record.decide_adoption(&entry, settings, now);
                if let Some(record) = self.record.as_mut().filter(|_| change.is_some()) {
                    // The agent never goes back to a lower version.
                    record.version = record.version.max(entry.version);
                }
                self.record(change);
            }
            (SandboxCommand::Verified, _) => self.is_doubted = false,
            (_, None) => {}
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
        self.expire_if_due(now);
        self.set_alarm(now, ctx);
    }
}

impl SandboxActor {
    pub fn spawn(
        record: Box<SandboxRecord>,
        is_doubted: bool,
        worker: Addr<WorkerActor>,
        shared: &Rc<Shared>,
    ) -> Addr<Self> {
        Self { record: Some(record), is_doubted, worker, shared: Rc::clone(shared), alarm: Alarm::default() }
            .start()
    }

    fn set_alarm(&mut self, now: Timestamp, ctx: &mut Context<Self>) {
        let deadline = self.record.as_ref().and_then(|record| record.deadline());
        self.wake_by(deadline.filter(|_| !self.is_doubted), now, ctx);
    }

    fn expire_if_due(&mut self, now: Timestamp) {
        if self.is_doubted {
            return;
        }
        self.record(
            self.record.as_ref().and_then(|record| record.decide_expiry(&self.shared.settings(), now)),
        );
    }

    fn answer(&mut self, request: Request, now: Timestamp) {
        self.expire_if_due(now);
        let Some(record) = &self.record else { return self.worker.do_send(WorkerCommand::Missed(request)) };
        if self.is_doubted && matches!(request.action, Action::Change { .. }) {
            let message =
                format!("the worker of sandbox {} has not reported since the restore: try again", record.key);
            return self
                .shared
                .answer(request.reply, Err(ApiError::new(ErrorCode::SandboxUnreachable, message)));
        }
        let change = record.decide_action(request.action, &self.shared.settings(), now);
        let mut receipt = record.receipt(false);
        let answer = change.map(|change| {
            if change.is_some() {
                (receipt.version, receipt.is_new) = (receipt.version + 1, true);
            }
            self.record_for(request.reply.caller.token.clone(), change);
            receipt
        });
        self.shared.answer(request.reply, answer);
    }

    fn record(&mut self, change: Option<SandboxChange>) {
        self.record_for(None, change);
    }

    fn record_for(&mut self, asked_by: Option<TokenId>, change: Option<SandboxChange>) {
        let (Some(record), Some(change)) = (&mut self.record, change) else { return };
        let event = SandboxEvent { asked_by, ..record.record(change) };
        self.shared.record(Batch::of(event.clone()));

        let unbound = self.record.take_if(|record| !matches!(record.phase, Phase::Bound(_)));
        let requeued = unbound.filter(|record| record.state().is_live());
        self.worker.do_send(WorkerCommand::Changed { event: Box::new(event), requeued });
    }
}
