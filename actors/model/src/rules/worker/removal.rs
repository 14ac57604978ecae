//! The end of a worker's record: deleted by an operator, or replaced by another instance.

use sandfleet_events::{Reason, WorkerChange};

use super::memory::Deferred;
use super::step::Step;
use crate::records::worker::Liveness;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::output::WorkerTell;
use crate::rules::commands::requests::Signal;

impl Step<'_> {
    /// A heartbeat from another instance replaces a silent agent, so it begins a deletion.
    pub(super) fn is_being_replaced_or_deleted(&mut self, signal: &Signal) -> bool {
        if let (Signal::Heartbeat { heartbeat, .. }, Some(agent)) = (signal, &self.worker.agent)
            && agent.instance != heartbeat.instance
            && self.worker.liveness != Liveness::Ready
            && self.worker.deleting.is_none()
        {
            self.record(WorkerChange::Deleting { reason: Reason::WorkerRestarted });
        }
        self.worker.deleting.is_some()
    }

    pub(super) fn defer(&mut self, command: RegionCommand) {
        self.memory.after_deletion.push(Deferred::Resend(command));
    }

    pub(super) fn settle_deletion(&mut self) {
        let Some(reason) = self.worker.deleting else { return };
        if !self.worker.bindings.is_empty() {
            return self.evict(reason, |_, _| true);
        }
        if !self.memory.is_deleted {
            self.memory.is_deleted = true;
            self.record(WorkerChange::Deleted {});
            self.tell_planner(PlannerCommand::Left(self.worker.uid));
            self.tells.push(WorkerTell::Region(RegionCommand::Deleted(self.worker.id.clone())));
        }
        for deferred in std::mem::take(&mut self.memory.after_deletion) {
            match deferred {
                Deferred::Answer(reply) => self.batch.reply(reply, Ok(self.worker.show())),
                Deferred::Resend(command) => self.tells.push(WorkerTell::Region(command)),
            }
        }
    }
}
