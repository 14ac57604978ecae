//! Decide, record, tell the Worker.
//!
//! A Sandbox runs only while it has mail. In between, its Worker keeps its state and watches its deadline.

use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, Addr, Context, Handler};
use sandfleet_events::{ApiError, ErrorCode, SandboxChange, SandboxEvent, Timestamp, TokenId};

use super::{Action, Phase, Request, SandboxCommand, SandboxRecord};
use crate::RENEWAL_WINDOW;
use crate::journal::Batch;
use crate::term::Shared;
use crate::worker::{Resting, WorkerActor, WorkerCommand};

pub(crate) struct SandboxActor {
    /// Gone once the sandbox has ended or gone back to the Planner.
    record: Option<Arc<SandboxRecord>>,
    is_doubted: bool,
    expiry: Expiry,
    commands: u64,
    worker: Addr<WorkerActor>,
    shared: Rc<Shared>,
}

/// All that a Sandbox needs to go on.
pub(crate) struct Dormant {
    pub record: Arc<SandboxRecord>,
    /// After a restore its agent may have a later lease, so for now its own neither ends nor changes.
    pub is_doubted: bool,
    pub expiry: Expiry,
}

/// What this term knows of a lease, beside its deadline.
#[derive(Clone, Copy)]
pub(crate) enum Expiry {
    /// It was granted at this time, or `MIN` if by an earlier leader.
    Granted(Timestamp),
    /// It ran out in an outage. Its agent keeps it frozen, and it can be renewed until this time.
    Reprieved(Timestamp),
}

impl Dormant {
    /// When it must be told that it is [`SandboxCommand::Due`].
    pub fn due(&self) -> Option<Timestamp> {
        let due = match self.expiry {
            Expiry::Granted(_) => self.record.deadline(),
            Expiry::Reprieved(until) => Some(until),
        };
        due.filter(|_| !self.is_doubted)
    }
}

impl actix::Message for SandboxCommand {
    type Result = ();
}

impl Actor for SandboxActor {
    type Context = Context<Self>;
}

impl Handler<SandboxCommand> for SandboxActor {
    type Result = ();

    fn handle(&mut self, command: SandboxCommand, _: &mut Context<Self>) {
        let (settings, now) = (&self.shared.settings(), self.shared.now());
        match (command, self.record.as_deref()) {
            (SandboxCommand::Request(request), _) => self.answer(request, now),
            (SandboxCommand::Report(report), Some(record)) => {
                self.record(record.decide_report(&report, settings, now));
                self.record(self.record.as_ref().and_then(|record| record.decide_strain(&report, now)));
            }
            (SandboxCommand::Evict(reason), Some(record)) => self.record(record.decide_eviction(reason, now)),
            // A server of revision 1 would hold it against the worker.
            (SandboxCommand::StartMissed, _) if self.shared.view.revision() < 2 => {}
            (SandboxCommand::StartMissed, Some(record)) => self.record(record.decide_missed_start()),
            (SandboxCommand::Preempt(by, priority), Some(record)) => {
                self.record(record.decide_preemption(by, priority, now))
            }
            (SandboxCommand::Adopt(entry), Some(record)) => {
                let change = record.decide_adoption(&entry, settings, now);
                if let Some(record) = self.record.as_mut().filter(|_| change.is_some()) {
                    // The agent never goes back to a lower version.
                    Arc::make_mut(record).version = record.version.max(entry.version);
                }
                self.record(change);
            }
            (SandboxCommand::Verified, _) => self.trust_lease(now),
            (SandboxCommand::Due, _) => self.expire_if_due(now),
            (_, None) => {}
        }
        self.offer_to_rest();
    }
}

impl SandboxActor {
    pub fn spawn(state: Dormant, worker: Addr<WorkerActor>, shared: &Rc<Shared>) -> Addr<Self> {
        let Dormant { record, is_doubted, expiry } = state;
        Self { record: Some(record), is_doubted, expiry, commands: 0, worker, shared: Rc::clone(shared) }
            .start()
    }

    fn offer_to_rest(&mut self) {
        self.commands += 1;
        if let Some(record) = self.record.clone() {
            let state = Dormant { record, is_doubted: self.is_doubted, expiry: self.expiry };
            self.worker.do_send(Resting { state, commands: self.commands });
        }
    }

    /// Nobody could renew it while it was in doubt.
    fn trust_lease(&mut self, now: Timestamp) {
        self.is_doubted = false;
        let is_lapsed = |record: &SandboxRecord| {
            record.deadline() <= Some(now)
                && record.decide_expiry(&self.shared.settings(), true, now).ending().is_some()
        };
        if self.record.as_deref().is_some_and(is_lapsed) {
            self.expiry = Expiry::Reprieved(now + RENEWAL_WINDOW);
        }
    }

    fn expire_if_due(&mut self, now: Timestamp) {
        let Some(record) = self.record.as_ref().filter(|_| !self.is_doubted) else { return };
        let Some(deadline) = record.deadline().filter(|&deadline| deadline <= now) else { return };
        let (granted_at, was_reprieved) = match self.expiry {
            Expiry::Granted(at) => (at, false),
            Expiry::Reprieved(until) if now < until => return,
            Expiry::Reprieved(_) => (Timestamp::MIN, true),
        };
        let change = record.decide_expiry(&self.shared.settings(), was_reprieved, now);
        let reprieve = self.shared.outages.reprieve(granted_at, deadline, now);
        match reprieve
            .or_else(|| self.shared.settings().reprieve_if_locked_out(&record.key.tenant, deadline, now))
        {
            Some(until) if change.ending().is_some() => self.expiry = Expiry::Reprieved(until),
            _ => self.record(Some(change)),
        }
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
        let deadline = record.deadline();
        let event = SandboxEvent { asked_by, ..Arc::make_mut(record).record(change) };
        if record.deadline().is_some_and(|new| Some(new) != deadline) {
            self.expiry = Expiry::Granted(self.shared.now());
        }
        self.shared.record(Batch::of(event.clone()));

        let unbound = self.record.take_if(|record| !matches!(record.phase, Phase::Bound(_)));
        let requeued =
            unbound.filter(|record| record.state().is_live()).map(Arc::unwrap_or_clone).map(Box::new);
        self.worker.do_send(WorkerCommand::Changed { event: Box::new(event), requeued });
    }
}
