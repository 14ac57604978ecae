//! Takes a Worker's commands, and passes each to its rule.

use std::sync::Arc;

use sandfleet_events::agent::Order;
use sandfleet_events::{Move, Reason, SandboxChange, SandboxEvent, SandboxUid, Saved, Timestamp};

use super::memory::Memory;
use super::step::Step;
use crate::errors::cannot_move;
use crate::records::lease::LeasePhase;
use crate::records::sandbox::{Receipt, SandboxRecord};
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand, SandboxCommand, WorkerCommand};
use crate::rules::commands::output::{Output, WorkerTell};
use crate::rules::commands::requests::{Reply, Request, Signal};
use crate::settings::Settings;

pub struct WorkerDecider {
    record: WorkerRecord,
    memory: Memory,
    next_wake: Option<Timestamp>,
}

impl WorkerDecider {
    /// `bound` are the worker's sandboxes.
    pub fn new(
        record: WorkerRecord,
        bound: &[Arc<SandboxRecord>],
        settings: &Settings,
        now: Timestamp,
    ) -> Self {
        let mut memory = Memory::new(now);
        let is_in_doubt =
            record.takes_egress_orders() && (record.is_unverified || settings.is_after_restore(now));
        for sandbox in bound {
            memory.inherit_egress(sandbox, is_in_doubt, settings, now);
            if sandbox.lease().is_some_and(|lease| !lease.has_started()) {
                memory.prepare_start(sandbox, settings);
            }
            sandbox.open_save().inspect(|save| memory.prepare_save(sandbox.uid, save, settings));
        }
        Self { record, memory, next_wake: None }
    }

    pub fn record(&self) -> &WorkerRecord {
        &self.record
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.next_wake
    }

    /// Takes up what the last leader left.
    pub fn begin(&mut self, settings: &Settings, now: Timestamp) -> Output<WorkerTell> {
        self.step(settings, now, |step| {
            step.resume_orders();
            step.resume_egress();
            if !step.worker.warm.shares.is_empty() {
                step.tell_planner_the_shares();
            }
            step.settle();
        })
    }

    pub fn decide(
        &mut self,
        command: WorkerCommand,
        settings: &Settings,
        now: Timestamp,
    ) -> Output<WorkerTell> {
        self.step(settings, now, |step| step.decide(command))
    }

    /// The timer was set for `due`.
    pub fn wake(&mut self, due: Timestamp, settings: &Settings, now: Timestamp) -> Output<WorkerTell> {
        self.step(settings, now, |step| step.wake(due))
    }

    fn step(
        &mut self,
        settings: &Settings,
        now: Timestamp,
        rule: impl FnOnce(&mut Step<'_>),
    ) -> Output<WorkerTell> {
        let mut step = Step::new(&mut self.record, &mut self.memory, settings, now);
        rule(&mut step);
        self.next_wake = step.next_wake();
        Output { batch: step.batch, tells: step.tells }
    }
}

impl Step<'_> {
    pub(super) fn decide(&mut self, command: WorkerCommand) {
        match command {
            WorkerCommand::Bind(claim) => self.bind(claim),
            WorkerCommand::Preempt { claim, victims, are_saved } => self.preempt(claim, victims, are_saved),
            WorkerCommand::Hibernate(uid) => {
                let is_bound = self.worker.bindings.contains_key(&uid);
                self.tells.extend(is_bound.then_some(WorkerTell::Sandbox(uid, SandboxCommand::Hibernate)));
            }
            WorkerCommand::Superseded(stale) => self.evict(Reason::Vanished, |uid, _| uid == stale),
            WorkerCommand::Stays(uid) => self.give_up_on(uid),
            WorkerCommand::Spared { victim, claim } => {
                self.tell_planner(PlannerCommand::CannotPreempt(claim));
                self.give_up_on(victim);
            }
            WorkerCommand::Prefetch(pin) => self.order(Order::Prefetch { pin }),
            WorkerCommand::Move(uid, to, reply) => self.pass_on_move(uid, to, reply),
            WorkerCommand::MoveRefused(uid) => self.tell_planner(PlannerCommand::MoveEnded(uid)),
            WorkerCommand::Request(uid, request) => self.pass_on(uid, request),
            WorkerCommand::Missed(request) => self.hand_back(request),
            WorkerCommand::Changed { event, requeued } => self.follow(&event, requeued),
            WorkerCommand::Adopt(adoption) => self.adopt(*adoption),
            WorkerCommand::Disown(stray) => self.disown(stray),
            WorkerCommand::SecretsChanged(tenant) => self.refresh_secrets(&tenant),
            WorkerCommand::GiveUp => self.give_up(),
            WorkerCommand::Direct(directive) => self.obey(directive),
            WorkerCommand::KeepWarm(_) if self.memory.is_deleted => {}
            WorkerCommand::KeepWarm(shares) => self.keep_warm(shares),
            WorkerCommand::Operate(operation, reply) => self.operate(operation, reply),
            WorkerCommand::Signal(signal, pass) if self.is_being_replaced_or_deleted(&signal) => {
                let worker = self.worker.id.clone();
                self.defer(RegionCommand::Signal { worker, signal, pass });
            }
            WorkerCommand::Signal(Signal::Heartbeat { heartbeat, encoding, heard_at }, _) => {
                self.hear(*heartbeat, encoding, heard_at);
            }
            WorkerCommand::Signal(Signal::EpochBump { bump, reply }, _) => {
                self.bump_epoch(&bump);
                self.batch.reply(reply, Ok(()));
            }
            WorkerCommand::Signal(Signal::Reports(reports), _) => self.read_reports(reports),
        }
        self.settle();
    }

    pub(super) fn wake(&mut self, due: Timestamp) {
        if !self.memory.is_deleted {
            self.check_silence(due);
            self.reinstate_when_due();
            self.resend_when_due();
            self.resend_egress_when_due();
            self.set_aside_if_unanswering();
        }
        self.settle();
    }

    fn next_wake(&self) -> Option<Timestamp> {
        let times = [
            self.next_silence_check(),
            self.worker.set_aside_until,
            self.memory.resending.due,
            self.memory.egress.resend_at,
        ];
        times.into_iter().flatten().min().filter(|_| !self.memory.is_deleted)
    }

    fn pass_on(&mut self, uid: SandboxUid, request: Request) {
        if self.worker.bindings.contains_key(&uid) {
            if let Err(error) = self.check_egress_change(&request) {
                return self.batch.reply(request.reply, Err(error));
            }
            return self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Request(request)));
        }
        match self.memory.preempting.iter_mut().find(|waiting| waiting.claim.uid == uid) {
            Some(waiting) => waiting.requests.push(request),
            None => self.hand_back(request),
        }
    }

    fn pass_on_move(&mut self, uid: SandboxUid, to: Move, reply: Option<Reply<Receipt>>) {
        if self.worker.bindings.contains_key(&uid) {
            return self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Move(to, reply)));
        }
        self.tell_planner(PlannerCommand::MoveEnded(uid));
        if let Some(reply) = reply {
            self.batch.reply(reply, Err(cannot_move("it has left its worker: read it again")));
        }
    }

    /// The claim has ended or gone back to the Planner. Once that is committed, the Region knows which.
    fn hand_back(&mut self, request: Request) {
        self.tell_planner(PlannerCommand::Missed(request));
    }

    fn follow(&mut self, event: &SandboxEvent, requeued: Option<Box<SandboxRecord>>) {
        let did_fail_starts = self.worker.times_set_aside > 0;
        let phase_before = self.worker.bindings.get(&event.uid).map(|allocation| allocation.lease.phase);
        self.worker.apply_sandbox(event);
        self.has_availability_changed |= did_fail_starts && self.worker.times_set_aside == 0;
        self.order_what_follows_from(event);
        if let Some(lease) = self.worker.bindings.get(&event.uid).map(|allocation| allocation.lease) {
            if lease.ordered == event.version {
                let will_hibernate = matches!(&event.change, SandboxChange::SaveStarted { save } if save.for_move.is_none() && save.keeps == Saved::Memory);
                let leaves_at = if will_hibernate {
                    self.now + self.settings.leases.hibernate_after
                } else {
                    lease.deadline
                };
                self.tell_planner(PlannerCommand::Leased(event.uid, leaves_at));
            }
            let is_paused = lease.phase == LeasePhase::Paused;
            if is_paused
                && matches!(&event.change, SandboxChange::Saved { checkpoint } if checkpoint.memory.is_some())
            {
                self.tell_planner(PlannerCommand::Saved(event.uid, true));
            } else if phase_before == Some(LeasePhase::Paused) && !is_paused {
                self.tell_planner(PlannerCommand::Saved(event.uid, false));
            } else if phase_before == Some(LeasePhase::Moving) && lease.phase != LeasePhase::Moving {
                self.tell_planner(PlannerCommand::MoveEnded(event.uid));
            }
            return;
        }
        self.memory.evicting.remove(&event.uid);
        self.memory.egress.forget(event.uid);
        self.tells.push(WorkerTell::Forget(event.uid));
        // The Planner must not fill the freed room if this failure sets the worker aside.
        self.set_aside_if_failing();
        self.tell_planner_if_changed();
        self.tell_planner(requeued.map_or(PlannerCommand::Freed(event.uid), PlannerCommand::Returned));
    }
}
