//! A Worker's Sandboxes. One is started for its mail and stops once that is read, so that a million of them need
//! no task and no timer each, and a new leader need not spawn them.

use std::collections::BTreeSet;
use std::time::Duration;

use actix::Addr;
use sandfleet_events::{Timestamp, Uid};

use crate::UidMap;
use crate::sandbox::{Dormant, SandboxActor, SandboxCommand};

/// The rest wait for the next wake, so that claims do not queue for the log behind many leases that end together.
const MOST_DUE_AT_ONCE: usize = 2;
/// None waits longer, since a sandbox that is to be paused ends once its grace is over.
const LONGEST_OVERDUE: Duration = Duration::from_secs(2);

/// From a Sandbox: its state after this many commands.
pub(crate) struct Resting {
    pub state: Dormant,
    pub commands: u64,
}

impl actix::Message for Resting {
    type Result = ();
}

#[derive(Default)]
pub(super) struct Sandboxes {
    dormant: UidMap<Dormant>,
    /// Of the dormant ones.
    deadlines: BTreeSet<(Timestamp, Uid)>,
    /// Each with the number of commands that it has been sent.
    running: UidMap<(Addr<SandboxActor>, u64)>,
}

impl Sandboxes {
    pub fn keep(&mut self, state: Dormant) {
        let uid = state.record.uid;
        self.deadlines.extend(state.due().map(|due| (due, uid)));
        self.dormant.insert(uid, state);
    }

    pub fn send(
        &mut self,
        uid: Uid,
        command: SandboxCommand,
        spawn: impl FnOnce(Dormant) -> Addr<SandboxActor>,
    ) {
        let (address, commands) = self.running.entry(uid).or_insert_with(|| {
            let state =
                self.dormant.remove(&uid).expect("a Worker writes only to the sandboxes that it holds");
            state.due().map(|due| self.deadlines.remove(&(due, uid)));
            (spawn(state), 0)
        });
        *commands += 1;
        address.do_send(command);
    }

    /// With a command still on its way, it runs on. Otherwise it stops, as nobody has its address.
    pub fn let_rest(&mut self, Resting { state, commands }: Resting) {
        let uid = state.record.uid;
        if self.running.get(&uid).is_some_and(|&(_, sent)| sent == commands) {
            self.forget(uid);
            self.keep(state);
        }
    }

    /// Only a running one can have ended.
    pub fn forget(&mut self, uid: Uid) {
        self.running.remove(&uid);
    }

    /// Those to wake now.
    pub fn due_at(&self, now: Timestamp) -> Vec<Uid> {
        let due = self.deadlines.iter().take_while(|&&(deadline, _)| deadline <= now).enumerate();
        due.take_while(|&(count, &(deadline, _))| {
            count < MOST_DUE_AT_ONCE || deadline + LONGEST_OVERDUE <= now
        })
        .map(|(_, &(_, uid))| uid)
        .collect()
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn many_leases_end_a_few_at_a_time_until_they_are_long_overdue() {
        let deadlines = (0..100).map(|uid| (at(10), Uid(uid))).collect();
        let sandboxes = Sandboxes { deadlines, ..Sandboxes::default() };
        assert_eq!([9, 10, 11, 12].map(|now| sandboxes.due_at(at(now)).len()), [0, 2, 2, 100]);
    }
}
