//! Registers workers, and routes to them.

use actix::{AsyncContext, Context};
use sandfleet_events::{
    ApiError, ErrorCode, NewWorker, TokenId, Worker, WorkerChange, WorkerEvent, WorkerId,
};
use tokio::sync::OwnedSemaphorePermit;

use super::recovery::Holdings;
use super::{RegionActor, no_such_worker, scaled_in};
use crate::WorkerRecord;
use crate::journal::{Batch, Reply};
use crate::planner::{Availability, PlannerCommand};
use crate::worker::{Operation, Signal, WorkerActor, WorkerCommand};

const MAX_WORKERS: usize = 100_000;

impl RegionActor {
    pub(super) fn register_ahead(&mut self, worker: NewWorker, reply: Reply<Worker>, ctx: &Context<Self>) {
        let answer = self.register(worker, reply.caller.token.clone(), ctx);
        self.shared.answer(reply, answer);
    }

    pub(super) fn operate(&self, id: &WorkerId, operation: Operation, reply: Reply<Worker>) {
        match self.workers.get(id) {
            Some(worker) => worker.do_send(WorkerCommand::Operate(operation, reply)),
            None => self.shared.answer(reply, Err(no_such_worker(id))),
        }
    }

    /// A heartbeat is all that a new worker needs.
    pub(super) fn signal(
        &mut self,
        id: &WorkerId,
        signal: Signal,
        pass: OwnedSemaphorePermit,
        ctx: &Context<Self>,
    ) {
        let refusal = match &signal {
            _ if self.workers.contains_key(id) => None,
            Signal::Heartbeat { heartbeat, .. } => {
                let mut worker = NewWorker::new(id.clone());
                // An agent that joined with a token cannot choose its pool.
                let pool =
                    self.shared.view.controls().tokens.of_worker(id).and_then(|token| token.pool.clone());
                (worker.pool, worker.epoch) =
                    (pool.or_else(|| Some(heartbeat.pool.clone())), Some(heartbeat.epoch));
                self.register(worker, None, ctx).err().map(|error| error.message)
            }
            _ => Some(format!("worker {id} has sent no heartbeat")),
        };
        let Some(why) = refusal else {
            if let Signal::Heartbeat { heartbeat, encoding, .. } = &signal {
                self.tell_of_revocations(heartbeat, *encoding);
            }
            return self.workers[id].do_send(WorkerCommand::Signal(signal, pass));
        };
        self.shared.outlet.note_dropped(signal.kind(), &why);
        if let Signal::EpochBump { reply, .. } = signal {
            self.shared.answer(reply, Ok(()));
        }
    }

    fn register(
        &mut self,
        worker: NewWorker,
        asked_by: Option<TokenId>,
        ctx: &Context<Self>,
    ) -> Result<Worker, ApiError> {
        if self.workers.contains_key(&worker.id) {
            let message = format!("worker {} exists: update it, or delete it first", worker.id);
            return Err(ApiError::new(ErrorCode::AlreadyExists, message));
        }
        if self.tombstones.contains(&worker.id) {
            return Err(scaled_in(&worker.id));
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
            uid: self.shared.new_uid(),
            pool: worker.pool.unwrap_or_default(),
            asked_by,
            change: WorkerChange::Registered {
                epoch: worker.epoch.unwrap_or_default(),
                labels: worker.labels.unwrap_or_default(),
            },
        };
        let record = WorkerRecord::registered(&event).expect("the event is a WorkerRegistered");
        let shown = record.show();
        self.shared.record(Batch::of(event));
        self.spawn_worker(Holdings::empty(record), ctx);
        Ok(shown)
    }

    pub(super) fn spawn_worker(&mut self, holdings: Holdings, ctx: &Context<Self>) {
        let Holdings { record, sandboxes, reservations: bound } = holdings;
        let planner = self.planner_for_one_command(&record.pool, ctx).clone();
        let (id, uid, availability) = (record.id.clone(), record.uid, Availability::of(&record));
        let address = WorkerActor::spawn(record, sandboxes, planner.clone(), ctx.address(), &self.shared);
        planner.do_send(PlannerCommand::Joined { uid, address: address.clone(), availability, bound });
        self.workers.insert(id, address);
    }
}
