//! A roster heals what lost orders and reports leave behind, and what a restored backup lacks.

use std::collections::{BTreeMap, BTreeSet};

use sandfleet_events::agent::{MAX_ROSTER, Order, Roster, RosterEntry, roster_digest};
use sandfleet_events::{Reason, SandboxUid, Uid, WorkerChange};

use super::memory::RosterQuestion;
use super::step::Step;
use crate::limits::MAX_VERSION;
use crate::records::worker::WorkerRecord;
use crate::rules::commands::actors::SandboxCommand;
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    fn running(&self) -> impl Iterator<Item = (SandboxUid, u64)> {
        let allocations =
            self.worker.bindings.iter().filter(|(_, allocation)| allocation.epoch == self.worker.epoch);
        allocations
            .filter(|(_, allocation)| allocation.lease.has_started())
            .map(|(&uid, allocation)| (uid, allocation.lease.confirmed))
    }

    pub(super) fn compare_roster_digest(&mut self, theirs: Uid) {
        let spared = self.worker.spared.values().map(|entry| (entry.uid, entry.version));
        let running = self.running().map(|(uid, version)| (uid.plain(), version));
        if theirs == roster_digest(running.chain(spared)) && self.recall().is_none() {
            self.verify()
        } else {
            self.ask_for_roster()
        }
    }

    /// What the log says of this worker is what its agent says.
    pub(super) fn verify(&mut self) {
        if self.worker.is_unverified {
            self.record(WorkerChange::Verified {});
            let bound = self.worker.bindings.keys();
            self.tells.extend(bound.map(|&uid| WorkerTell::Sandbox(uid, SandboxCommand::Verified)));
        }
    }

    fn ask_for_roster(&mut self) {
        self.memory.roster_questions_asked += 1;
        // The time keeps a late answer to an earlier leader from passing for this one's.
        let nonce = Uid((self.now.as_millis() << 16).wrapping_add(self.memory.roster_questions_asked));
        let expected: Vec<_> = self.running().map(|(uid, _)| uid).take(MAX_ROSTER).collect();
        let recall = self.recall();
        let plain = |uids: &[SandboxUid]| uids.iter().map(|uid| uid.plain()).collect::<Vec<_>>();
        self.order(Order::roster(nonce, plain(&expected), recall.as_deref().map(plain)));
        self.memory.roster_question = Some(RosterQuestion { nonce, expected, recall });
    }

    pub(super) fn read_roster(&mut self, roster: Roster) {
        let Some(question) = self.memory.roster_question.take_if(|question| question.nonce == roster.nonce)
        else {
            return self.note_dropped("reports", "its roster answers no open question");
        };
        let listed: BTreeMap<_, _> =
            roster.sandboxes.into_iter().map(|entry| (SandboxUid::from(entry.uid), entry)).collect();
        // An exit travels apart from the roster. If it was lost, the next heartbeat draws another question.
        let ended: BTreeSet<_> = roster.ended.into_iter().map(SandboxUid::from).collect();
        self.evict(Reason::Vanished, |uid, _| {
            question.expected.binary_search(&uid).is_ok()
                && !listed.contains_key(&uid)
                && !ended.contains(&uid)
        });

        self.settle_stops(
            self.worker.spared.keys().filter(|uid| !listed.contains_key(uid)).copied().collect(),
        );
        let (is_after_restore, spared_before) = (self.is_after_restore(), self.worker.spared.len());
        let mut is_behind = false;
        for (&uid, entry) in &listed {
            match self.worker.bindings.get(&uid) {
                Some(allocation)
                    if is_after_restore
                        && (allocation.lease.ordered + 1..MAX_VERSION).contains(&entry.version) =>
                {
                    is_behind = true;
                    self.tells.push(WorkerTell::Sandbox(uid, SandboxCommand::Adopt(entry.clone())));
                }
                Some(allocation) if entry.version < allocation.lease.confirmed => self.send_order(uid),
                Some(_) => {}
                None => self.take_stray(entry.clone(), is_after_restore),
            }
        }
        if let Some(asked) = &question.recall {
            self.pass_on_findings(asked, &listed, roster.recollection);
        }
        // The next roster shows that the leases were taken up, so no crash can come between.
        if !is_behind {
            self.verify();
        }
        if is_behind || self.worker.spared.len() > spared_before {
            self.ask_for_roster();
        }
    }

    fn take_stray(&mut self, stray: RosterEntry, is_after_restore: bool) {
        let (uid, WorkerRecord { stopping, spared, .. }) = (SandboxUid::from(stray.uid), &*self.worker);
        let is_stopped = match stopping.get(&uid) {
            // An agent ignores a `stop` that is older than its lease.
            Some(target) => target.version < stray.version,
            None if spared.contains_key(&uid) => false,
            None if is_after_restore && spared.len() < MAX_ROSTER => {
                return self.record(WorkerChange::StraySpared { stray });
            }
            None => !is_after_restore && stopping.len() < MAX_ROSTER,
        };
        if is_stopped {
            self.record(WorkerChange::StrayFound { stray, give_up_at: self.now });
            self.send_order(uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rules::worker::given::Given;

    fn ask(given: &mut Given) -> Uid {
        given.when(1, |step| step.compare_roster_digest(Uid(1)));
        let Some(Order::Roster { nonce, .. }) = given.orders.pop() else { panic!("no roster was asked for") };
        nonce
    }

    #[test]
    fn a_running_sandbox_that_is_missing_has_vanished_and_a_starting_one_has_not() {
        let mut given = Given::ready_worker();
        let running = given.start();
        given.bind(json!({}));
        let nonce = ask(&mut given);
        given.start();
        given.when(2, |step| step.read_roster(Roster::new(nonce, vec![])));
        assert_eq!(given.evictions, [(running, Reason::Vanished)]);
    }

    #[test]
    fn a_late_roster_crashes_nothing() {
        let mut given = Given::ready_worker();
        let old = ask(&mut given);
        given.start();
        ask(&mut given);
        given.when(2, |step| step.read_roster(Roster::new(old, vec![])));
        assert_eq!(given.evictions, []);
    }

    #[test]
    fn an_unknown_sandbox_is_recorded_and_then_stopped() {
        let mut given = Given::ready_worker();
        let nonce = ask(&mut given);
        let sandboxes = vec![RosterEntry::new("x".parse().unwrap(), Uid(9), 4)];
        assert_eq!(
            given.when(2, |step| step.read_roster(Roster::new(nonce, sandboxes))),
            ["WorkerStrayFound"]
        );
        assert!(
            matches!(&given.orders[..], [Order::Stop(target)] if (target.uid, target.version) == (Uid(9), 5))
        );
    }
}
