//! What a restart does to bindings.

use std::collections::BTreeSet;

use sandfleet_events::agent::{EarlierStarts, EpochBump, Order};
use sandfleet_events::{Epoch, Reason, SandboxUid, WorkerChange};

use super::step::Step;
use crate::rules::commands::actors::SandboxCommand;
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    pub(super) fn bump_epoch(&mut self, bump: &EpochBump) {
        if self.worker.agent.as_ref().is_some_and(|agent| agent.instance != bump.instance) {
            self.note_dropped("epochs", format_args!("instance {} is not its agent", bump.instance));
        } else if bump.epoch < self.worker.epoch {
            self.note_dropped(
                "epochs",
                format!("epoch {} is behind epoch {}", bump.epoch, self.worker.epoch),
            );
        } else {
            self.raise_epoch(bump.epoch);
        }
    }

    /// Call it before the epoch rises, which crashes the rest.
    pub(super) fn requeue_missed_starts(&mut self, starts: EarlierStarts, new_epoch: Epoch) {
        if new_epoch <= self.worker.epoch {
            return;
        }
        let tried: BTreeSet<_> = starts.uids.into_iter().map(SandboxUid::from).collect();
        for (&uid, allocation) in &self.worker.bindings {
            if !allocation.lease.has_started() && allocation.epoch >= starts.since && !tried.contains(&uid) {
                self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::StartMissed));
            }
        }
    }

    /// Does nothing unless `epoch` is higher.
    pub(super) fn raise_epoch(&mut self, epoch: Epoch) {
        if epoch > self.worker.epoch {
            self.record(WorkerChange::EpochRaised { epoch });
            self.memory.unanswered_since = None;
            // The rise may not be the agent's own. It must hear of it before any start in the new epoch.
            self.order(Order::epoch(epoch));
        }
    }

    pub(super) fn settle_epoch(&mut self) {
        let epoch = self.worker.epoch;
        if self.worker.observed_epoch == epoch {
            return;
        }
        if self.memory.swept_epoch < epoch {
            self.memory.swept_epoch = epoch;
            self.evict(Reason::WorkerRestarted, |_, allocation| allocation.epoch < epoch);
        }
        if self.memory.evicting.is_empty() {
            self.record(WorkerChange::EpochObserved { epoch });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::rules::worker::given::Given;

    #[test]
    fn the_observed_epoch_follows_only_once_no_earlier_binding_is_left() {
        let mut given = Given::ready_worker();
        given.bind(json!({}));
        assert_eq!(given.when(1, |step| step.raise_epoch(2.into())), ["WorkerEpochRaised"]);
        assert_eq!(given.bind(json!({})), ["SandboxBound"]);
        assert_eq!(given.obey_evictions(), ["WorkerEpochObserved"]);
        let left: Vec<_> = given.worker.bindings.values().map(|allocation| allocation.epoch).collect();
        assert_eq!(left, [2.into()]);
    }

    #[test]
    fn an_epoch_never_falls() {
        for epoch in [0, 1] {
            assert_eq!(Given::ready_worker().when(1, |step| step.raise_epoch(epoch.into())), [""; 0]);
        }
    }
}
