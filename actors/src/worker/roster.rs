//! A roster heals what lost orders and reports leave behind.

use std::collections::BTreeMap;

use sandfleet_events::agent::{MAX_ROSTER, Order, Roster, roster_digest};
use sandfleet_events::{Reason, Uid, WorkerChange};

use super::step::Step;

pub(super) struct RosterQuestion {
    nonce: Uid,
    /// Known to run when the question was asked, in order. Only these can be found missing.
    expected: Vec<Uid>,
}

impl Step<'_> {
    fn running(&self) -> impl Iterator<Item = (Uid, u64)> {
        let holds = self.worker.bindings.iter().filter(|(_, hold)| hold.epoch == self.worker.epoch);
        holds.filter_map(|(&uid, hold)| Some((uid, hold.confirmed?)))
    }

    pub(super) fn compare_roster_digest(&mut self, theirs: Uid) {
        if theirs == roster_digest(self.running()) {
            return;
        }
        self.memory.roster_questions_asked += 1;
        // The time keeps a late answer to an earlier leader from passing for this one's.
        let nonce = Uid((self.now.as_millis() << 16).wrapping_add(self.memory.roster_questions_asked));
        let expected: Vec<_> = self.running().map(|(uid, _)| uid).take(MAX_ROSTER).collect();
        self.order(Order::Roster { nonce, expected: expected.clone() });
        self.memory.roster_question = Some(RosterQuestion { nonce, expected });
    }

    pub(super) fn read_roster(&mut self, roster: Roster) {
        let Some(question) = self.memory.roster_question.take_if(|question| question.nonce == roster.nonce)
        else {
            return self.note_dropped("reports", "its roster answers no open question");
        };
        let listed: BTreeMap<_, _> = roster.sandboxes.into_iter().map(|entry| (entry.uid, entry)).collect();
        // Exits that came with the roster are ahead of this in each Sandbox's mailbox.
        self.evict(Reason::Vanished, |uid, _| {
            question.expected.binary_search(&uid).is_ok() && !listed.contains_key(&uid)
        });

        for (uid, entry) in listed {
            match self.worker.bindings.get(&uid) {
                Some(hold) if Some(entry.version) < hold.confirmed => {}
                None if !self.worker.stopping.contains_key(&uid)
                    && self.worker.stopping.len() < MAX_ROSTER =>
                {
                    self.record(WorkerChange::StrayFound { stray: entry, give_up_at: self.now });
                }
                _ => continue,
            }
            self.send_order(uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::agent::RosterEntry;
    use serde_json::json;

    use super::*;
    use crate::worker::given::Given;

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
        given.when(2, |step| step.read_roster(Roster { nonce, sandboxes: vec![] }));
        assert_eq!(given.evictions, [(running, Reason::Vanished)]);
    }

    #[test]
    fn a_late_roster_crashes_nothing() {
        let mut given = Given::ready_worker();
        let old = ask(&mut given);
        given.start();
        ask(&mut given);
        given.when(2, |step| step.read_roster(Roster { nonce: old, sandboxes: vec![] }));
        assert_eq!(given.evictions, []);
    }

    #[test]
    fn an_unknown_sandbox_is_recorded_and_then_stopped() {
        let mut given = Given::ready_worker();
        let nonce = ask(&mut given);
        let sandboxes = vec![RosterEntry { id: "x".parse().unwrap(), uid: Uid(9), version: 4 }];
        assert_eq!(given.when(2, |step| step.read_roster(Roster { nonce, sandboxes })), ["WorkerStrayFound"]);
        assert!(
            matches!(&given.orders[..], [Order::Stop(target)] if (target.uid, target.version) == (Uid(9), 5))
        );
    }
}
