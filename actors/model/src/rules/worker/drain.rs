//! Cordon, drain, retire.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, Owner, Timestamp, WorkerChange, WorkerState};

use super::step::Step;
use crate::errors::scaled_in;
use crate::records::worker::Liveness;
use crate::rules::commands::actors::SandboxCommand;
use crate::rules::commands::notices::Drain;
use crate::rules::commands::output::WorkerTell;
use crate::rules::scaling::payoff::move_time;

/// Sandboxes that have found no room are saved this long before the deadline, or half way there if that is later.
const EVACUATION_LEAD: Duration = Duration::from_mins(1);

impl Step<'_> {
    /// A draining or retired worker is cordoned already. The planner's cordon becomes the operator's.
    pub(super) fn cordon(&mut self) {
        if self.worker.state == WorkerState::Active || self.worker.cordoned_by == Some(Owner::Planner) {
            self.record(WorkerChange::Cordoned { by: Owner::Operator, reason: None });
        }
    }

    pub(super) fn uncordon(&mut self) -> Result<(), ApiError> {
        if self.worker.is_tombstoned {
            return Err(scaled_in(&self.worker.id));
        }
        if self.worker.state != WorkerState::Active {
            self.record(WorkerChange::Uncordoned { by: Owner::Operator, reason: None });
        }
        Ok(())
    }

    /// A repeat changes nothing, unless it brings the deadline forward.
    pub(super) fn drain(&mut self, within: Option<Duration>) {
        let deadline = within.map(|within| self.now + within);
        let is_new = match self.worker.state {
            WorkerState::Retired => false,
            WorkerState::Draining => {
                deadline.is_some_and(|new| self.worker.drain_deadline.is_none_or(|old| new < old))
            }
            _ => true,
        };
        if is_new {
            self.record(WorkerChange::Draining { deadline });
        }
    }

    /// What to tell whoever asks for a drain that would end later than the one under way.
    pub(super) fn drain_warning(&self, within: Option<Duration>) -> Option<String> {
        let holds = self.worker.drain_deadline.filter(|_| self.worker.state == WorkerState::Draining)?;
        within.is_none_or(|within| holds < self.now + within).then(|| {
            format!(
                "the earlier deadline holds: the sandboxes of worker {} still leave it at {holds}. \
                 To give them longer, uncordon it, drain it again, and renew their leases",
                self.worker.id
            )
        })
    }

    pub(super) fn settle_drain(&mut self) {
        let awaits_report = self.worker.is_unverified && !self.is_lost_or_unheard();
        let is_draining = self.worker.state == WorkerState::Draining && !awaits_report;
        let stops_at = self.memory.agent_stops_at.filter(|_| !awaits_report);
        let own_deadline = self.worker.drain_deadline.filter(|_| is_draining);
        let deadline = own_deadline.into_iter().chain(stops_at).min();
        let wanted = (is_draining || stops_at.is_some()).then_some(deadline);
        if wanted != self.memory.drain.as_ref().map(|drain| drain.deadline) {
            self.announce_drain(wanted.map(|deadline| Drain {
                deadline,
                evacuate_at: self.evacuation_time(deadline, deadline != own_deadline),
                is_agents_own: deadline != own_deadline,
            }));
        }
        if is_draining && self.may_retire() {
            self.record(WorkerChange::Retired {});
        }
    }

    /// A save may run on past an operator's deadline, but ends with an agent or its machine. So for their deadline
    /// the saves begin earlier, by the time that they may take.
    fn evacuation_time(&self, deadline: Option<Timestamp>, is_agents_own: bool) -> Timestamp {
        let Some(deadline) = deadline else { return Timestamp::MAX };
        let left = deadline.since(self.now);
        let saves = if is_agents_own { move_time(self.worker.allocated.memory_mib) } else { Duration::ZERO };
        deadline - (EVACUATION_LEAD.min(left / 2) + saves).min(left)
    }

    /// Each Sandbox then moves, hibernates or ends by itself.
    fn announce_drain(&mut self, drain: Option<Drain>) {
        self.memory.drain = drain.map(Arc::new);
        for &uid in self.worker.bindings.keys() {
            self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Drain(self.memory.drain.clone())));
        }
    }

    pub(super) fn is_lost_or_unheard(&self) -> bool {
        self.worker.agent.is_none() || self.worker.liveness == Liveness::Lost
    }

    pub(super) fn may_retire(&self) -> bool {
        let is_known_empty = self.memory.is_agent_empty && !self.worker.warm.may_be_held;
        self.worker.bindings.is_empty() && (is_known_empty || self.is_lost_or_unheard())
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Encoding;
    use serde_json::json;

    use super::*;
    use crate::rules::worker::given::Given;
    use crate::testing::{at, heartbeat};

    #[test]
    fn a_repeated_drain_changes_nothing_unless_its_deadline_is_earlier() {
        let mut given = Given::ready_worker();
        given.bind(json!({}));
        let mut drain =
            |seconds: Option<u64>| given.when(1, |step| step.drain(seconds.map(Duration::from_secs))).len();
        assert_eq!(
            [None, None, Some(60), Some(60), Some(90), None, Some(30)].map(&mut drain),
            [1, 0, 1, 0, 0, 0, 1]
        );
    }

    #[test]
    fn a_worker_retires_only_when_it_holds_nothing_and_its_agent_says_so() {
        let mut given = Given::ready_worker();
        given.bind(json!({}));
        assert_eq!(given.when(1, |step| step.drain(Some(Duration::ZERO))), ["WorkerDraining"]);
        assert_eq!(given.obey_evictions(), [""; 0]);
        let mut beat = |count: u32| {
            given.when(2, |step| step.hear(heartbeat(json!({"sandboxes": count})), Encoding::Json, at(2)))
        };
        assert_eq!(beat(1), [""; 0]);
        assert_eq!(beat(0), ["WorkerRetired"]);
    }

    #[test]
    fn a_cordon_alone_never_retires_a_worker() {
        let mut given = Given::ready_worker();
        assert_eq!(given.when(1, |step| step.cordon()), ["WorkerCordoned"]);
        assert_eq!(given.when(2, |step| step.drain(None)), ["WorkerDraining", "WorkerRetired"]);
        assert_eq!(given.when(3, |step| step.cordon()), [""; 0]);
        assert_eq!(given.when(4, |step| step.uncordon().unwrap()), ["WorkerUncordoned"]);
    }
}
