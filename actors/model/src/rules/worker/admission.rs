//! May this claim bind?

use std::time::Duration;

use sandfleet_events::{Resources, SandboxChange, WorkerChange, backoff};

use super::step::Step;
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::Liveness;
use crate::rules::commands::actors::{PlannerCommand, SandboxCommand};
use crate::rules::commands::output::WorkerTell;

/// Failed starts in a row that set a worker aside. One is enough after it has been set aside before.
const FAILURES_TO_SET_ASIDE: u32 = 3;
/// An agent that beats, but answers no start for this long, is set aside too.
const START_ANSWER_TIMEOUT: Duration = Duration::from_mins(2);
/// Each report that a restore is under way extends this.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_SET_ASIDE: Duration = Duration::from_secs(30);
const LONGEST_SET_ASIDE: Duration = Duration::from_mins(10);

impl Step<'_> {
    /// Whether the claim may join what is `taken`.
    pub(super) fn admits(&self, claim: &SandboxRecord, taken: Resources) -> bool {
        // A `shutdown_time` may pass while the claim waits here for its victims.
        let has_time =
            claim.resumption().is_some() || self.now < claim.next_deadline(self.settings, self.now);
        has_time
            && self.worker.takes_claims()
            && !self.settings.scheduler.pause_placement
            && self.worker.capacity().holds(taken + claim.spec.size())
            && self.worker.has_labels(&claim.required_labels())
            && claim.suits(self.worker.platforms().map(|platforms| &**platforms))
    }

    pub(super) fn bind(&mut self, mut claim: Box<SandboxRecord>) {
        if !self.admits(&claim, self.worker.allocated) {
            return self.tell_planner(PlannerCommand::Returned(claim));
        }
        self.give_way_to(&claim.spec);
        let is_restore = claim.resumption().is_some();
        let change = SandboxChange::Bound {
            epoch: self.worker.epoch,
            size: claim.spec.size(),
            bound_at: self.now,
            deadline: if is_restore {
                self.now + RESTORE_TIMEOUT
            } else {
                claim.next_deadline(self.settings, self.now)
            },
            is_pinned: claim.spec.pin.is_some() || claim.saved.is_some(),
            is_restore,
        };
        let event = claim.record_on(Some(self.worker.id.clone()), change);
        self.worker.apply_sandbox(&event);
        self.memory.is_agent_empty = false;
        self.memory.unanswered_since.get_or_insert(self.now);
        self.memory.prepare_start(&claim, self.settings);
        self.prepare_egress(&claim);
        self.order_what_follows_from(&event);
        self.batch.record(event);
        let uid = claim.uid;
        self.tells.push(WorkerTell::Spawn(claim));
        let drain = self.memory.drain.clone();
        self.tells.extend(drain.map(|drain| WorkerTell::Sandbox(uid, SandboxCommand::Drain(Some(drain)))));
    }

    pub(super) fn set_aside_if_failing(&mut self) {
        let limit = if self.worker.times_set_aside == 0 { FAILURES_TO_SET_ASIDE } else { 1 };
        if self.worker.failed_starts >= limit {
            self.set_aside();
        }
    }

    /// The claims that it has stay with it, since a silent start may have run.
    pub(super) fn set_aside_if_unanswering(&mut self) {
        if self.worker.liveness != Liveness::Ready {
            self.memory.unanswered_since = None;
        } else if self
            .memory
            .unanswered_since
            .take_if(|since| *since + START_ANSWER_TIMEOUT <= self.now)
            .is_some()
        {
            self.set_aside();
        }
    }

    fn set_aside(&mut self) {
        if self.worker.set_aside_until.is_none() {
            let length = backoff(FIRST_SET_ASIDE, self.worker.times_set_aside, LONGEST_SET_ASIDE);
            self.record(WorkerChange::SetAside { until: self.now + length });
        }
    }

    pub(super) fn reinstate_when_due(&mut self) {
        if self.worker.set_aside_until.is_some_and(|until| until <= self.now) {
            self.record(WorkerChange::Reinstated {});
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Labels;
    use serde_json::json;

    use super::*;
    use crate::rules::worker::given::Given;
    use crate::testing::{at, claim};

    #[test]
    fn a_claim_binds_only_within_every_part_of_the_capacity() {
        for (claim, fitting) in [
            (json!({"cpu_millis": 3000}), 1),
            (json!({"memory_mib": 2048}), 2),
            (json!({"cpu_millis": 1, "memory_mib": 1}), 3),
        ] {
            let mut given = Given::ready_worker();
            let bound = (0..5).filter(|_| given.bind(claim.clone()) == ["SandboxBound"]).count();
            assert_eq!(bound, fitting, "{claim}");
        }
    }

    #[test]
    fn only_a_ready_active_worker_binds() {
        for change in [
            WorkerChange::NotReady {},
            WorkerChange::Cordoned { by: Default::default(), reason: None },
            WorkerChange::Retired {},
            WorkerChange::SetAside { until: at(99) },
        ] {
            assert_eq!(Given::ready_worker().after(&change).bind(json!({})), [""; 0], "{change:?}");
        }
    }

    #[test]
    fn a_claim_binds_only_before_its_shutdown_time() {
        let bind_at = |now| {
            let claim = Box::new(claim(1, json!({"shutdown_time": at(5)})));
            Given::ready_worker().when(now, |step| step.bind(claim))
        };
        assert_eq!(bind_at(4), ["SandboxBound"]);
        assert_eq!(bind_at(5), [""; 0]);
    }

    #[test]
    fn the_operators_labels_win_over_the_agents() {
        let mut given = Given::ready_worker()
            .after(&WorkerChange::Relabelled { labels: Labels::from_pairs(&["zone=b"]).unwrap() });
        assert_eq!(given.bind(json!({"selector": {"zone": "a"}})), [""; 0]);
        assert_eq!(given.bind(json!({"selector": {"zone": "b", "gpu": "no"}})), ["SandboxBound"]);
    }
}
