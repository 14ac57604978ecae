//! Takes a Sandbox's commands. Between them, its Worker keeps it as [`Dormant`], and watches its deadline.

use std::sync::Arc;

use sandfleet_events::agent::RosterEntry;
use sandfleet_events::{ApiError, ErrorCode, SandboxChange, SandboxEvent, SandboxUid, Timestamp, TokenId};

use crate::records::sandbox::{BoundSandbox, SandboxRecord};
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::{SandboxCommand, WorkerCommand};
use crate::rules::commands::output::Output;
use crate::rules::commands::requests::{Action, Request};
use crate::rules::outages::RENEWAL_WINDOW;
use crate::rules::shared::Shared;
use crate::settings::Settings;

pub struct SandboxDecider {
    /// Gone once the sandbox has ended or gone back to the Planner.
    record: Option<Arc<SandboxRecord>>,
    is_unverified: bool,
    expiry: Expiry,
}

/// All that a Sandbox needs to go on.
pub struct Dormant {
    record: Arc<SandboxRecord>,
    /// After a restore the agent may have a later lease, so for now this one neither ends nor changes.
    is_unverified: bool,
    expiry: Expiry,
}

/// What this term knows of a lease, beside its deadline.
#[derive(Clone, Copy)]
enum Expiry {
    /// The lease was granted at this time, or `MIN` if by an earlier leader.
    Granted(Timestamp),
    /// The lease ran out in an outage. The agent keeps the sandbox frozen, and it can be renewed until this time.
    InGrace(Timestamp),
}

impl Dormant {
    pub fn just_bound(record: SandboxRecord) -> Self {
        let expiry = Expiry::Granted(record.binding().map_or(Timestamp::MIN, |binding| binding.bound_at));
        Self { record: Arc::new(record), is_unverified: false, expiry }
    }

    /// For a sandbox that an earlier leader bound to `worker`.
    pub fn inherited(record: Arc<SandboxRecord>, worker: &WorkerRecord) -> Self {
        Self { record, is_unverified: worker.is_unverified, expiry: Expiry::Granted(Timestamp::MIN) }
    }

    pub fn uid(&self) -> SandboxUid {
        self.record.uid
    }

    /// When the Sandbox must be told that it is [`SandboxCommand::Due`].
    pub fn due(&self) -> Option<Timestamp> {
        let due = match self.expiry {
            Expiry::Granted(_) => self.record.deadline(),
            Expiry::InGrace(until) => Some(until),
        };
        due.filter(|_| !self.is_unverified)
    }
}

impl From<Dormant> for SandboxDecider {
    fn from(Dormant { record, is_unverified, expiry }: Dormant) -> Self {
        Self { record: Some(record), is_unverified, expiry }
    }
}

impl SandboxDecider {
    /// None once the sandbox has left its worker.
    pub fn dormant(&self) -> Option<Dormant> {
        Some(Dormant { record: self.record.clone()?, is_unverified: self.is_unverified, expiry: self.expiry })
    }

    /// All that it tells is for its Worker.
    pub fn decide(
        &mut self,
        command: SandboxCommand,
        shared: &Shared,
        now: Timestamp,
    ) -> Output<WorkerCommand> {
        let settings = &shared.settings();
        let mut step = Step { sandbox: self, shared, settings, now, output: Output::default() };
        match command {
            SandboxCommand::Request(request) => step.answer(request),
            SandboxCommand::Report(report) => {
                step.follow(|bound| bound.decide_report(&report, settings, now));
                step.follow(|bound| bound.decide_limit(&report, now));
            }
            SandboxCommand::Evict(reason) => step.follow(|bound| Some(bound.decide_eviction(reason, now))),
            // A server of revision 1 would hold the missed start against the worker.
            SandboxCommand::StartMissed if shared.view.revision() < 2 => {}
            SandboxCommand::StartMissed => step.follow(|bound| bound.decide_missed_start()),
            SandboxCommand::Preempt(by, priority) => {
                step.follow(|bound| Some(bound.decide_preemption(by, priority, now)));
            }
            SandboxCommand::Adopt(entry) => step.adopt_lease(&entry),
            SandboxCommand::Verified => step.trust_lease(),
            SandboxCommand::Due => step.expire_if_due(),
        }
        step.output
    }
}

struct Step<'a> {
    sandbox: &'a mut SandboxDecider,
    shared: &'a Shared,
    settings: &'a Settings,
    now: Timestamp,
    output: Output<WorkerCommand>,
}

impl Step<'_> {
    fn bound(&self) -> Option<BoundSandbox<'_>> {
        self.sandbox.record.as_ref()?.as_bound()
    }

    fn follow(&mut self, rule: impl FnOnce(BoundSandbox<'_>) -> Option<SandboxChange>) {
        if let Some(change) = self.bound().and_then(rule) {
            self.record(change, None);
        }
    }

    fn adopt_lease(&mut self, entry: &RosterEntry) {
        let change = self.bound().and_then(|bound| bound.decide_adoption(entry, self.settings, self.now));
        if let (Some(record), Some(change)) = (&mut self.sandbox.record, change) {
            // The agent never goes back to a lower version.
            Arc::make_mut(record).version = record.version.max(entry.version);
            self.record(change, None);
        }
    }

    /// Nobody could renew the lease while its worker was unverified.
    fn trust_lease(&mut self) {
        self.sandbox.is_unverified = false;
        let has_lapsed = |bound: BoundSandbox<'_>| {
            bound.lease.deadline <= self.now
                && bound.decide_expiry(self.settings, true, self.now).ending().is_some()
        };
        if self.bound().is_some_and(has_lapsed) {
            self.sandbox.expiry = Expiry::InGrace(self.now + RENEWAL_WINDOW);
        }
    }

    fn expire_if_due(&mut self) {
        let now = self.now;
        let Some(bound) =
            self.bound().filter(|bound| !self.sandbox.is_unverified && bound.lease.deadline <= now)
        else {
            return;
        };
        let (granted_at, was_in_grace) = match self.sandbox.expiry {
            Expiry::Granted(at) => (at, false),
            Expiry::InGrace(until) if now < until => return,
            Expiry::InGrace(_) => (Timestamp::MIN, true),
        };
        let change = bound.decide_expiry(self.settings, was_in_grace, now);
        let grace = self.shared.outages.grace(granted_at, bound.lease.deadline, now);
        match grace.or_else(|| self.grace_if_locked_out(bound)).filter(|_| change.ending().is_some()) {
            Some(until) => self.sandbox.expiry = Expiry::InGrace(until),
            None => self.record(change, None),
        }
    }

    /// For a tenant that cannot get in, the outage is not over. The agent keeps the sandbox for `max_outage`.
    fn grace_if_locked_out(&self, bound: BoundSandbox<'_>) -> Option<Timestamp> {
        let until = (self.now + RENEWAL_WINDOW).min(bound.lease.deadline + self.settings.leases.max_outage);
        (self.now < until && self.settings.hints.locked_out.contains(&bound.record.key.tenant))
            .then_some(until)
    }

    fn answer(&mut self, request: Request) {
        self.expire_if_due();
        let Some(bound) = self.bound() else { return self.output.tells.push(WorkerCommand::Missed(request)) };
        let mut receipt = bound.record.receipt(false);
        let change = if self.sandbox.is_unverified && matches!(request.action, Action::Change { .. }) {
            let message = format!(
                "the worker of sandbox {} has not reported since the restore: try again",
                receipt.key
            );
            Err(ApiError::new(ErrorCode::SandboxUnreachable, message))
        } else {
            bound.decide_action(request.action, self.settings, self.now)
        };
        let answer = change.map(|change| {
            if let Some(change) = change {
                receipt.version += 1;
                receipt.is_new = true;
                self.record(change, request.reply.caller.token.clone());
            }
            receipt
        });
        self.output.batch.reply(request.reply, answer);
    }

    fn record(&mut self, change: SandboxChange, asked_by: Option<TokenId>) {
        let Some(record) = &mut self.sandbox.record else { return };
        let deadline = record.deadline();
        let event = SandboxEvent { asked_by, ..Arc::make_mut(record).record(change) };
        if record.deadline().is_some_and(|new| Some(new) != deadline) {
            self.sandbox.expiry = Expiry::Granted(self.now);
        }
        self.output.batch.record(event.clone());

        let unbound = self.sandbox.record.take_if(|record| record.as_bound().is_none());
        let requeued =
            unbound.filter(|record| record.state().is_live()).map(Arc::unwrap_or_clone).map(Box::new);
        self.output.tells.push(WorkerCommand::Changed { event: Box::new(event), requeued });
    }
}
