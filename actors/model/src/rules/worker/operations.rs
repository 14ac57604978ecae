//! What an operator may ask of a worker, and the guards on it.

use sandfleet_events::{ApiError, Reason, Worker, WorkerChange, WorkerUpdate, excerpt};

use super::memory::Deferred;
use super::step::Step;
use crate::rules::commands::actors::RegionCommand;
use crate::rules::commands::requests::{Operation, Reply};

impl Step<'_> {
    pub(super) fn operate(&mut self, operation: Operation, reply: Reply<Worker>) {
        if self.worker.deleting.is_some() {
            let worker = self.worker.id.clone();
            return self.defer(RegionCommand::Operate { worker, operation, reply });
        }
        let warning = match operation {
            Operation::Drain { within, .. } => self.drain_warning(within),
            _ => None,
        };
        if let Err(error) = self.check_guards(&operation).and_then(|()| self.carry_out(operation)) {
            return self.batch.reply(reply, Err(error));
        }
        self.batch.attribute(&reply.caller);
        if self.worker.deleting.is_some() {
            return self.memory.after_deletion.push(Deferred::Answer(reply));
        }
        self.settle();
        let mut worker = self.worker.show();
        worker.status.warning = warning;
        self.batch.reply(reply, Ok(worker));
    }

    fn check_guards(&self, operation: &Operation) -> Result<(), ApiError> {
        let (uid, version) = match operation {
            Operation::Update(update) => (Some(&update.uid), Some(update.version)),
            Operation::Cordon { uid } | Operation::Uncordon { uid } | Operation::Drain { uid, .. } => {
                (uid.as_ref(), None)
            }
            Operation::Delete { uid, version } => (uid.as_ref(), *version),
        };
        let worker = &*self.worker;
        let difference = match (uid, version) {
            (Some(uid), _) if uid.parse() != Ok(worker.uid.plain()) => {
                format!("uid {}, not {}", worker.uid, excerpt(uid))
            }
            (_, Some(version)) if version != worker.version => {
                format!("version {}, not {version}", worker.version)
            }
            _ => return Ok(()),
        };
        Err(ApiError::conflict(format!("worker {} has {difference}: read it again", worker.id)))
    }

    fn carry_out(&mut self, operation: Operation) -> Result<(), ApiError> {
        match operation {
            Operation::Update(update) => self.update(*update)?,
            Operation::Cordon { .. } => self.cordon(),
            Operation::Uncordon { .. } => self.uncordon()?,
            Operation::Drain { within, .. } => self.drain(within),
            Operation::Delete { .. } => self.record(WorkerChange::Deleting { reason: Reason::WorkerDeleted }),
        }
        Ok(())
    }

    fn update(&mut self, update: WorkerUpdate) -> Result<(), ApiError> {
        let present = self.worker.show();
        let fixed_fields = [
            ("id", update.id.is_some_and(|id| id != present.id)),
            ("pool", update.pool.is_some_and(|pool| pool != present.pool)),
            ("group", update.group.is_some() && update.group != present.group),
        ];
        if let Some((field, _)) = fixed_fields.into_iter().find(|&(_, differs)| differs) {
            return Err(ApiError::invalid(format!("{field}: cannot change: change only labels and epoch")));
        }
        let epoch = update.epoch.unwrap_or(present.epoch);
        if epoch < present.epoch {
            return Err(ApiError::invalid(format!(
                "epoch: cannot fall to {epoch}: send {} or more",
                present.epoch
            )));
        }
        if let Some(labels) = update.labels.filter(|labels| *labels != present.labels) {
            self.record(WorkerChange::Relabelled { labels });
        }
        self.raise_epoch(epoch);
        Ok(())
    }
}
