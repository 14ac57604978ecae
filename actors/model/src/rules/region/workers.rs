//! Registers workers, and routes to them.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, ErrorCode, NewWorker, SandboxUid, TokenId, Worker, WorkerChange, WorkerEvent, WorkerId,
};
use tokio::sync::OwnedSemaphorePermit;

use super::state::RegionDecider;
use crate::errors::{no_such_worker, scaled_in};
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::{PlannerCommand, WorkerCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::notices::{Availability, Reservation};
use crate::rules::commands::output::{NewWorkerActor, RegionTell};
use crate::rules::commands::requests::{Operation, Reply, Signal};
use crate::view::View;

const MAX_WORKERS: usize = 100_000;

/// What a Worker and its Planner start from.
pub(super) struct Holdings {
    pub record: WorkerRecord,
    pub sandboxes: Vec<Arc<SandboxRecord>>,
    pub reservations: Vec<(SandboxUid, Reservation)>,
}

impl Holdings {
    pub fn empty(record: WorkerRecord) -> Self {
        Self { record, sandboxes: Vec::new(), reservations: Vec::new() }
    }

    pub fn in_view(record: &WorkerRecord, view: &View) -> Self {
        let sandboxes: Vec<_> = record.bindings.keys().filter_map(|&uid| view.sandbox_by_uid(uid)).collect();
        let reservation = |sandbox: &Arc<SandboxRecord>| {
            Some((sandbox.uid, Reservation::of(sandbox, record.uid, sandbox.lease()?.deadline)))
        };
        Self {
            record: record.clone(),
            reservations: sandboxes.iter().filter_map(reservation).collect(),
            sandboxes,
        }
    }
}

impl RegionDecider {
    pub(super) fn register_ahead(&mut self, worker: NewWorker, reply: Reply<Worker>) {
        let answer = self.register(worker, reply.caller.token.clone());
        self.answer(reply, answer);
    }

    pub(super) fn operate(&mut self, id: &WorkerId, operation: Operation, reply: Reply<Worker>) {
        if self.workers.contains(id) {
            self.tell_worker(id, WorkerCommand::Operate(operation, reply));
        } else {
            self.answer(reply, Err(no_such_worker(id)));
        }
    }

    /// A heartbeat is all that a new worker needs.
    pub(super) fn signal(&mut self, id: &WorkerId, signal: Signal, pass: OwnedSemaphorePermit) {
        let refusal = match &signal {
            _ if self.workers.contains(id) => None,
            Signal::Heartbeat { heartbeat, .. } => {
                let mut worker = NewWorker::new(id.clone());
                // An agent that joined with a token cannot choose its pool.
                let pool =
                    self.shared.view.controls().tokens.of_worker(id).and_then(|token| token.pool.clone());
                worker.pool = pool.or_else(|| Some(heartbeat.pool.clone()));
                worker.epoch = Some(heartbeat.epoch);
                self.register(worker, None).err().map(|error| error.message)
            }
            _ => Some(format!("worker {id} has sent no heartbeat")),
        };
        let Some(why) = refusal else {
            if let Signal::Heartbeat { heartbeat, encoding, .. } = &signal {
                self.tell_of_revocations(heartbeat, *encoding);
            }
            return self.tell_worker(id, WorkerCommand::Signal(signal, pass));
        };
        self.output.tells.push(RegionTell::Dropped(signal.kind(), why));
        if let Signal::EpochBump { reply, .. } = signal {
            self.answer(reply, Ok(()));
        }
    }

    fn register(&mut self, worker: NewWorker, asked_by: Option<TokenId>) -> Result<Worker, ApiError> {
        if self.workers.contains(&worker.id) {
            let message = format!("worker {} exists: update it, or delete it first", worker.id);
            return Err(ApiError::new(ErrorCode::AlreadyExists, message));
        }
        if self.shared.view.is_tombstoned(&worker.id) {
            return Err(scaled_in(&worker.id));
        }
        // The log may not have the `scale_in` yet, so this refusal claims no more than the Region knows.
        if self.tombstones.contains(&worker.id) {
            return Err(ApiError::conflict(format!(
                "machine {} is about to be scaled in: use another id",
                worker.id
            )));
        }
        let joined = self.shared.view.controls().tokens.of_worker(&worker.id).cloned();
        if let Some(token) =
            joined.filter(|token| token.pool != Some(worker.pool.clone().unwrap_or_default()))
        {
            return Err(ApiError::conflict(format!(
                "an agent has joined another pool as {}: revoke its token {} first",
                worker.id, token.id
            )));
        }
        if self.workers.len() >= MAX_WORKERS {
            let message =
                format!("the region has {MAX_WORKERS} workers: delete those that are lost or retired");
            return Err(ApiError::new(ErrorCode::Quota, message));
        }
        let event = WorkerEvent {
            worker: worker.id,
            uid: self.shared.new_uid().into(),
            pool: worker.pool.unwrap_or_default(),
            asked_by,
            change: WorkerChange::Registered {
                epoch: worker.epoch.unwrap_or_default(),
                labels: worker.labels.unwrap_or_default(),
            },
        };
        let record = WorkerRecord::registered(&event).expect("the event is a WorkerRegistered");
        let shown = record.show();
        self.record(Batch::of(event));
        self.spawn_worker(Holdings::empty(record));
        Ok(shown)
    }

    pub(super) fn spawn_worker(&mut self, holdings: Holdings) {
        let Holdings { record, sandboxes, reservations: bound } = holdings;
        let (id, uid, pool) = (record.id.clone(), record.uid, record.pool.clone());
        self.count_planner_command(&pool);
        self.workers.insert(id.clone());
        let joined = PlannerCommand::Joined { uid, availability: Availability::of(&record), bound };
        let actor = NewWorkerActor { id, uid, pool, record, sandboxes, joined };
        self.output.tells.push(RegionTell::StartWorker(Box::new(actor)));
    }
}
