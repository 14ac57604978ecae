//! A Worker's Sandboxes. One is started for its mail and stops once that is read, so that a million of them need
//! no task and no timer each, and a new leader need not spawn them.

use std::collections::BTreeSet;

use actix::Addr;
use sandfleet_events::{Timestamp, Uid};

use super::Turns;
use crate::UidMap;
use crate::sandbox::{Dormant, SandboxActor, SandboxCommand};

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
    /// When those that are due may be woken.
    turn: Option<Timestamp>,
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
    pub fn take_turn(&mut self, now: Timestamp, turns: &Turns) -> Vec<Uid> {
        let due = self.deadlines.iter().take_while(|&&(deadline, _)| deadline <= now);
        let book = || Some(turns.book(due.clone().count(), due.clone().next()?.0, now));
        self.turn = self.turn.or_else(book).filter(|&turn| now < turn);
        if self.turn.is_some() { Vec::new() } else { due.map(|&(_, uid)| uid).collect() }
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.turn.or_else(|| self.deadlines.first().map(|&(deadline, _)| deadline))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn leases_that_end_together_are_woken_a_worker_at_a_time() {
        let deadlines: BTreeSet<_> = (0..600).map(|uid| (at(10), Uid(uid))).collect();
        let [mut first, mut second] =
            [(); 2].map(|()| Sandboxes { deadlines: deadlines.clone(), ..Sandboxes::default() });
        let turns = Turns::default();
        assert_eq!([9, 10].map(|now| first.take_turn(at(now), &turns).len()), [0, 600]);
        assert_eq!(second.take_turn(at(10), &turns), []);
        let turn = second.next_due().unwrap();
        assert_eq!((turn.since(at(10)).as_millis(), second.take_turn(turn, &turns).len()), (10, 600));
    }
}
