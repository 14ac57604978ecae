//! Takes a Sandbox's commands. Between them, its Worker keeps it as [`Dormant`], and watches its deadline.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{Report, RosterEntry};
use sandfleet_events::{
    ApiError, Ending, ErrorCode, Move, Reason, SandboxChange, SandboxEvent, SandboxState, SandboxUid,
    Timestamp, TokenId,
};

use super::facts::{Facts, Timer};
use crate::errors::{cannot_move, may_run_elsewhere};
use crate::records::lease::LeasePhase;
use crate::records::sandbox::{BoundSandbox, Receipt, SandboxRecord, ending};
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::{SandboxCommand, WorkerCommand};
use crate::rules::commands::notices::Drain;
use crate::rules::commands::output::Output;
use crate::rules::commands::requests::{Action, LeaseChange, Reply, Request};
use crate::rules::outages::RENEWAL_WINDOW;
use crate::rules::shared::Shared;
use crate::settings::Settings;

const AGENTS_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct SandboxDecider {
    /// Gone once the sandbox has left its worker.
    record: Option<Arc<SandboxRecord>>,
    memory: Memory,
}

/// All that a Sandbox needs to go on.
pub struct Dormant {
    record: Arc<SandboxRecord>,
    memory: Memory,
}

/// What a Sandbox knows that is not logged.
#[derive(Clone)]
struct Memory {
    /// After a restore the agent may have a later lease, so for now this one neither ends nor changes.
    is_unverified: bool,
    expiry: Expiry,
    drain: Option<Arc<Drain>>,
    /// When its pause, its save or its worker's drain calls for a next step.
    next_step_at: Timestamp,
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
        let memory = Memory { is_unverified: false, expiry, drain: None, next_step_at: Timestamp::MAX };
        Self { record: Arc::new(record), memory }
    }

    /// For a sandbox that an earlier leader bound to `worker`.
    pub fn inherited(record: Arc<SandboxRecord>, worker: &WorkerRecord) -> Self {
        let may_have_step = record.state() == SandboxState::Paused || record.is_moving();
        let memory = Memory {
            is_unverified: worker.is_unverified,
            expiry: Expiry::Granted(Timestamp::MIN),
            drain: None,
            next_step_at: if may_have_step { Timestamp::MIN } else { Timestamp::MAX },
        };
        Self { record, memory }
    }

    pub fn uid(&self) -> SandboxUid {
        self.record.uid
    }

    /// When the Sandbox must be told that it is [`SandboxCommand::Due`].
    pub fn due(&self) -> Option<Timestamp> {
        let due = match self.memory.expiry {
            Expiry::Granted(_) => self.record.deadline()?,
            Expiry::InGrace(until) => until,
        };
        (!self.memory.is_unverified).then_some(due.min(self.memory.next_step_at))
    }
}

impl From<Dormant> for SandboxDecider {
    fn from(Dormant { record, memory }: Dormant) -> Self {
        Self { record: Some(record), memory }
    }
}

impl SandboxDecider {
    /// None once the sandbox has left its worker.
    pub fn dormant(&self) -> Option<Dormant> {
        Some(Dormant { record: self.record.clone()?, memory: self.memory.clone() })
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
            SandboxCommand::Report(report) => step.read(&report),
            SandboxCommand::Evict(reason) => {
                step.follow(|bound, facts| Some(bound.decide_eviction(reason, facts)))
            }
            SandboxCommand::Drain(drain) => step.sandbox.memory.drain = drain,
            SandboxCommand::Hibernate => step.hibernate(),
            SandboxCommand::Move(to, reply) => step.start_move(to, reply),
            // A server of revision 1 would hold the missed start against the worker.
            SandboxCommand::StartMissed if shared.view.revision() < 2 => {}
            SandboxCommand::StartMissed => step.follow(|bound, _| bound.decide_missed_start()),
            SandboxCommand::Preempt(by) => {
                step.follow(|bound, facts| Some(bound.decide_preemption(&by, facts)));
            }
            SandboxCommand::Adopt(entry) => step.adopt_lease(&entry),
            SandboxCommand::EgressInForce(changed_at) => {
                step.follow(|bound, _| bound.decide_egress_confirmation(changed_at))
            }
            SandboxCommand::AdoptEgress(policy) => {
                step.follow(|bound, facts| bound.decide_egress_adoption(*policy, facts))
            }
            SandboxCommand::Verified => step.trust_lease(),
            SandboxCommand::Due => step.catch_up(),
        }
        step.settle();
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

    /// None if the sandbox has left its worker.
    fn ask<T>(&self, rule: impl FnOnce(BoundSandbox<'_>, &Facts<'_>) -> T) -> Option<T> {
        let drain = self.sandbox.memory.drain.as_deref();
        let facts =
            Facts { settings: self.settings, now: self.now, drain, new_uid: &|| self.shared.new_uid() };
        Some(rule(self.bound()?, &facts))
    }

    fn follow(&mut self, rule: impl FnOnce(BoundSandbox<'_>, &Facts<'_>) -> Option<SandboxChange>) {
        if let Some(change) = self.ask(rule).flatten() {
            self.record(change, None);
        }
    }

    /// Whether the sandbox must stay as it is, since another worker may turn out to run it.
    fn awaits_agents(&self) -> bool {
        self.settings.hints.awaits_agents
            && self
                .bound()
                .is_some_and(|bound| bound.record.may_be_stale(self.settings.milestones.restored_at))
    }

    /// Takes every step that follows from the record and the time.
    fn settle(&mut self) {
        if self.awaits_agents() {
            self.sandbox.memory.next_step_at = self.now + AGENTS_POLL_INTERVAL;
            return;
        }
        while !self.sandbox.memory.is_unverified {
            let mut timer = Timer::new(self.now);
            let change = self.ask(|bound, facts| bound.next_step(facts, &mut timer)).flatten();
            self.sandbox.memory.next_step_at = timer.next;
            let Some(change) = change else { return };
            self.record(change, None);
        }
    }

    /// A timer may be late, and nothing may be granted that it would have prevented.
    fn catch_up(&mut self) {
        self.settle();
        self.expire_if_due();
    }

    fn read(&mut self, report: &Report) {
        if self.bound().is_none_or(|bound| bound.is_stale(report)) {
            return;
        }
        self.follow(|bound, facts| bound.decide_report(report, facts));
        self.follow(|bound, facts| bound.decide_limit(report, facts.now));
        if (report.save.is_some() || report.is_idle)
            && !self.sandbox.memory.is_unverified
            && !self.awaits_agents()
        {
            // A save that has timed out must fail first.
            self.settle();
            self.follow(|bound, facts| bound.decide_save_outcome(report, facts));
            self.follow(|bound, facts| bound.decide_idleness(report, facts));
        }
    }

    fn hibernate(&mut self) {
        let Some(bound) = self.bound() else { return };
        if bound.record.can_hibernate() && !self.sandbox.memory.is_unverified {
            self.follow(|bound, facts| Some(bound.hibernated(None, facts)));
        } else {
            self.output.tells.push(WorkerCommand::Stays(bound.record.uid));
        }
    }

    fn start_move(&mut self, to: Move, reply: Option<Reply<Receipt>>) {
        let Some(uid) = self.bound().map(|bound| bound.record.uid) else {
            return self.answer_move(reply, Err("it has left its worker: read it again"));
        };
        let is_unverified = self.sandbox.memory.is_unverified;
        let is_exempt = reply.as_ref().is_none_or(|reply| reply.caller.is_admin);
        let decided = self.ask(|bound, facts| match bound.record.obstacle_to_move() {
            Some(obstacle) => Err(obstacle),
            None if is_unverified => Err("its worker has not reported since the restore: try again"),
            None if bound.lease.deadline <= facts.now => Err("its lease has run out: renew it"),
            None => bound
                .move_started(to, is_exempt, facts)
                .ok_or("the log has no key for checkpoints: finish the upgrade first"),
        });
        let answer = decided
            .expect("the sandbox is bound")
            .map(|change| self.record(change, reply.as_ref().and_then(|reply| reply.caller.token.clone())));
        if answer.is_err() {
            self.output.tells.push(WorkerCommand::MoveRefused(uid));
        }
        self.answer_move(reply, answer);
    }

    fn answer_move(&mut self, reply: Option<Reply<Receipt>>, answer: Result<(), &str>) {
        let Some(reply) = reply else { return };
        let receipt =
            answer.and_then(|()| self.bound().map(|bound| bound.record.receipt(true)).ok_or("it has ended"));
        self.output.batch.reply(reply, receipt.map_err(cannot_move));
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
        self.sandbox.memory.is_unverified = false;
        let has_lapsed = self.ask(|bound, facts| {
            bound.lease.deadline <= facts.now && bound.decide_expiry(true, facts).ending().is_some()
        });
        if has_lapsed == Some(true) {
            self.sandbox.memory.expiry = Expiry::InGrace(self.now + RENEWAL_WINDOW);
        }
    }

    fn expire_if_due(&mut self) {
        let now = self.now;
        let Some(bound) =
            self.bound().filter(|bound| !self.sandbox.memory.is_unverified && bound.lease.deadline <= now)
        else {
            return;
        };
        let (granted_at, was_in_grace) = match self.sandbox.memory.expiry {
            Expiry::Granted(at) => (at, false),
            Expiry::InGrace(until) if now < until => return,
            Expiry::InGrace(_) => (Timestamp::MIN, true),
        };
        let grace = self.shared.outages.grace(granted_at, bound.lease.deadline, now);
        if bound.lease.phase == LeasePhase::Restoring {
            return self.record(bound.restore_timed_out(grace.is_some()), None);
        }
        let change =
            self.ask(|bound, facts| bound.decide_expiry(was_in_grace, facts)).expect("the sandbox is bound");
        match grace.or_else(|| self.grace_if_locked_out(bound)).filter(|_| change.ending().is_some()) {
            Some(until) => self.sandbox.memory.expiry = Expiry::InGrace(until),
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
        self.catch_up();
        let Some(bound) = self.bound() else { return self.output.tells.push(WorkerCommand::Missed(request)) };
        let mut receipt = bound.record.receipt(false);
        let change = match request.action {
            Action::Release => {
                Ok(Some(Ending { needs_stop: true, ..ending(Reason::Released, self.now) }.into()))
            }
            Action::Change(_) | Action::ChangeEgress(_) if self.sandbox.memory.is_unverified => {
                let message = format!(
                    "the worker of sandbox {} has not reported since the restore: try again",
                    receipt.key
                );
                Err(ApiError::new(ErrorCode::SandboxUnreachable, message))
            }
            Action::Change(change) if self.awaits_agents() && !matches!(change, LeaseChange::Renew(_)) => {
                Err(may_run_elsewhere(&receipt.key))
            }
            Action::Change(change) => {
                self.ask(|bound, facts| bound.decide_change(change, facts)).expect("the sandbox is bound")
            }
            Action::ChangeEgress(_) if self.awaits_agents() => Err(may_run_elsewhere(&receipt.key)),
            Action::ChangeEgress(ref egress) => Ok(bound.record.egress_changed(egress, self.now)),
            // The Planner turns a move into a command of its own, once it has the room.
            Action::Move(_) => return self.output.tells.push(WorkerCommand::Missed(request)),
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
        let preemptor = |record: &SandboxRecord| record.pause()?.preempted_by;
        let was_preempted_by = preemptor(record);
        let event = SandboxEvent { asked_by, ..Arc::make_mut(record).record(change) };
        if let Some(new) = record.deadline().filter(|&new| Some(new) != deadline) {
            // The lease of a move may have run out on the way, in an outage.
            self.sandbox.memory.expiry =
                Expiry::Granted(if new <= self.now { Timestamp::MIN } else { self.now });
        }
        self.output.batch.record(event.clone());
        let spared_from =
            was_preempted_by.filter(|_| record.as_bound().is_some() && preemptor(record).is_none());
        let spared = spared_from.map(|claim| WorkerCommand::Spared { victim: event.uid, claim });

        let unbound = self.sandbox.record.take_if(|record| record.as_bound().is_none());
        let requeued = unbound.filter(|record| record.is_unplaced()).map(Arc::unwrap_or_clone).map(Box::new);
        self.output.tells.push(WorkerCommand::Changed { event: Box::new(event), requeued });
        self.output.tells.extend(spared);
    }
}
