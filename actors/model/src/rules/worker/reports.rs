//! What an agent's reports mean for the worker.

use sandfleet_events::SandboxUid;
use sandfleet_events::agent::{ReportedState, Reports};

use super::step::Step;
use crate::rules::commands::actors::{PlannerCommand, SandboxCommand};
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    pub(super) fn read_reports(&mut self, message: Reports) {
        if self.worker.agent.as_ref().is_none_or(|agent| agent.instance != message.instance) {
            return self
                .note_dropped("reports", format_args!("instance {} is not its agent", message.instance));
        }
        if message.epoch != self.worker.epoch {
            let epoch = self.worker.epoch;
            return self
                .note_dropped("reports", format_args!("they are from epoch {}, not {epoch}", message.epoch));
        }
        if !message.reports.is_empty() {
            self.memory.unanswered_since = None;
        }
        let mut stopped = Vec::new();
        for report in message.reports {
            let (uid, state) = (SandboxUid::from(report.uid), report.state);
            if self.worker.bindings.contains_key(&uid) {
                // With `failed` the agent may undo a thaw, which must not be logged behind its worker's loss.
                if state == ReportedState::Failed {
                    self.memory.last_heard = self.now;
                }
                self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Report(report)));
            } else if !self.worker.stopping.contains_key(&uid) && !self.worker.spared.contains_key(&uid) {
                // An exit that is reported twice is in order. A sandbox that runs unknown is not.
                if matches!(state, ReportedState::Running | ReportedState::Paused) {
                    self.note_dropped("reports", format_args!("sandbox {} is not bound to it", report.id));
                }
            } else if matches!(state, ReportedState::Exited | ReportedState::Failed) {
                stopped.push(uid);
            }
        }
        self.settle_stops(stopped);
        if !message.egress.is_empty() {
            self.read_egress_reports(message.egress);
        }
        if !message.prefetched.is_empty() {
            self.tell_planner(PlannerCommand::Prefetched(self.worker.uid, message.prefetched));
        }
        if let Some(roster) = message.roster {
            self.read_roster(roster);
        }
    }
}
