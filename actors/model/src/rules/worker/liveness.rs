//! Heartbeats, and their absence: ready, not ready, lost.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{AgentProfile, Heartbeat, Order, ReportedState};
use sandfleet_events::{Encoding, Platform, Reason, Timestamp, WorkerChange};

use super::step::Step;
use crate::records::lease::LeasePhase;
use crate::records::worker::{Allocation, Liveness};
use crate::rules::commands::actors::{PlannerCommand, SandboxCommand};
use crate::rules::commands::batch::Addressee;
use crate::rules::commands::output::WorkerTell;

/// An alarm this late means that the server stalled, and heartbeats may be waiting unread.
const STALL: Duration = Duration::from_millis(250);
/// Each heartbeat says when its agent stops, and they differ by their time on the way.
const STOP_TIME_SLACK: Duration = Duration::from_secs(2);
/// One for each driver is usual.
const MAX_PLATFORMS: usize = 16;

impl Step<'_> {
    pub(super) fn hear(&mut self, beat: Heartbeat, encoding: Encoding, heard_at: Timestamp) {
        let sender = Addressee { worker: self.worker.id.clone(), instance: beat.instance.clone(), encoding };
        if let Some(agent) = self.worker.agent.as_ref().filter(|agent| agent.instance != beat.instance) {
            let message = format!(
                "instance {} is refused, because instance {} is alive under this id: give each agent its own id",
                beat.instance, agent.instance
            );
            self.note_dropped("heartbeats", &message);
            return self.batch.order(sender, Order::notice(message));
        }
        if beat.epoch < self.worker.epoch {
            let epoch = self.worker.epoch;
            self.note_dropped("heartbeats", format_args!("epoch {} is behind epoch {epoch}", beat.epoch));
            return self.batch.order(sender, Order::epoch(epoch));
        }
        if self.worker.agent.is_none() && beat.sandboxes > 0 && self.settings.is_after_restore(self.now) {
            self.record(WorkerChange::Unverified {});
        }
        let Heartbeat { instance, capacity, labels, group, .. } = beat;
        let is_sane =
            |all: &Arc<[Platform]>| all.len() <= MAX_PLATFORMS && all.iter().all(Platform::is_within_limits);
        let platforms = beat.platforms.filter(is_sane);
        let agent = AgentProfile {
            instance,
            capacity,
            labels,
            group,
            encoding,
            keeps_warm: beat.warm.is_some(),
            platforms,
        };
        if self.worker.agent.as_deref() != Some(&agent) {
            self.record(WorkerChange::Described { agent: Arc::new(agent) });
        }
        for exit in beat.earlier_exits {
            let uid = exit.uid.into();
            // With `failed`, the agent vouches that a restored copy was never thawed.
            let is_taken = |allocation: &Allocation| match exit.state == ReportedState::Failed {
                true => matches!(allocation.lease.phase, LeasePhase::Resuming | LeasePhase::Paused),
                false => exit.state == ReportedState::Exited,
            };
            if self
                .worker
                .bindings
                .get(&uid)
                .is_some_and(|allocation| allocation.epoch < beat.epoch && is_taken(allocation))
            {
                self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Report(exit)));
            }
        }
        if let Some(starts) = beat.earlier_starts {
            self.requeue_missed_starts(starts, beat.epoch);
        }
        self.raise_epoch(beat.epoch);
        if self.worker.liveness != Liveness::Ready {
            self.record(WorkerChange::Ready {});
        }
        self.memory.last_heard = self.memory.last_heard.max(heard_at.min(self.now));
        let stops_at =
            beat.stops_in_millis.map(|millis| self.memory.last_heard + Duration::from_millis(millis));
        let known = self.memory.agent_stops_at;
        self.memory.agent_stops_at =
            stops_at.map(|time| known.filter(|&known| known <= time + STOP_TIME_SLACK).unwrap_or(time));
        let holds_none_warm = beat.warm.as_ref().is_none_or(|stock| stock.held == 0);
        self.memory.is_agent_empty =
            beat.sandboxes == 0 && holds_none_warm && self.worker.bindings.is_empty();
        self.hear_of_warm_stock(beat.warm);

        if beat.pool != self.worker.pool {
            let (pool, asked) = (&self.worker.pool, beat.pool);
            let message = format!(
                "this worker stays in pool {pool}: to move it to pool {asked}, delete it, and revoke its token if it has one"
            );
            self.order(Order::notice(message));
        }
        let interval_millis = self.settings.heartbeats.pace().as_millis().try_into().unwrap_or(u64::MAX);
        if beat.interval_millis.is_some_and(|theirs| theirs != interval_millis) {
            self.order(Order::pace(interval_millis));
        }
        match beat.roster_digest {
            Some(digest) => self.compare_roster_digest(digest),
            None => self.verify(),
        }
    }

    pub(super) fn next_silence_check(&self) -> Option<Timestamp> {
        match self.worker.liveness {
            Liveness::Ready => Some(self.memory.last_heard + self.settings.heartbeats.not_ready_after),
            Liveness::NotReady if self.worker.agent.is_some() => {
                Some(self.lost_at().max(self.memory.next_loss_check))
            }
            _ => None,
        }
    }

    fn lost_at(&self) -> Timestamp {
        self.memory.last_heard + self.settings.heartbeats.lost_after
    }

    pub(super) fn check_silence(&mut self, alarm_was_due: Timestamp) {
        let heartbeats = &self.settings.heartbeats;
        if self.next_silence_check().is_none_or(|due| due > self.now) {
            return;
        }
        if self.now.since(alarm_was_due) > STALL {
            // The time that the server was not listening does not count, and one more beat is awaited.
            let unheard = self.now.since(alarm_was_due) + heartbeats.pace();
            self.memory.last_heard = (self.memory.last_heard + unheard).min(self.now);
        } else if self.worker.liveness == Liveness::Ready {
            self.record(WorkerChange::NotReady {});
        } else {
            self.memory.next_loss_check = self.now + heartbeats.pace();
            self.tell_planner(PlannerCommand::LongSilent(self.worker.uid));
        }
    }

    /// A heartbeat may have come since the Planner was asked.
    pub(super) fn give_up(&mut self) {
        if self.worker.liveness == Liveness::NotReady
            && self.worker.deleting.is_none()
            && self.lost_at() <= self.now
        {
            self.record(WorkerChange::Lost {});
        }
    }

    pub(super) fn settle_loss(&mut self) {
        if self.worker.liveness == Liveness::Lost {
            self.evict(Reason::WorkerLost, |_, _| true);
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::agent::Reports;
    use serde_json::json;

    use super::*;
    use crate::rules::worker::given::Given;
    use crate::testing::{at, heartbeat};

    fn beat(given: &mut Given, now: u64, changes: serde_json::Value) -> Vec<&'static str> {
        given.when(now, |step| step.hear(heartbeat(changes), Encoding::Json, at(now)))
    }

    #[test]
    fn a_heartbeat_that_changes_nothing_is_not_logged() {
        let mut given = Given::ready_worker();
        assert_eq!(beat(&mut given, 5, json!({})), [""; 0]);
        assert_eq!(beat(&mut given, 6, json!({"labels": {}})), ["WorkerDescribed"]);
        assert_eq!(given.worker.version, 1);
    }

    #[test]
    fn a_heartbeat_from_an_earlier_epoch_draws_an_epoch_order_and_revives_nobody() {
        let mut given = Given::ready_worker().after(&WorkerChange::NotReady {});
        assert_eq!(beat(&mut given, 5, json!({"epoch": 0})), [""; 0]);
        assert_eq!(given.orders, [Order::epoch(1.into())]);
    }

    #[test]
    fn a_second_instance_cannot_raise_a_live_workers_epoch() {
        let mut given = Given::ready_worker();
        assert_eq!(beat(&mut given, 5, json!({"instance": "other", "epoch": 9})), [""; 0]);
        assert!(matches!(given.orders[..], [Order::Notice { .. }]));
    }

    #[test]
    fn the_servers_own_stall_is_not_a_workers_silence() {
        let mut given = Given::ready_worker();
        assert_eq!(given.when(600, |step| step.wake(at(15))), [""; 0]);
        assert_eq!(given.when(604, |step| step.wake(at(604))), [""; 0]);
        assert_eq!(given.when(605, |step| step.wake(at(605))), ["WorkerNotReady"]);
    }

    #[test]
    fn a_worker_that_was_heard_since_is_not_given_up() {
        let mut given = Given::ready_worker().after(&WorkerChange::NotReady {});
        beat(&mut given, 300, json!({}));
        assert_eq!(given.when(300, |step| step.give_up()), [""; 0]);
    }

    #[test]
    fn a_worker_is_not_given_up_while_its_word_that_a_sandbox_never_ran_is_being_logged() {
        let mut given = Given::ready_worker();
        let uid = given.start();
        let mut given = given.after(&WorkerChange::NotReady {});
        let failed = json!({"id": "s", "uid": uid, "version": 2, "state": "failed"});
        let reports = json!({"instance": heartbeat(json!({})).instance, "epoch": 1, "reports": [failed]});
        given.when(600, |step| step.read_reports(serde_json::from_value::<Reports>(reports).unwrap()));
        assert_eq!(given.when(600, |step| step.give_up()), [""; 0]);
        assert_eq!(given.when(1200, |step| step.give_up()), ["WorkerLost"]);
    }
}
