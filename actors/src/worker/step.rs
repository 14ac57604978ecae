//! One decision of a Worker. The rules in this folder are methods of [`Step`], and need no runtime.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandfleet_events::agent::Order;
use sandfleet_events::{
    Epoch, Reason, RequestId, SandboxEvent, SandboxSpec, Timestamp, Uid, WorkerChange, WorkerEvent,
};

use super::orders::Resending;
use super::roster::RosterQuestion;
use super::{Signal, WorkerCommand, WorkerRecord};
use crate::journal::Batch;
use crate::planner::{Availability, PlannerCommand};
use crate::region::RegionCommand;
use crate::sandbox::{Action, Request, SandboxCommand};
use crate::{Addressee, SandboxRecord, Settings, UidMap};

/// What a Worker knows that is not logged. A new leader starts it afresh.
pub(super) struct Memory {
    pub last_heard: Timestamp,
    /// When to ask the Planner again whether this worker is lost.
    pub next_loss_check: Timestamp,
    /// Its last heartbeat counted no sandbox, and none has been bound since.
    pub is_agent_empty: bool,
    /// What `start` orders carry, env values included, until the start is reported.
    pub starting: UidMap<(Arc<SandboxSpec>, Option<RequestId>, Timestamp)>,
    /// Sandboxes that have been told to go, and have not answered yet.
    pub evicting: BTreeSet<Uid>,
    /// Claims that are bound once those have gone.
    pub preempting: Vec<SandboxRecord>,
    /// Bindings from before this epoch have been told to go.
    pub swept_epoch: Epoch,
    /// When it was given a start, if its agent has reported nothing since.
    pub unanswered_since: Option<Timestamp>,
    pub resending: Resending,
    pub roster_question: Option<RosterQuestion>,
    pub roster_questions_asked: u64,
    /// Its agent has said in this term what it knows of the time before a restore.
    pub has_recalled: bool,
    /// What waits for this record's deletion.
    pub after_deletion: Vec<super::removal::Deferred>,
    pub is_deleted: bool,
    pub has_scaled_in: bool,
}

impl Memory {
    /// Gives the worker a full grace from `now`.
    pub fn new(now: Timestamp) -> Self {
        Self {
            last_heard: now,
            next_loss_check: now,
            is_agent_empty: false,
            starting: UidMap::default(),
            evicting: BTreeSet::new(),
            preempting: Vec::new(),
            swept_epoch: Epoch::default(),
            unanswered_since: None,
            resending: Resending::default(),
            roster_question: None,
            roster_questions_asked: 0,
            has_recalled: false,
            after_deletion: Vec::new(),
            is_deleted: false,
            has_scaled_in: false,
        }
    }
}

/// What is to be done once the step's events are with the Journal.
pub(super) enum Tell {
    Spawn(Box<SandboxRecord>),
    Sandbox(Uid, SandboxCommand),
    Forget(Uid),
    Planner(PlannerCommand),
    Region(RegionCommand),
    Dropped(&'static str, String),
}

pub(super) struct Step<'a> {
    pub worker: &'a mut WorkerRecord,
    pub memory: &'a mut Memory,
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub batch: Batch,
    pub tells: Vec<Tell>,
    pub owes_warm_order: bool,
    has_news_for_planner: bool,
}

impl<'a> Step<'a> {
    pub fn new(
        worker: &'a mut WorkerRecord,
        memory: &'a mut Memory,
        settings: &'a Settings,
        now: Timestamp,
    ) -> Self {
        Self {
            worker,
            memory,
            settings,
            now,
            batch: Batch::default(),
            tells: Vec::new(),
            owes_warm_order: false,
            has_news_for_planner: false,
        }
    }

    pub fn decide(&mut self, command: WorkerCommand) {
        match command {
            WorkerCommand::Bind(claim) => self.bind(claim),
            WorkerCommand::Preempt { claim, victims } => self.preempt(claim, victims),
            WorkerCommand::Request(uid, request) => self.pass_on(uid, request),
            WorkerCommand::Missed(request) => self.hand_back(request),
            WorkerCommand::Changed { event, requeued } => self.follow(&event, requeued),
            WorkerCommand::Adopt(adoption) => self.adopt(*adoption),
            WorkerCommand::Disown(stray) => self.disown(stray),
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

    /// The alarm rang, having been set for `due`.
    pub fn wake(&mut self, due: Timestamp) {
        if !self.memory.is_deleted {
            self.check_silence(due);
            self.reinstate_when_due();
            self.resend_when_due();
            self.set_aside_if_deaf();
        }
        self.settle();
    }

    /// Moves every job of several steps forward from the state alone, so that a new leader finishes it.
    pub fn settle(&mut self) {
        if !self.memory.is_deleted {
            self.settle_epoch();
            self.settle_loss();
            self.set_aside_if_failing();
            self.settle_warmth();
            self.settle_drain();
            self.tell_planner_the_news();
            self.settle_preemption();
            self.send_warm_order();
        }
        self.settle_deletion();
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let drain_deadline = self.worker.drain_deadline.filter(|&deadline| deadline > self.now);
        let times = [
            self.next_silence_check(),
            self.worker.set_aside_until,
            drain_deadline,
            self.memory.resending.due,
        ];
        times.into_iter().flatten().min().filter(|_| !self.memory.is_deleted)
    }

    pub fn record(&mut self, change: WorkerChange) {
        self.has_news_for_planner |= match change {
            WorkerChange::StopsSettled { .. } => !self.worker.spared.is_empty(),
            WorkerChange::WarmShared { .. } => false,
            _ => true,
        };
        self.worker.apply(&change);
        let WorkerRecord { id, uid, pool, .. } = &*self.worker;
        self.batch.record(WorkerEvent {
            worker: id.clone(),
            uid: *uid,
            pool: pool.clone(),
            asked_by: None,
            change,
        });
    }

    pub fn order(&mut self, order: Order) {
        if let Some(agent) = &self.worker.agent {
            let to = Addressee {
                worker: self.worker.id.clone(),
                instance: agent.instance.clone(),
                encoding: agent.encoding,
            };
            self.batch.order(to, order);
        }
    }

    pub fn tell_planner(&mut self, command: PlannerCommand) {
        self.tells.push(Tell::Planner(command));
    }

    pub fn note_dropped(&mut self, kind: &'static str, why: impl std::fmt::Display) {
        self.tells.push(Tell::Dropped(kind, format!("worker {}: {why}", self.worker.id)));
    }

    /// Tells each sandbox that `is_doomed` picks to go, unless it has been told.
    pub fn evict(&mut self, reason: Reason, is_doomed: impl Fn(Uid, &super::state::Hold) -> bool) {
        if self.memory.evicting.len() == self.worker.bindings.len() {
            return;
        }
        for (&uid, hold) in &self.worker.bindings {
            if is_doomed(uid, hold) && self.memory.evicting.insert(uid) {
                self.tells.push(Tell::Sandbox(uid, SandboxCommand::Evict(reason)));
            }
        }
    }

    fn tell_planner_the_news(&mut self) {
        if std::mem::take(&mut self.has_news_for_planner) {
            self.tell_planner(PlannerCommand::Update(self.worker.uid, Availability::of(self.worker)));
        }
    }

    fn pass_on(&mut self, uid: Uid, mut request: Request) {
        if !self.worker.bindings.contains_key(&uid) {
            return self.hand_back(request);
        }
        if let Action::Change { not_after, .. } = &mut request.action {
            // Past the deadline, the eviction must be ahead of the renewal in the Sandbox's mailbox.
            self.settle_drain();
            *not_after = self.worker.drain_deadline;
        }
        self.tells.push(Tell::Sandbox(uid, SandboxCommand::Request(request)));
    }

    /// The claim has ended or gone back to the Planner. Once that is committed, the Region knows which.
    fn hand_back(&mut self, request: Request) {
        self.tell_planner(PlannerCommand::Missed(request));
    }

    fn follow(&mut self, event: &SandboxEvent, requeued: Option<Box<SandboxRecord>>) {
        let did_fail_starts = self.worker.times_set_aside > 0;
        self.worker.apply_sandbox(event);
        self.has_news_for_planner |= did_fail_starts && self.worker.times_set_aside == 0;
        self.order_what_follows_from(event);
        if let Some(hold) = self.worker.bindings.get(&event.uid) {
            if hold.ordered == event.version {
                self.tell_planner(PlannerCommand::Leased(event.uid, hold.deadline));
            }
            return;
        }
        self.memory.evicting.remove(&event.uid);
        self.tells.push(Tell::Forget(event.uid));
        // The Planner must not fill the freed room if this failure sets the worker aside.
        self.set_aside_if_failing();
        self.tell_planner_the_news();
        self.tell_planner(requeued.map_or(PlannerCommand::Freed(event.uid), PlannerCommand::Returned));
    }
}
